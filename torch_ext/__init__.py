"""Fast, deterministic GEMM and reduction operators for PyTorch."""

from torch_ext import compat, nn
from torch_ext._plan import gemm_plan
from torch_ext._products import gemm, linear, splitk_reduce
from torch_ext._reductions import reduce, segment_expand, segment_reduce, segment_softmax

__all__ = [
    "compat",
    "gemm",
    "gemm_plan",
    "linear",
    "nn",
    "reduce",
    "segment_expand",
    "segment_reduce",
    "segment_softmax",
    "splitk_reduce",
]
