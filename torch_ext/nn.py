"""Layers that run on torch_ext's operators."""

from torch_ext._layers.linear import Linear
from torch_ext._swap.convert import convert, revert
from torch_ext._swap.coverage import Coverage, coverage

__all__ = ["Coverage", "Linear", "convert", "coverage", "revert"]
