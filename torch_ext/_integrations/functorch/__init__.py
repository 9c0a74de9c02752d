"""The operators under ``torch.func``, which refuses their C++ autograd, and with tangents.

Products decompose into PyTorch's own operators. Reductions and grouped products keep our kernels,
since PyTorch has no equal that is deterministic and takes any sizes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_ext._integrations.functorch import grouped, products, reductions
from torch_ext._library import check_arguments, ops

_FORMULAS: dict[Any, Callable[..., Any]] = {
    ops._gemm: products.gemm,
    ops._gemm_with_pre_activation: products.gemm_with_pre_activation,
    ops._grouped_gemm: grouped.grouped_gemm,
    ops._grouped_gemm_with_pre_activation: grouped.grouped_gemm_with_pre_activation,
    ops._splitk_reduce: products.splitk_reduce,
    ops.reduce: reductions.reduce,
    ops._segment_reduce: reductions.segment_reduce,
    ops._sparse_reduce: reductions.sparse_reduce,
    ops._segment_expand: reductions.segment_expand,
    ops._segment_softmax: reductions.segment_softmax,
}


def _checked(op: Any, *args: Any, **kwargs: Any) -> Any:
    check_arguments(op.default, *args, **kwargs)
    with torch._C._DisableAutocast():
        return _FORMULAS[op](*args, **kwargs)


_LIBRARY = torch.library.Library("torch_ext", "IMPL", "FuncTorchDynamicLayerFrontMode")
for _op in _FORMULAS:
    _LIBRARY.impl(_op.default, partial(_checked, _op))
# A transform would otherwise take an outer operator whole, and hide the private one within.
for _op in (ops._gemm_autocast, ops._grouped_gemm_autocast, ops._linear, ops._fp8_linear):
    _LIBRARY.impl(_op.default, partial(products.autocast, _op.default))
for _op in (
    ops.gemm,
    ops.grouped_gemm,
    ops.splitk_reduce,
    ops.segment_reduce,
    ops.segment_expand,
    ops.segment_softmax,
):
    for _overload in _op.overloads():
        if not _overload.endswith("out"):
            _LIBRARY.impl(getattr(_op, _overload), getattr(_op, _overload).decompose)
