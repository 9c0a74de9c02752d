"""Layers that run on torch_ext's operators."""

import torch

from torch_ext._main_grad import linear_into_main_grad
from torch_ext._products import linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` with the same arguments, parameters and state dict.

    With a number for ``split_k``, an input row gives the same bits in any batch. With
    ``fuse_wgrad_accumulation``, the backward pass adds the weight's gradient into
    ``weight.main_grad``, a buffer that the caller provides, instead of ``weight.grad``.
    """

    # Class attributes too, so that a layer whose class was swapped to this one has them.
    split_k: int | None = None
    fuse_wgrad_accumulation: bool = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        split_k: int | None = None,
        fuse_wgrad_accumulation: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.split_k = split_k
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.fuse_wgrad_accumulation and self.weight.requires_grad and torch.is_grad_enabled():
            function = linear_into_main_grad
            if torch.compiler.is_compiling():
                # A traced backward pass would not look main_grad up again.
                function = torch.compiler.disable(function)
            return function(input, self.weight, self.bias, self.split_k)
        return linear(input, self.weight, self.bias, split_k=self.split_k)

    def extra_repr(self) -> str:
        options = {"split_k": self.split_k, "fuse_wgrad_accumulation": self.fuse_wgrad_accumulation}
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in options.items() if v)
