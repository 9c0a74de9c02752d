"""An index in any order, which names a group for each row or each element of a tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.edges import scatter_reduce, take_rows
from torch_ext.compat._groups import Groups


def _without_repeats(index: Tensor, dim: int) -> Tensor:
    """Undoes an expand, but for that along `dim`."""
    # An exported program does not check the strides of its inputs.
    if not torch.compiler.is_exporting():
        for d in range(index.dim()):
            if d != dim and index.stride(d) == 0 and index.shape[d] > 1:
                index = index.narrow(d, 0, 1)
    return index


class ScatteredGroups(Groups):
    """`index` has the rank of `values`, an entry for each row along `dim`, and otherwise their
    sizes or 1. Without a `count`, finding it synchronises.

    The kernels take one target for each row. So `dim`, the dimensions along which the index varies
    and those between are flattened into one, the span, where each lane has targets of its own.
    """

    def __init__(self, index: Tensor, values: Tensor, dim: int, count: int | None) -> None:
        if index.dtype not in (torch.int32, torch.int64) or index.device != values.device:
            raise RuntimeError(
                f"expected index to be int32 or int64 on {values.device}, "
                f"got {index.dtype} on {index.device}"
            )
        index = _without_repeats(index, dim)
        if count is None:
            count = int((index.max() + 1).clamp(min=0)) if index.numel() else 0
        span = [d for d in range(index.dim()) if d == dim or index.shape[d] != 1]
        self.dim, self.count, self.rows = dim, count, index.shape[dim]
        self._first, self._last = span[0], span[-1]
        self._outer = values.shape[self._first : dim]
        self._inner = values.shape[dim + 1 : self._last + 1]
        self._trailing = (..., *[None] * (values.dim() - self._last - 1))
        spanned = index.view(index.shape[self._first : self._last + 1])
        self._targets = spanned if len(span) == 1 else self._lane_targets(spanned)

    def _lane_targets(self, index: Tensor) -> Tensor:
        # An index out of range would otherwise pass as one of another lane.
        in_range = ((index >= 0) & (index < self.count)).all()
        torch._assert_async(in_range, "expected index from 0 to below the number of groups")
        outer, inner = math.prod(self._outer), math.prod(self._inner)
        origins = torch.arange(outer, device=index.device).view(outer, 1) * (self.count * inner)
        origins = origins + torch.arange(inner, device=index.device)
        return origins.view(*self._outer, 1, *self._inner).add(index, alpha=inner).flatten()

    def _unflatten(self, x: Tensor, dim: int, size: int) -> Tensor:
        # A view costs the host as much as a small reduction, forward and backward.
        if self._first == self._last:
            return x
        return torch.unflatten(x, dim, (*self._outer, size, *self._inner))

    def _reduce_span(self, x: Tensor, op: str, dim: int, **options: Any) -> Tensor:
        count = math.prod((*self._outer, self.count, *self._inner))
        result = scatter_reduce(x, op, self._targets, count, dim=dim, **options)
        return self._unflatten(result, dim, self.count)

    @property
    def lengths(self) -> Tensor:
        ones = torch.ones_like(self._targets, dtype=torch.int32)
        return self._reduce_span(ones, "sum", 0)[self._trailing]

    def _reduce(self, x: Tensor, op: str, **options: Any) -> Tensor:
        return self._reduce_span(x.flatten(self._first, self._last), op, self._first, **options)

    def _expand(self, y: Tensor, rows: int) -> Tensor:
        taken = take_rows(y.flatten(self._first, self._last), self._targets, self._first)
        return self._unflatten(taken, self._first, rows)

    def _to_rows(self, arg: Tensor) -> Tensor:
        return arg if self._first == self._last else arg // math.prod(self._inner) % self.rows
