"""``torch.segment_reduce`` and torch_scatter's segment functions, on torch_ext's kernels.

The torch_scatter functions keep its conventions: segments run along the last dimension of
``indptr`` or ``index``, an empty segment gives 0, and ``min`` and ``max`` return the winning row of
``src`` (``src.size(dim)`` if there is none) and send the gradient to the first of tied rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._batched_segments import BatchedSegments

__all__ = [
    "gather_coo",
    "gather_csr",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_reduce",
    "segment_sum_coo",
    "segment_sum_csr",
]


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """``torch.segment_reduce``. Its checks run on the device, so it never synchronises."""
    op = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    _check_choice(op, ["sum", "mean", "prod", "min", "max"])
    if indices is not None:
        raise RuntimeError("expected lengths or offsets; as in PyTorch, indices is not supported")
    if offsets is not None:
        segments = BatchedSegments(offsets, data, "offsets")
    elif lengths is not None:
        segments = BatchedSegments(F.pad(lengths.cumsum(-1), (1, 0)), data, "lengths")
    else:
        raise RuntimeError("expected lengths or offsets, got neither")
    if axis not in (segments.dim, segments.dim - data.dim()):
        raise RuntimeError(
            f"expected axis to be the last dimension of lengths or offsets, {segments.dim}, "
            f"got {axis}"
        )
    if offsets is None and not unsafe:
        complete = (segments.offsets[..., -1] == data.shape[axis]).all()
        torch._assert_async(complete, "expected lengths to add up to data.size(axis)")
    if op != "mean" or initial is None:
        return segments.reduce(data, op, initial=initial)
    wide = torch.promote_types(data.dtype, torch.float32)
    sums = segments.reduce(data, "sum", initial=initial, out_dtype=wide)
    return (sums / segments.lengths.clamp(min=1)).to(data.dtype)


def _check_choice(reduce: str, choices: list[str]) -> None:
    if reduce not in choices:
        raise ValueError(f"expected reduce to be one of {', '.join(choices)}, got {reduce!r}")


def _check_out(out: Tensor | None, result: Tensor) -> None:
    def describe(x: Tensor) -> str:
        return f"shape {list(x.shape)} and dtype {x.dtype} on {x.device}"

    if out is not None and (out.shape, out.dtype, out.device) != (
        result.shape,
        result.dtype,
        result.device,
    ):
        raise RuntimeError(f"expected out of {describe(result)}, got {describe(out)}")


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    _check_out(out, result)
    return result if out is None else out.copy_(result)


def _csr(src: Tensor, indptr: Tensor) -> BatchedSegments:
    if indptr.dim() > 0 and indptr.shape[-1] == 0:
        indptr = indptr.new_zeros(*indptr.shape[:-1], 1)
    return BatchedSegments(indptr, src, "indptr")


def _coo(src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None) -> BatchedSegments:
    dim = index.dim() - 1
    if 0 <= dim < src.dim():
        if index.shape[dim] not in (1, src.shape[dim]):
            raise RuntimeError(
                f"expected index to have an entry for each of the {src.shape[dim]} rows of src, "
                f"got shape {list(index.shape)}"
            )
        index = index.expand(*index.shape[:-1], src.shape[dim])
    if out is not None:
        dim_size = out.shape[dim]
    elif dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() else 0
    return BatchedSegments.from_ids(index, dim_size, src, "index")


def _sum(segments: BatchedSegments, src: Tensor) -> Tensor:
    return segments.reduce(src, "sum", out_dtype=src.dtype)


def _mean(segments: BatchedSegments, src: Tensor, start: Tensor | None = None) -> Tensor:
    if src.is_floating_point() and start is None:
        return segments.reduce(src, "mean", empty_value=0)
    floating = src.is_floating_point()
    wide = torch.promote_types(src.dtype, torch.float32 if floating else torch.int64)
    sums = segments.reduce(src, "sum", out_dtype=wide)
    if start is not None:
        _check_out(start, sums.to(src.dtype))
        sums = sums + start
    counts = segments.lengths.clamp(min=1)
    return sums.div(counts, rounding_mode=None if floating else "trunc").to(src.dtype)


def _extreme(
    segments: BatchedSegments, src: Tensor, op: str, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    rows = src.shape[segments.dim]
    position = segments.reduce(src, "arg" + op)
    found = position >= 0
    arg = position + segments.starts
    values = src.gather(segments.dim, arg.clamp(0, rows - 1)) if rows else _sum(segments, src)
    if start is not None:
        _check_out(start, values)
        found = found & ((values > start if op == "max" else values < start) | values.isnan())
    return torch.where(found, values, 0 if start is None else start), torch.where(found, arg, rows)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _deliver(_sum(_csr(src, indptr), src), out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _deliver(_mean(_csr(src, indptr), src), out)


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _extreme(_csr(src, indptr), src, "min")
    return _deliver(values, out), arg


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _extreme(_csr(src, indptr), src, "max")
    return _deliver(values, out), arg


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    sums = _sum(_coo(src, index, out, dim_size), src)
    _check_out(out, sums)
    return sums if out is None else out.add_(sums)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _deliver(_mean(_coo(src, index, out, dim_size), src, out), out)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _extreme(_coo(src, index, out, dim_size), src, "min", out)
    return _deliver(values, out), arg


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _extreme(_coo(src, index, out, dim_size), src, "max", out)
    return _deliver(values, out), arg


segment_add_csr = segment_sum_csr
segment_add_coo = segment_sum_coo

_CSR: dict[str, Any] = {
    "sum": segment_sum_csr,
    "add": segment_add_csr,
    "mean": segment_mean_csr,
    "min": segment_min_csr,
    "max": segment_max_csr,
}
_COO: dict[str, Any] = {
    "sum": segment_sum_coo,
    "add": segment_add_coo,
    "mean": segment_mean_coo,
    "min": segment_min_coo,
    "max": segment_max_coo,
}


def _values(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the ranges that ``indptr`` bounds. ``out`` is overwritten."""
    _check_choice(reduce, list(_CSR))
    return _values(_CSR[reduce](src, indptr, out))


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces by the sorted ``index``, starting from the contents of ``out``.

    Without ``out`` or ``dim_size`` it synchronises once.
    """
    _check_choice(reduce, list(_COO))
    return _values(_COO[reduce](src, index, out, dim_size))


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each entry of ``src`` over its range. Without ``out`` it synchronises once."""
    segments = _csr(src, indptr)
    if out is None:
        return segments.expand(src, int(indptr.max()) if indptr.numel() else 0)
    rows = out.shape[segments.dim]
    result = segments.expand(src, rows)
    _check_out(out, result)
    row = torch.arange(rows, device=src.device)
    covered = (row >= segments.offsets[..., :1]) & (row < segments.offsets[..., -1:])
    covered = covered.view(*covered.shape, *[1] * (src.dim() - covered.dim()))
    return out.copy_(torch.where(covered, result, out))


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Selects entries of ``src`` by ``index``, in any order."""
    count = src.shape[min(index.dim(), src.dim()) - 1]
    # In sorted order the gradient is a segment sum, which is deterministic.
    ids, order = index.sort(stable=True)
    segments = BatchedSegments.from_ids(ids, count, src, "index")
    rows = segments.expand(src, index.shape[-1])
    order = order.view(*order.shape, *[1] * (rows.dim() - order.dim())).expand_as(rows)
    return _deliver(torch.empty_like(rows).scatter_(segments.dim, order, rows), out)
