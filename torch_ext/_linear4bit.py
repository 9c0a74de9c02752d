"""bitsandbytes' 4-bit layer on our kernels. Pickled models name this module."""

import math
from typing import Any

import torch
from bitsandbytes.nn import modules
from torch import Tensor

from torch_ext._library import ops
from torch_ext._ops.blas import is_plain
from torch_ext._ops.devices import product_dtype
from torch_ext._ops.products import plain_linear
from torch_ext._ops.tracing import OUR_TRACES

_STOCK: Any = modules.Linear4bit
# As in a step of decoding.
_FEW_ROWS = 64
_dequantized = ops._dequantized.default


def _is_our_trace() -> bool:
    return bool(OUR_TRACES)


torch.compiler.assume_constant_result(_is_our_trace)


def _state_for(layer: Any, x: Tensor) -> Any:
    """The weight's ``quant_state``, if the call is ours to run."""
    # A compiler would keep the dequantised weight for the backward pass.
    if torch.compiler.is_compiling() and not _is_our_trace():
        return None
    if not (isinstance(layer, Linear4bit) and is_plain(x) and x.dim() > 0):
        return None
    # For inference bitsandbytes has kernels that read the 4 bits themselves.
    if not torch.is_grad_enabled() and (not layer.training or math.prod(x.shape[:-1]) <= _FEW_ROWS):
        return None
    state = getattr(layer.weight, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    return state if tuple(state.shape) == (layer.out_features, x.shape[-1]) else None


class Linear4bit(_STOCK):  # type: ignore[misc]
    """Each product dequantises the weight into scratch memory, in the backward pass too."""

    def forward(self, x: Tensor) -> Tensor:
        if (state := _state_for(self, x)) is None:
            # Not super(): another tool's wrapper may call this after the layer was reverted.
            stock: Tensor = _STOCK.forward(self, x)
            return stock
        if not self.compute_type_is_set:  # type: ignore[has-type]
            self.set_compute_type(x)
            self.compute_type_is_set = True
        rows, bias = x, self.bias
        if torch.is_autocast_enabled(x.device.type):
            dtype = product_dtype(x)
        elif (dtype := self.compute_dtype or x.dtype) != x.dtype:
            rows = x.to(dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        inner = state.state2 if state.nested else None
        weight = _dequantized(
            # Its storage may have a floating type, and so be unfrozen with the others.
            self.weight.detach() if self.weight.requires_grad else self.weight,
            state.absmax,
            *((inner.absmax, inner.code, state.offset) if inner else (None, None, None)),
            state.blocksize,
            inner.blocksize if inner else 0,
            state.quant_type,
            self.out_features,
            self.in_features,
            state.dtype,
            dtype,
        )
        result = plain_linear(rows, weight, bias, None)
        return result if dtype == x.dtype else result.to(x.dtype)
