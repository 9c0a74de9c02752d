"""Layers that run on torch_ext's operators."""

from torch_ext._coverage import Coverage, coverage
from torch_ext._linear import Linear
from torch_ext._swap import convert, revert

__all__ = ["Coverage", "Linear", "convert", "coverage", "revert"]
