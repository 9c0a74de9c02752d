"""``torch.nn.Linear`` on our kernels."""

from typing import NoReturn

import torch
from torch import Tensor

from torch_ext._layers.main_grad import linear_into_main_grad
from torch_ext._layers.precision import DEVICES, describe, runs_in_fp8, wants_fp8
from torch_ext._ops.blas import is_supported
from torch_ext._ops.devices import product_dtype
from torch_ext._ops.products import Precision, check_precision, linear, plain_linear

_ONE_OPTION = "Linear: expected precision='fp8' or fuse_wgrad_accumulation, got both"


class Linear(torch.nn.Linear):
    """``torch.nn.Linear`` with the same arguments, parameters and state dict.

    With a number for ``split_k``, an input row gives the same bits in any batch. With
    ``fuse_wgrad_accumulation``, the backward pass adds the weight's gradient into
    ``weight.main_grad``, a buffer that the caller provides, instead of ``weight.grad``. With
    ``precision="fp8"``, the three products run in FP8.
    """

    # Pickles name the public module.
    __module__ = "torch_ext.nn"

    # Class attributes too, so that a layer whose class was swapped to this one has them.
    split_k: int | None = None
    fuse_wgrad_accumulation: bool = False
    precision: Precision | None = None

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
        precision: Precision | None = None,
    ) -> None:
        check_precision("Linear", precision)
        if precision is not None and fuse_wgrad_accumulation:
            raise ValueError(_ONE_OPTION)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._built_as_ours = True
        self.split_k = split_k
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        if precision is not None:
            self.precision = precision

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        # Another tool's wrapper may hold on to this method after the layer was reverted.
        if not isinstance(self, Linear):
            return torch.nn.functional.linear(input, weight, bias)
        fuses = self.fuse_wgrad_accumulation and weight.requires_grad and torch.is_grad_enabled()
        if self.precision is not None and wants_fp8(self) and runs_in_fp8(self, input, weight):
            if fuses:
                raise RuntimeError(_ONE_OPTION)
            return linear(input, weight, bias, split_k=self.split_k, precision="fp8")
        if not (is_supported(input) and is_supported(weight)):
            if fuses or self.split_k is not None:
                raise RuntimeError(
                    f"Linear: {'fuse_wgrad_accumulation' if fuses else 'split_k'} expects plain, "
                    f"dense floating tensors {DEVICES}, got "
                    f"{describe('input', input)} and {describe('weight', weight)}"
                )
            return torch.nn.functional.linear(input, weight, bias)
        if fuses:
            function = linear_into_main_grad
            if torch.compiler.is_compiling():
                # A traced backward pass would not look main_grad up again.
                function = torch.compiler.disable(function)
            return function(input, weight, bias, self.split_k)
        # DeepSpeed's own F.linear casts a gathered weight again, where ours would keep the cast.
        is_cast = hasattr(weight, "ds_id") and product_dtype(weight) != weight.dtype
        if is_cast and self.split_k is None:
            return torch.nn.functional.linear(input, weight, bias)
        return plain_linear(input, weight, bias, self.split_k)

    # Tells a block that no subclass or tool has replaced it.
    _our_forward = forward

    def __prepare_scriptable__(self) -> NoReturn:
        # After a trace, TorchScript would take this for a reverted layer, and drop its options.
        raise RuntimeError("Linear: torch.jit.script is not supported; use torch.export")

    def extra_repr(self) -> str:
        options = {"split_k": self.split_k, "fuse_wgrad_accumulation": self.fuse_wgrad_accumulation}
        shown = "".join(f", {k}={v}" for k, v in options.items() if v)
        return super().extra_repr() + shown + (", precision=fp8" if wants_fp8(self) else "")
