"""Random operands on the GPU."""

import torch
from torch import Tensor

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def values(*shape: int, dtype: torch.dtype) -> Tensor:
    return (torch.randn(shape) * 2).to(dtype).cuda()


def by_columns(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return values(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
