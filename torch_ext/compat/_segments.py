"""``torch.segment_reduce`` and torch_scatter's segment functions, on torch_ext's kernels.

The torch_scatter functions keep its conventions: segments run along the last dimension of
``indptr`` or ``index``, an empty segment gives 0, and ``min`` and ``max`` return the winning row of
``src`` (``src.size(dim)`` if there is none) and send the gradient to the first of tied rows.
"""

from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.tracing import as_size
from torch_ext.compat._batched_segments import BatchedSegments, check_fits
from torch_ext.compat._groups import check_choice, check_out, deliver, without_arg
from torch_ext.compat._scattered_groups import ScatteredGroups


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
    check_choice(op, ["sum", "mean", "prod", "min", "max"])
    if indices is not None:
        raise RuntimeError("expected lengths or offsets; as in PyTorch, indices is not supported")
    if offsets is not None:
        segments = BatchedSegments(offsets, data, "offsets")
    elif lengths is not None:
        segments = BatchedSegments(
            lengths, data, "lengths", are_lengths=True, cover_rows=not unsafe
        )
    else:
        raise RuntimeError("expected lengths or offsets, got neither")
    if axis not in (segments.dim, segments.dim - data.dim()):
        raise RuntimeError(
            f"expected axis to be the last dimension of lengths or offsets, {segments.dim}, "
            f"got {axis}"
        )
    if op != "mean" or initial is None:
        return segments.reduce(data, op, initial=initial)
    wide = torch.promote_types(data.dtype, torch.float32)
    sums = segments.reduce(data, "sum", initial=initial, out_dtype=wide)
    return (sums / segments.divisors()).to(data.dtype)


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
        dim_size = as_size(index.max()) + 1 if index.numel() else 0
    return BatchedSegments.from_ids(index, dim_size, src, "index")


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return deliver(_csr(src, indptr).sum(src), out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return deliver(_csr(src, indptr).mean(src), out)


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _csr(src, indptr).extreme(src, "min")
    return deliver(values, out), arg


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _csr(src, indptr).extreme(src, "max")
    return deliver(values, out), arg


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    sums = _coo(src, index, out, dim_size).sum(src)
    check_out(out, sums)
    return sums if out is None else out.add_(sums)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return deliver(_coo(src, index, out, dim_size).mean(src, out), out)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _coo(src, index, out, dim_size).extreme(src, "min", out)
    return deliver(values, out), arg


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = _coo(src, index, out, dim_size).extreme(src, "max", out)
    return deliver(values, out), arg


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


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduces the ranges that ``indptr`` bounds. ``out`` is overwritten."""
    check_choice(reduce, list(_CSR))
    return without_arg(_CSR[reduce](src, indptr, out))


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
    check_choice(reduce, list(_COO))
    return without_arg(_COO[reduce](src, index, out, dim_size))


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each entry of ``src`` over its range. Without ``out`` it synchronises once."""
    segments = _csr(src, indptr)
    if out is None:
        return segments.expand(src, as_size(indptr.max()) if indptr.numel() else 0)
    rows = out.shape[segments.dim]
    result = segments.expand(src, rows)
    check_out(out, result)
    row = torch.arange(rows, device=src.device)
    covered = (row >= segments.offsets[..., :1]) & (row < segments.offsets[..., -1:])
    covered = covered.view(*covered.shape, *[1] * (src.dim() - covered.dim()))
    return out.copy_(torch.where(covered, result, out))


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Selects entries of ``src`` by ``index``, in any order."""
    check_fits("index", index, src)
    dim = index.dim() - 1
    aligned = index.view(*index.shape, *[1] * (src.dim() - index.dim()))
    groups = ScatteredGroups(aligned, src, dim, src.shape[dim])
    return deliver(groups.expand(src, groups.rows), out)
