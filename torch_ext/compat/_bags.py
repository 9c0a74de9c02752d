"""``torch.nn.functional.embedding_bag`` as a segmented reduce over gathered rows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._ops.edges import take_rows
from torch_ext._ops.reductions import segment_reduce
from torch_ext._ops.tracing import may_need_gradient
from torch_ext.compat._bag_gradients import reduce_bags
from torch_ext.compat._groups import NARROW_INTEGERS

_INTEGERS = (*NARROW_INTEGERS, torch.int32, torch.int64)


def _check_mode(mode: str, **options: bool) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"embedding_bag: expected mode to be one of sum, mean, max, got {mode!r}")
    for name, is_set in options.items():
        if is_set and mode == "max":
            raise ValueError(f"embedding_bag: expected mode 'sum' or 'mean' with {name}, got 'max'")


def _check_tensors(input: Tensor, weight: Tensor, offsets: Tensor | None) -> None:
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(
            "embedding_bag: expected weight to be floating with 2 dimensions, "
            f"got {weight.dtype} of shape {list(weight.shape)}"
        )
    if input.is_nested and (input.layout != torch.jagged or input.lengths() is not None):  # type: ignore[attr-defined]
        raise ValueError(
            "embedding_bag: expected a nested input to be jagged and without holes, got "
            + ("one with lengths" if input.layout == torch.jagged else str(input.layout))
        )
    if input.dim() not in (1, 2):
        raise ValueError(
            f"embedding_bag: expected input with 1 or 2 dimensions, got shape {list(input.shape)}"
        )
    if input.dim() == 2 and offsets is not None:
        raise ValueError(
            "embedding_bag: expected offsets to be None beside an input of 2 dimensions"
        )
    if input.dim() == 1 and (offsets is None or offsets.dim() != 1):
        raise ValueError(
            "embedding_bag: expected offsets with 1 dimension beside an input of 1 dimension, "
            f"got {None if offsets is None else f'shape {list(offsets.shape)}'}"
        )
    for name, indices in [("input", input), ("offsets", offsets)]:
        if indices is not None and (
            indices.dtype not in _INTEGERS or indices.device != weight.device
        ):
            raise RuntimeError(
                f"embedding_bag: expected {name} to be integers on {weight.device}, "
                f"got {indices.dtype} on {indices.device}"
            )


def _check_factors(factors: Tensor, input: Tensor, weight: Tensor, mode: str) -> None:
    if mode != "sum":
        raise NotImplementedError(
            f"embedding_bag: expected mode 'sum' with per_sample_weights, got {mode!r}"
        )
    if factors.shape != input.shape:
        raise ValueError(
            f"embedding_bag: expected per_sample_weights of input's shape {list(input.shape)}, "
            f"got {list(factors.shape)}"
        )
    widest = torch.promote_types(weight.dtype, torch.float32)
    fits = factors.is_floating_point() and factors.dtype.itemsize <= widest.itemsize
    if not fits or factors.device != weight.device:
        raise RuntimeError(
            f"embedding_bag: expected per_sample_weights to be floating, at most {widest}, "
            f"on {weight.device}, got {factors.dtype} on {factors.device}"
        )


def _widened(indices: Tensor) -> Tensor:
    return indices.long() if indices.dtype in NARROW_INTEGERS else indices


def _boundaries(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """One more than there are bags."""
    if input.is_nested:
        offsets, include_last_offset = input.offsets(), True  # type: ignore[attr-defined]
    if offsets is None:
        return torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
    offsets = _widened(offsets)
    if offsets.shape[0] > 0:
        torch._assert_async(offsets[0] == 0, "embedding_bag: expected offsets to start at 0")
    elif include_last_offset:
        raise RuntimeError("embedding_bag: expected offsets with include_last_offset, got none")
    if include_last_offset:
        return offsets
    return torch.cat([offsets, offsets.new_full((1,), input.shape[0])])


def _entries(bags: Tensor) -> Tensor:
    return bags.values() if bags.is_nested else bags.flatten()


def _renormalise(weight: Tensor, index: Tensor, bounds: Tensor, limit: float, p: float) -> None:
    # The reduction would notice these faults only after the weight has changed.
    torch._assert_async(
        ((index >= 0) & (index < weight.shape[0])).all(),
        "embedding_bag: expected input from 0 to below the number of rows of weight",
    )
    torch._assert_async(
        (bounds.diff() >= 0).all() & (bounds[-1] <= index.shape[0]),
        "embedding_bag: expected offsets that do not decrease, up to the length of input",
    )
    torch.embedding_renorm_(weight.detach(), index, limit, p)


def _without_padding(
    index: Tensor, factors: Tensor | None, bounds: Tensor, padding_idx: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Moves the padding behind the last bag. A factor of 0 would let a NaN through, and dropping
    the entries would synchronise."""
    kept = index != padding_idx
    lengths = segment_reduce(kept.int(), "sum", offsets=bounds)
    kept_so_far = kept.cumsum(0)
    from_the_end = torch.arange(index.shape[0] - 1, -1, -1, device=index.device) + kept_so_far
    place = torch.where(kept, kept_so_far - 1, from_the_end)

    def move(entries: Tensor) -> Tensor:
        return torch.empty_like(entries).scatter(0, place, entries)

    return move(index), None if factors is None else move(factors), F.pad(lengths.cumsum(0), (1, 0))


def _first_maxima(weight: Tensor, index: Tensor, bounds: Tensor) -> Tensor:
    """The maxima, with all of the gradient for the first of tied rows."""
    position = segment_reduce(weight, "argmax", offsets=bounds, index=index)
    found = position >= 0
    rows = torch.where(found, index[torch.where(found, position + bounds[:-1, None], 0)], 0).long()
    # The bags that one element wins all read it through the first of them. take_rows then adds up
    # their gradients in a fixed order, and leaves gather's backward pass only zeros to add.
    elements = (
        rows * weight.shape[1] + torch.arange(weight.shape[1], device=rows.device)
    ).flatten()
    ordered, order = elements.sort(stable=True)
    first_readers = order[torch.searchsorted(ordered, elements)]
    maxima = take_rows(weight.gather(0, rows).flatten(), first_readers)
    return torch.where(found, maxima.view_as(rows), 0)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """``torch.nn.functional.embedding_bag``, with deterministic gradients.

    Only ``max_norm`` synchronises.
    """
    _check_mode(mode, sparse=sparse, scale_grad_by_freq=scale_grad_by_freq)
    _check_tensors(input, weight, offsets)
    if per_sample_weights is not None:
        _check_factors(per_sample_weights, input, weight, mode)
    if sparse and scale_grad_by_freq and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "embedding_bag: expected sparse or scale_grad_by_freq for a weight that needs a "
            "gradient, got both"
        )
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise RuntimeError(
            f"embedding_bag: expected padding_idx from {-rows} to {rows - 1}, got {padding_idx}"
        )

    index, bounds = _widened(_entries(input)), _boundaries(input, offsets, include_last_offset)
    factors = None if per_sample_weights is None else _entries(per_sample_weights)
    if max_norm is not None:
        _renormalise(weight, index, bounds, max_norm, norm_type)
    if padding_idx is not None:
        index, factors, bounds = _without_padding(index, factors, bounds, padding_idx % rows)
    if may_need_gradient(weight):
        if sparse or scale_grad_by_freq:
            return reduce_bags(weight, index, factors, bounds, mode, sparse)
        if mode == "max" and index.shape[0] > 0 and rows > 0:
            return _first_maxima(weight, index, bounds)
    return segment_reduce(weight, mode, offsets=bounds, index=index, weights=factors, empty_value=0)
