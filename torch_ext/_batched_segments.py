"""Offsets with leading dimensions, which give each batch of a tensor segments of its own."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._groups import Groups
from torch_ext._library import ops
from torch_ext._reductions import segment_expand, segment_reduce


def check_fits(name: str, indices: Tensor, values: Tensor) -> None:
    leading = zip(indices.shape[:-1], values.shape, strict=False)
    if not 1 <= indices.dim() <= values.dim() or any(i not in (1, v) for i, v in leading):
        raise RuntimeError(
            f"expected {name} with 1 to {values.dim()} dimensions, all but the last broadcasting "
            f"to the values' shape {list(values.shape)}, got shape {list(indices.shape)}"
        )


def _shifted(indices: Tensor, batch_shape: torch.Size, limit: int, step: int) -> Tensor:
    """Moves batch i by i * step, as [batches, n]. An index past `limit` becomes -1, which is
    refused: it would otherwise pass as one of the next batch."""
    batches = math.prod(batch_shape)
    flat = indices.expand(*batch_shape, -1).reshape(batches, indices.shape[-1])
    shift = torch.arange(batches, device=indices.device).unsqueeze(1) * step
    return (flat + shift).masked_fill(flat.clamp(0, limit) != flat, -1)


class BatchedSegments(Groups):
    """Segments along the last dimension of `offsets`, for values that start with `batch_shape`."""

    def __init__(self, offsets: Tensor, values: Tensor, name: str) -> None:
        check_fits(name, offsets, values)
        self.offsets = offsets
        self.dim = offsets.dim() - 1
        self.count = offsets.shape[-1] - 1
        self.batch_shape = values.shape[: self.dim]
        self.is_shared = math.prod(offsets.shape[:-1]) == 1
        self._trailing = (..., *[None] * (values.dim() - offsets.dim()))

    @classmethod
    def from_ids(cls, ids: Tensor, count: int, values: Tensor, name: str) -> "BatchedSegments":
        check_fits(name, ids, values)
        rows = ids.shape[-1]
        shape = ids.shape[:-1]
        batches = math.prod(shape)
        flat = (ids if batches == 1 else _shifted(ids, shape, count - 1, count)).flatten()
        offsets = ops._segment_offsets.default(flat, False, batches * count, len(flat), False, name)
        if batches != 1:
            shift = torch.arange(batches, device=ids.device).unsqueeze(1) * rows
            offsets = offsets.as_strided((batches, count + 1), (count, 1)) - shift
        return cls(offsets.reshape(*shape, count + 1), values, name)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()[self._trailing]

    def _reduce(self, x: Tensor, op: str, **options: Any) -> Tensor:
        if self.is_shared:
            return segment_reduce(x, op, offsets=self.offsets.flatten(), dim=self.dim, **options)
        rows, flat = x.shape[self.dim], x.flatten(0, self.dim)
        if op in ("prod", "logsumexp"):
            # A NaN in no segment would reach its own gradient.
            bounds = _shifted(self.offsets, self.batch_shape, rows, rows)
            starts, ends = bounds[:, :-1].flatten(), bounds[:, 1:].flatten()
            result = segment_reduce(flat, op, offsets=starts, ends=ends, **options)
            return torch.unflatten(result, 0, (*self.batch_shape, self.count))
        result = segment_reduce(flat, op, offsets=self._flat_offsets(rows), **options)
        result = torch.unflatten(result, 0, (*self.batch_shape, self.count + 1))
        return result.narrow(self.dim, 0, self.count).contiguous()

    def _expand(self, y: Tensor, rows: int) -> Tensor:
        if self.is_shared:
            return segment_expand(y, offsets=self.offsets.flatten(), size=rows, dim=self.dim)
        padded = F.pad(y, [0, 0] * (y.dim() - self.dim - 1) + [0, 1]).flatten(0, self.dim)
        size = math.prod(self.batch_shape) * rows
        result = segment_expand(padded, offsets=self._flat_offsets(rows), size=size)
        return torch.unflatten(result, 0, (*self.batch_shape, rows))

    def _flat_offsets(self, rows: int) -> Tensor:
        """One more segment in each batch takes the rows between its last offset and the next."""
        bounds = _shifted(self.offsets, self.batch_shape, rows, rows).flatten()
        return F.pad(bounds, (0, 1), value=math.prod(self.batch_shape) * rows)

    def _to_rows(self, arg: Tensor) -> Tensor:
        return arg + self.offsets[..., :-1][self._trailing]
