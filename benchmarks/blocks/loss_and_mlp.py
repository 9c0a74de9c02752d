"""The output layer with its loss, and the MLP: forward and backward, in bf16."""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import (
    Passes,
    block_case,
    both_passes,
    optional_peers,
    random,
)
from benchmarks.harness.timing import (
    REFERENCE,
    Case,
    Families,
)

# (tokens, hidden, vocabulary)
LOSSES = [(8192, 768, 50257), (8192, 1024, 151936), (8192, 2048, 128256), (8192, 4096, 128256)]
# (tokens, hidden, inner, kind)
MLPS = [
    (16384, 1024, 3072, "swiglu"),
    (8192, 2048, 8192, "swiglu"),
    (8192, 4096, 14336, "swiglu"),
    (16384, 768, 3072, "gelu"),
]


def loss_case(size: tuple[int, int, int], ignored: float = 0) -> Case:
    """The formula gets the labelled rows' numbers for free, as from a data loader."""
    tokens, hidden, classes = size
    padded = random(classes + -classes % 128, hidden, scale=2 * hidden**-0.5)
    x, _ = tensors = random(tokens, hidden), padded[:classes].clone()
    target = torch.randint(classes, (tokens,), device=x.device)
    target[torch.randperm(tokens)[: round(ignored * tokens)]] = -100
    rows = (target >= 0).nonzero().flatten() if ignored else slice(None)

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        logits = F.linear(x[rows], weight).to(torch.promote_types(x.dtype, torch.float32))
        return F.cross_entropy(logits, target[rows])

    def products() -> Sequence[Tensor]:
        logits = x @ padded.T
        return logits @ padded, logits.T @ x

    def peer(module: str, function: str, **options: object) -> Passes:
        loss = getattr(importlib.import_module(module), function)
        return partial(both_passes, lambda x, w: loss(x, w, target, **options), tensors, None)

    liger = ("liger_kernel.transformers.functional", "liger_fused_linear_cross_entropy")
    quack = ("quack.linear_cross_entropy", "chunked_linear_cross_entropy")
    others = optional_peers(
        liger=("liger_kernel", partial(peer, *liger, chunk_mem_const=16)),
        quack=("quack", partial(peer, *quack, tuned=False)),
    )
    ours, flops = partial(tx.linear_cross_entropy, target=target), 6 * tokens * hidden * classes
    name = f"{tokens}x{hidden}x{classes}"
    return block_case(name, formula, ours, tensors, None, others | {REFERENCE: products}, flops)


def mlp_case(size: tuple[int, int, int, str]) -> Case:
    tokens, hidden, inner, kind = size
    gated = kind == "swiglu"
    x, upstream = random(tokens, hidden), random(tokens, hidden)
    up, down = random(inner, hidden, scale=hidden**-0.5), random(hidden, inner, scale=inner**-0.5)
    gate_or_bias = random(inner, hidden, scale=hidden**-0.5) if gated else random(inner)
    # quack interleaves the gate's rows with the others.
    joined = torch.stack([gate_or_bias, up], 1).flatten(0, 1) if gated else up

    def formula(x: Tensor, up: Tensor, down: Tensor, gate_or_bias: Tensor) -> Tensor:
        if gated:
            return F.linear(F.silu(F.linear(x, gate_or_bias)) * F.linear(x, up), down)
        return F.linear(F.gelu(F.linear(x, up, gate_or_bias), approximate="tanh"), down)

    def ours(x: Tensor, up: Tensor, down: Tensor, gate_or_bias: Tensor) -> Tensor:
        if gated:
            return tx.mlp(x, up, down, gate=gate_or_bias)
        return tx.mlp(x, up, down, up_bias=gate_or_bias, activation="gelu_tanh")

    def products() -> Sequence[Tensor]:
        wide, narrow = x @ joined.T, upstream @ down
        return narrow @ down.T, upstream.T @ narrow, wide @ joined, wide.T @ x

    def quack() -> Sequence[Tensor]:
        mlp = partial(importlib.import_module("quack.mlp").mlp_func, tuned=False)
        if not gated:
            tensors = x, up, down, gate_or_bias
            return both_passes(lambda *t: mlp(*t[:3], "gelu_tanh_approx", t[3]), tensors, upstream)
        y, dx, of_joined, of_down = both_passes(
            partial(mlp, activation="swiglu"), (x, joined, down), upstream
        )
        return y, dx, of_joined[1::2], of_down, of_joined[::2]

    others = optional_peers(quack=("quack", lambda: quack)) | {REFERENCE: products}
    name, flops = f"{tokens}x{hidden}x{inner} {kind}", 6 * tokens * (joined.numel() + down.numel())
    return block_case(name, formula, ours, (x, up, down, gate_or_bias), upstream, others, flops)


FAMILIES: Families = {
    "loss": partial(map, loss_case, LOSSES),
    "ignored": partial(map, partial(loss_case, ignored=0.7), LOSSES),
    "mlp": partial(map, mlp_case, MLPS),
}
