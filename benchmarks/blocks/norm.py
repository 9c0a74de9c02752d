"""A residual sum with its RMSNorm, and the rotation of queries: forward and backward, in bf16."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import Passes, block_case, both_passes, optional_peers, random
from benchmarks.harness.timing import Case, Families

# (tokens, width)
NORMS = [(8192, 1024), (8192, 2560), (8192, 4096), (2048, 8192)]
# (batch, length, heads, channels)
ROTATIONS = [(4, 2048, 32, 64), (4, 2048, 16, 128)]
EPS = 1e-6
Pair = tuple[Tensor, Tensor]


def norm_case(size: tuple[int, int]) -> Case:
    tensors = random(*size), random(*size), random(size[1])
    upstream = random(*size), random(*size)

    def formula(x: Tensor, residual: Tensor, weight: Tensor) -> Pair:
        total = x + residual
        wide = total.to(torch.promote_types(x.dtype, torch.float32))
        normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)
        return weight * normalised.to(x.dtype), total

    def native(x: Tensor, residual: Tensor, weight: Tensor) -> Pair:
        total = x + residual
        return F.rms_norm(total, size[1:], weight, EPS), total

    def ours(x: Tensor, residual: Tensor, weight: Tensor) -> Pair:
        return tx.rms_norm(x, weight, eps=EPS, residual=residual)

    def passes(forward: Callable[..., Pair]) -> Passes:
        return partial(both_passes, forward, tensors, upstream)

    def liger() -> Passes:
        module = importlib.import_module("liger_kernel.transformers.functional")
        # In place, it would overwrite the upstream gradient of the other candidates.
        return passes(partial(module.liger_fused_add_rms_norm, eps=EPS, in_place=False))

    others = {"native": passes(native)} | optional_peers(liger=("liger_kernel", liger))
    return block_case("x".join(map(str, size)), formula, ours, tensors, upstream, others, 0)


def rotary_case(size: tuple[int, int, int, int]) -> Case:
    x, upstream = (random(*size).transpose(1, 2) for _ in range(2))
    angles = random(size[1], size[3] // 2).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()

    def formula(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    ours = partial(tx.rotary, cos=cos, sin=sin)
    return block_case("x".join(map(str, size)), formula, ours, [x], upstream, {}, 0)


FAMILIES: Families = {
    "norm": partial(map, norm_case, NORMS),
    "rotary": partial(map, rotary_case, ROTATIONS),
}
