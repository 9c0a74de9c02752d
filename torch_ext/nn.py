"""Layers that run on torch_ext's operators."""

import torch

from torch_ext._products import linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` with the same arguments, parameters and state dict."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)
