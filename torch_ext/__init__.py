"""Fast, deterministic GEMM and reduction operators for PyTorch."""

from torch_ext import nn
from torch_ext._products import gemm, linear, splitk_reduce

__all__ = ["gemm", "linear", "nn", "splitk_reduce"]
