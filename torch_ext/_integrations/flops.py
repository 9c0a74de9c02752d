"""FlopCounterMode counts a product as it counts ATen's: 2 * M * N * K, whatever the epilogue."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from torch_ext._library import ops


def _flops(a: torch.Size, b: torch.Size, *_: Any, **__: Any) -> int:
    batch = torch.broadcast_shapes(a[:-2], b[:-2])
    return 2 * math.prod((*batch, *a[-2:], b[-1]))


register_flop_formula([ops._gemm, ops._gemm_out, ops._gemm_with_pre_activation])(_flops)
