"""FP8 training in plain PyTorch, as a reference that runs none of our kernels."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, FAINT = 128, 2**-11
Grain = tuple[int | None, int | None]


def rounded(
    x: Tensor, grain: Grain, dtype: torch.dtype = torch.float8_e4m3fn, faint: float = 0
) -> Tensor:
    """`grain` is the rows and columns that share a scale, with None for all. A column whose values
    are under the share `faint` of its block's has a scale of its own.
    """
    rows, cols = (span or size for span, size in zip(grain, x.shape, strict=True))
    padded = F.pad(x.float(), (0, -x.shape[1] % cols, 0, -x.shape[0] % rows))
    blocks = padded.view(-1, rows, padded.shape[1] // cols, cols)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    if faint:
        own = blocks.abs().amax(1, keepdim=True)
        largest = torch.where(own < faint * largest, own, largest)
    scales = largest.clamp(min=1e-30) / torch.finfo(dtype).max
    values = (blocks / scales).to(dtype).float() * scales
    return values.view(padded.shape)[: x.shape[0], : x.shape[1]]


def product(a: Tensor, b: Tensor, faint: float = 0) -> Tensor:
    return rounded(a, (1, BLOCK)).to(a.dtype) @ rounded(b, (BLOCK, BLOCK), faint=faint).to(b.dtype)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, x: Tensor) -> Tensor:
        context.save_for_backward(weight, x)
        return product(x.flatten(0, -2), weight.T).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weight, x = context.saved_tensors
        rows = grad.flatten(0, -2)
        return product(rows.T, x.flatten(0, -2), FAINT), product(rows, weight).view_as(x)


def emulate_fp8(model: Any) -> None:
    """In every projection, as `convert` chooses for the jobs' Llamas, which have no biases."""
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            vars(layer)["forward"] = partial(RoundedLinear.apply, layer.weight)
