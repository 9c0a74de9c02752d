"""Calls of moe, for the comparison with fp64 of block_calls."""

import math

import torch
import torch.nn.functional as F

import torch_ext as tx
from tests.helpers.block_calls import Call, Mlp
from tests.helpers.support import ACTIVATIONS, factors, gated, guarded

EXPERT_BIASES = ("up_bias", "down_bias")


class Moe(Mlp):
    ours = staticmethod(tx.moe)

    def __init__(
        self, size, dtype, device, given=(), activation="silu", addend_dtype=None, **layout
    ):
        """`size` is (*tokens, k, experts, hidden, inner), and `given` names biases.

        `addend_dtype` is also that of expert_weights. The first experts get the most tokens.
        """
        *tokens, k, experts, hidden, inner = size
        tensors = {
            "input": guarded((*tokens, hidden), dtype, device, **layout),
            "expert_ids": (torch.rand(*tokens, k).square() * experts).long().to(device),
            "expert_weights": guarded((*tokens, k), addend_dtype or dtype, device, **layout),
        }
        for name, (rows, cols) in {"up": (2 * inner, hidden), "down": (hidden, inner)}.items():
            weight = guarded((experts, rows, cols), dtype, device, **layout)
            tensors[name] = weight.div_(math.sqrt(cols))
            if (bias := f"{name}_bias") in given:
                tensors[bias] = guarded((experts, rows), addend_dtype or dtype, device, **layout)
        if activation == "relu":
            # Exact pre-activations, since the derivative jumps at 0.
            for name in tensors.keys() & {"input", "up", "up_bias"}:
                tensors[name].mul_(128).round_().div_(128)
        upstream = guarded((*tokens, hidden), dtype, device, **layout)
        Call.__init__(self, tensors, {"activation": activation}, upstream)

    @classmethod
    def of_groups(cls, lengths, k, hidden, inner, *args, **kwargs):
        """Expert e gets lengths[e] slots, in any order. Those left over are another rank's."""
        tokens = math.ceil(sum(lengths) / k)
        call = cls((tokens, k, len(lengths), hidden, inner), *args, **kwargs)
        ids = torch.repeat_interleave(torch.tensor(lengths))
        ids = F.pad(ids, (0, tokens * k - len(ids)), value=-1)
        call.tensors["expert_ids"].copy_(ids[torch.randperm(len(ids))].view(tokens, k))
        return call

    def with_foreign_slots(self):
        ids = self.tensors["expert_ids"].view(-1)
        ids[1::7], ids[4::9] = -1, len(self.tensors["up"])
        return self

    @staticmethod
    def stock(input, expert_ids, expert_weights, up, down, *, activation, **options):
        activate = ACTIVATIONS.get(activation, activation)
        biases = {name: options.pop(name) for name in EXPERT_BIASES if name in options}
        interleaved = options.pop("interleaved", False)
        count, k = math.prod(input.shape[:-1]), expert_ids.shape[-1]
        rows, ids = input.reshape(count, input.shape[-1]), expert_ids.reshape(count, k)
        up_bias, down_bias = (biases.get(name, [None] * len(up)) for name in EXPERT_BIASES)
        # What no token uses still gets a gradient.
        unused = sum(
            x.flatten()[:0].sum() for x in (rows, expert_weights, up, down, *biases.values())
        )
        result = torch.zeros_like(rows) + unused
        layers = list(zip(up, up_bias, down, down_bias, strict=True))
        for expert in set(ids.unique().tolist()) & set(range(len(up))):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            gate, other = factors(F.linear(rows[tokens], *layers[expert][:2]).T, interleaved)
            output = F.linear(gated(activate, gate.T, other.T, **options), *layers[expert][2:])
            weights = expert_weights.reshape(count, k)[tokens, slots, None]
            result = result.index_add(0, tokens, (weights * output).to(result.dtype))
        return result.view(input.shape)
