"""Offsets with leading dimensions, which give each batch of a tensor segments of its own."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._library import ops
from torch_ext._ops.reductions import segment_expand, segment_reduce
from torch_ext._ops.tracing import keeping_sizes
from torch_ext.compat._groups import Groups


def check_fits(name: str, indices: Tensor, values: Tensor) -> None:
    leading = zip(indices.shape[:-1], values.shape, strict=False)
    if not 1 <= indices.dim() <= values.dim() or any(i not in (1, v) for i, v in leading):
        raise RuntimeError(
            f"expected {name} with 1 to {values.dim()} dimensions, all but the last broadcasting "
            f"to the values' shape {list(values.shape)}, got shape {list(indices.shape)}"
        )


@keeping_sizes
def _offsets_of_ids(ids: Tensor, count: int, name: str) -> Tensor:
    offsets: Tensor = ops._segment_offsets.default(ids, False, count, ids.shape[0], False, name)
    return offsets


class BatchedSegments(Groups):
    """Segments along the last dimension of `indices`, for values that start with `batch_shape`.

    The indices are offsets, or else lengths, which with `cover_rows` must add up to all rows.
    """

    def __init__(
        self,
        indices: Tensor,
        values: Tensor,
        name: str,
        *,
        are_lengths: bool = False,
        cover_rows: bool = False,
    ) -> None:
        check_fits(name, indices, values)
        self._indices, self._are_lengths, self._cover_rows = indices, are_lengths, cover_rows
        self.dim = indices.dim() - 1
        self.count = indices.shape[-1] - int(not are_lengths)
        self.batch_shape = values.shape[: self.dim]
        self.is_shared = math.prod(indices.shape[:-1]) == 1
        self._trailing = (..., *[None] * (values.dim() - indices.dim()))

    @classmethod
    def from_ids(cls, ids: Tensor, count: int, values: Tensor, name: str) -> "BatchedSegments":
        check_fits(name, ids, values)
        rows = ids.shape[-1]
        shape = ids.shape[:-1]
        batches = math.prod(shape)
        flat = ids.reshape(batches, rows)
        if batches != 1:
            batch = torch.arange(batches, device=ids.device).unsqueeze(1)
            # An id past the last would pass as one of the next batch. -1 is refused.
            flat = (flat + batch * count).masked_fill(flat.clamp(0, count - 1) != flat, -1)
        offsets = _offsets_of_ids(flat.flatten(), batches * count, name)
        if batches != 1:
            offsets = offsets.as_strided((batches, count + 1), (count, 1)) - batch * rows
        return cls(offsets.reshape(*shape, count + 1), values, name)

    @property
    def offsets(self) -> Tensor:
        return F.pad(self._indices.cumsum(-1), (1, 0)) if self._are_lengths else self._indices

    @property
    def lengths(self) -> Tensor:
        return (self._indices if self._are_lengths else self._indices.diff())[self._trailing]

    def _reduce(self, x: Tensor, op: str, **options: Any) -> Tensor:
        rows = x.shape[self.dim]
        if self.is_shared:
            return segment_reduce(
                x, op, offsets=self._shared_offsets(rows), dim=self.dim, **options
            )
        flat, offsets = x.flatten(0, self.dim), self._flat_offsets(rows)
        if self._cover_rows:
            result = segment_reduce(flat, op, offsets=offsets, **options)
        elif op in ("prod", "logsumexp"):
            # A NaN in no segment would reach its own gradient.
            bounds = offsets[:-1].view(math.prod(self.batch_shape), self.count + 1)
            starts, ends = bounds[:, :-1].flatten(), bounds[:, 1:].flatten()
            result = segment_reduce(flat, op, offsets=starts, ends=ends, **options)
        else:
            result = segment_reduce(flat, op, offsets=offsets, **options)
            result = torch.unflatten(result, 0, (*self.batch_shape, self.count + 1))
            return result.narrow(self.dim, 0, self.count).contiguous()
        return torch.unflatten(result, 0, (*self.batch_shape, self.count))

    def _expand(self, y: Tensor, rows: int) -> Tensor:
        if self.is_shared:
            return segment_expand(y, offsets=self._shared_offsets(rows), size=rows, dim=self.dim)
        padded = F.pad(y, [0, 0] * (y.dim() - self.dim - 1) + [0, int(not self._cover_rows)])
        size = math.prod(self.batch_shape) * rows
        result = segment_expand(
            padded.flatten(0, self.dim), offsets=self._flat_offsets(rows), size=size
        )
        return torch.unflatten(result, 0, (*self.batch_shape, rows))

    def _shared_offsets(self, rows: int) -> Tensor:
        offsets = self.offsets.flatten()
        if self._cover_rows:
            torch._assert_async(
                offsets[-1] == rows, "expected lengths to add up to the number of rows"
            )
        return offsets

    def _flat_offsets(self, rows: int) -> Tensor:
        """Unless they cover it, one more segment in each batch takes the rows before the next."""
        indices = self._indices.expand(*self.batch_shape, -1).flatten(0, -2)
        offsets: Tensor = ops._flat_offsets.default(
            indices, rows, self._are_lengths, self._cover_rows
        )
        return offsets

    def _to_rows(self, arg: Tensor) -> Tensor:
        return arg + self.offsets[..., :-1][self._trailing]
