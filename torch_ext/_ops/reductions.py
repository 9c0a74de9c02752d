"""Device-wide and segmented reductions."""

import torch
from torch import Tensor

from torch_ext._library import ops
from torch_ext._ops.tracing import keeping_sizes


def reduce(
    x: Tensor,
    op: str = "sum",
    *,
    initial: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Reduces the whole tensor to a 0-d one. The arguments are as in :func:`segment_reduce`.

    ``argmin`` and ``argmax`` index the flattened tensor.
    """
    result: Tensor = ops.reduce.default(x, op, initial=initial, out_dtype=out_dtype)
    return result


@keeping_sizes
def segment_reduce(
    x: Tensor,
    op: str = "sum",
    *,
    offsets: Tensor | None = None,
    ends: Tensor | None = None,
    lengths: Tensor | None = None,
    segment_ids: Tensor | None = None,
    num_segments: int | None = None,
    dim: int = 0,
    initial: float | None = None,
    empty_value: float | None = None,
    out_dtype: torch.dtype | None = None,
    validate: bool = False,
    index: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Reduces each of S segments along ``dim``. Rows in no segment are ignored.

    Args:
        x: floating, int32 or int64, of any rank.
        op: ``sum``, ``mean``, ``prod``, ``min``, ``max``, ``argmin``, ``argmax`` or ``logsumexp``.
            An arg result counts from the segment's start; the first of equal values wins.
        offsets: S + 1 boundaries, or S starts if ``ends`` is given.
        ends: S ends. Such segments may leave gaps, overlap, and come in any order.
        lengths: S lengths, from row 0.
        segment_ids: the sorted segment of each row.
        num_segments: S. With ``segment_ids``, leaving it out costs one synchronisation.
        dim: the dimension that holds the rows.
        initial: folded once into every ``sum``, ``prod``, ``min`` and ``max``.
        empty_value: the result for an empty segment, in place of the operator's identity.
        out_dtype: any floating type for a floating result, int32 or int64 for an integer one.
        validate: on CUDA, synchronise and raise an error for malformed segments, as the CPU
            always does. Otherwise the kernel fails a device assertion.
        index: E rows of ``x``. The segments then run along it, and position i contributes
            ``x[index[i]]``, which is never written to memory.
        weights: a factor for each position, ``[E]``, or ``[E, heads]`` where ``x`` has the heads
            after ``dim``.
    """
    result: Tensor = ops.segment_reduce.default(
        x,
        op,
        offsets=offsets,
        ends=ends,
        lengths=lengths,
        segment_ids=segment_ids,
        num_segments=num_segments,
        dim=dim,
        initial=initial,
        empty_value=empty_value,
        out_dtype=out_dtype,
        validate=validate,
        index=index,
        weights=weights,
    )
    return result


@keeping_sizes
def segment_softmax(
    x: Tensor,
    *,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    segment_ids: Tensor | None = None,
    num_segments: int | None = None,
    dim: int = 0,
) -> Tensor:
    """The softmax within each segment, and 0 for a row in none. See :func:`segment_reduce`."""
    result: Tensor = ops.segment_softmax.default(
        x,
        offsets=offsets,
        lengths=lengths,
        segment_ids=segment_ids,
        num_segments=num_segments,
        dim=dim,
    )
    return result


@keeping_sizes
def segment_expand(
    y: Tensor,
    *,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    segment_ids: Tensor | None = None,
    size: int | None = None,
    dim: int = 0,
) -> Tensor:
    """Repeats each segment's entry of ``y`` over its rows, and gives 0 to a row in none.

    ``size`` is the number of rows. With ``offsets`` or ``lengths``, leaving it out costs one
    synchronisation.
    """
    result: Tensor = ops.segment_expand.default(
        y, offsets=offsets, lengths=lengths, segment_ids=segment_ids, size=size, dim=dim
    )
    return result
