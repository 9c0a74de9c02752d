"""Layers that run on torch_ext's operators."""

from collections.abc import Callable
from typing import TypeVar

import torch

from torch_ext._blas import is_supported
from torch_ext._main_grad import linear_into_main_grad
from torch_ext._products import plain_linear
from torch_ext._swap import is_convertible, swap_class

__all__ = ["Linear", "convert", "revert"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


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
        self._built_as_ours = True
        self.split_k = split_k
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, self.bias
        if not (is_supported(input) and is_supported(weight)):
            return torch.nn.functional.linear(input, weight, bias)
        if self.fuse_wgrad_accumulation and weight.requires_grad and torch.is_grad_enabled():
            function = linear_into_main_grad
            if torch.compiler.is_compiling():
                # A traced backward pass would not look main_grad up again.
                function = torch.compiler.disable(function)
            return function(input, weight, bias, self.split_k)
        return plain_linear(input, weight, bias, self.split_k)

    def extra_repr(self) -> str:
        options = {"split_k": self.split_k, "fuse_wgrad_accumulation": self.fuse_wgrad_accumulation}
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in options.items() if v)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )


def convert(model: _Model, filter: Callable[[str, torch.nn.Module], bool] | None = None) -> _Model:
    """Moves ``torch.nn.Linear`` and Hugging Face ``Conv1D`` layers onto our kernels, in place.

    Only the layers' classes change. A layer with a ``forward`` of its own is left alone, and so is
    one for which ``filter(name, layer)`` is false.
    """
    _check_model("convert", model)
    for name, layer in model.named_modules():
        is_candidate = "forward" not in vars(layer) and is_convertible(layer)
        if is_candidate and (filter is None or filter(name, layer)):
            swap_class(layer, to_ours=True)
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert`, in place. Layers that were built as :class:`Linear` stay."""
    _check_model("revert", model)
    for layer in model.modules():
        if not getattr(layer, "_built_as_ours", False):
            swap_class(layer, to_ours=False)
    return model
