"""Layers that run on torch_ext's operators."""

from torch_ext._convert import convert, revert
from torch_ext._coverage import Coverage, coverage
from torch_ext._linear import Linear

__all__ = ["Coverage", "Linear", "convert", "coverage", "revert"]
