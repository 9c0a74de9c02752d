"""Calls of linear, the MLP and experts with adapters, and their comparison with fp64."""

import math

import torch
import torch.nn.functional as F

import torch_ext as tx
from tests.helpers.block_calls import Call, Mlp
from tests.helpers.moe_calls import Moe
from tests.helpers.support import ACTIVATIONS, gated, guarded

# In the operator's order.
LAYERS = ("up", "gate", "down")


def adapter_for(weight, rank, dtype=None, **layout):
    """Its term is about as large as the layer's own product."""
    (outputs, inputs), where = weight.shape, (dtype or weight.dtype, weight.device)
    a = guarded((rank, inputs), *where, **layout).div_(math.sqrt(max(inputs, 1)))
    return a, guarded((outputs, rank), *where, **layout).div_(math.sqrt(max(rank, 1)))


def term(x, a, b, scale, dropout=0.0):
    """It draws its mask as the operators do. On a GPU that goes by the type, so this takes fp64."""
    if dropout:
        x = x * torch.native_dropout(torch.ones_like(x.detach()).contiguous(), dropout, True)[0]
    return scale * F.linear(F.linear(x, a), b)


def bounds_by_size(call, exact, roundings):
    """Each rounding on the way adds noise in proportion to the whole tensor's values."""
    eps = max(torch.finfo(call.dtype).eps, 16 * torch.finfo(call.compute_dtype).eps)
    return {
        name: roundings * eps * (x.square().mean().sqrt().nan_to_num() + x.abs())
        for name, x in exact.items()
    }


class Lora(Call):
    name = "_lora_linear"

    def __init__(self, size, dtype, device, given=(), adapter_dtype=None, layout=None, **options):
        """`size` is (*tokens, inputs, outputs, rank), and `given` names optional tensors."""
        (*tokens, inputs, outputs, rank), layout = size, layout or {}
        shapes = {"input": (*tokens, inputs), "weight": (outputs, inputs)}
        addends = {"bias": (outputs,), "residual": (*tokens, outputs)}
        shapes |= {name: addends[name] for name in given}
        tensors = {name: guarded(shape, dtype, device, **layout) for name, shape in shapes.items()}
        weight = tensors["weight"].div_(math.sqrt(max(inputs, 1)))
        tensors["a"], tensors["b"] = adapter_for(weight, rank, adapter_dtype, **layout)
        upstream = guarded(addends["residual"], options.get("out_dtype", dtype), device, **layout)
        super().__init__(tensors, {"scale": 0.75} | options, upstream)

    @staticmethod
    def ours(input, weight, a, b, scale, **rest):
        return tx.linear(input, weight, lora=(a, b, scale), **rest)

    @staticmethod
    def stock(input, weight, a, b, scale, bias=0, residual=0, alpha=1, beta=1, **options):
        total = alpha * F.linear(input, weight) + beta * residual + bias + term(input, a, b, scale)
        return ACTIVATIONS.get(options.get("activation"), lambda x: x)(total)

    def bounds(self, exact):
        return bounds_by_size(self, exact, 5 if self.options.get("activation") else 3)


class LoraMlp(Mlp):
    name = "_lora_mlp"
    ours = staticmethod(lambda **arguments: torch.ops.torch_ext._lora_mlp.default(**arguments))

    def adapted(self, ranks, adapter_dtype=None, dropout=0.0):
        """`ranks` has one for each layer that gets an adapter."""
        for name, rank in ranks.items():
            index, factors = (
                LAYERS.index(name),
                adapter_for(self.tensors[name], rank, adapter_dtype),
            )
            self.tensors |= {f"lora_{x}{index}": y for x, y in zip("ab", factors, strict=True)}
            self.options |= {f"lora_scale{index}": 0.3 + index / 4, f"lora_dropout{index}": dropout}
        self.trained = list(self.tensors)
        return self

    @staticmethod
    def stock(input, *, activation, limit=None, up_offset=0, **given):
        def layer(name, x):
            result = F.linear(x, given[name], given.get(f"{name}_bias"))
            keys = [f"lora_{x}{LAYERS.index(name)}" for x in ("a", "b", "scale", "dropout")]
            return result + term(x, *map(given.get, keys)) if keys[0] in given else result

        activate = ACTIVATIONS[activation]
        if "gate" in given:
            hidden = gated(activate, layer("gate", input), layer("up", input), limit, up_offset)
        else:
            hidden = activate(layer("up", input))
        return layer("down", hidden) + given.get("residual", 0)

    def bounds(self, exact):
        return bounds_by_size(self, exact, 8)


class LoraMoe(Moe):
    name = "_lora_moe"
    ours = staticmethod(lambda **arguments: torch.ops.torch_ext._lora_moe.default(**arguments))

    def adapted(self, up=None, down=None, adapter_dtype=None):
        """With these ranks, on frozen experts."""
        self.trained = ["input", "expert_weights"]
        for index, (name, rank) in enumerate({"up": up, "down": down}.items()):
            weights = self.tensors[name]
            if rank is not None:
                each = zip(*(adapter_for(x, rank, adapter_dtype) for x in weights), strict=True)
                added = {
                    f"lora_{x}{index}": torch.stack(y) for x, y in zip("ab", each, strict=True)
                }
                self.tensors |= added
                self.options[f"lora_scale{index}"] = 0.3 + index / 4
                self.trained += list(added)
        return self

    @staticmethod
    def stock(**given):
        for index, name in enumerate(("up", "down")):
            if f"lora_a{index}" in given:
                a, b, scale = (given.pop(f"lora_{x}{index}") for x in ("a", "b", "scale"))
                given[name] = given[name] + scale * b @ a
        return Moe.stock(**given)

    def bounds(self, exact):
        return bounds_by_size(self, exact, 10)
