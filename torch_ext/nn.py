"""Layers that run on torch_ext's operators."""

import torch

from torch_ext._products import linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` with the same arguments, parameters and state dict.

    With a number for ``split_k``, an input row gives the same bits in any batch.
    """

    # A class attribute too, so that a layer whose class was swapped to this one has it.
    split_k: int | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        split_k: int | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.split_k = split_k

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, split_k=self.split_k)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", split_k={self.split_k}" if self.split_k else "")
