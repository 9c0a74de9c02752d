"""Layers that run on torch_ext's operators."""

from torch_ext._layers.linear import Linear
from torch_ext._swap.convert import convert, revert
from torch_ext._swap.coverage import coverage
from torch_ext._swap.report import Coverage
from torch_ext._swap.trainers import convert_trainer

__all__ = ["Coverage", "Linear", "convert", "convert_trainer", "coverage", "revert"]
