"""Sums and means of bags, where the table's gradient is sparse or scaled by frequency."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._library import ops
from torch_ext._ops.edges import scatter_reduce, take_rows
from torch_ext._ops.reductions import segment_reduce
from torch_ext._ops.tracing import is_recording
from torch_ext.compat._groups import accumulator


def _rows_in_bags(index: Tensor, bounds: Tensor) -> Tensor:
    """Entries in no bag name the first entry's row instead. Dropping them would synchronise, and
    an optimiser applies its momentum to every row that a sparse gradient names."""
    in_bag = torch.arange(index.shape[0], device=index.device) < bounds[-1]
    return torch.where(in_bag, index, index[:1])


def _sparse_gradient(
    grad: Tensor, index: Tensor, factors: Tensor | None, bounds: Tensor, rows: int, mode: str
) -> Tensor:
    """As in PyTorch, it has a row for each entry, and is not coalesced."""
    size = index.shape[0]
    if factors is None:
        values = ops._segment_expand.default(grad, bounds, None, size, 0, mode == "mean", None)
    else:
        edges = (None, factors, bounds, None, None, size)
        values = ops._edge_gradient.default(grad, None, *edges, mode, 0, None, grad.dtype, False)
    # Where all bags are empty, the forward pass has not checked the first entry.
    named = _rows_in_bags(index, bounds).clamp(0, rows - 1).long()
    result: Tensor = torch.ops.aten.embedding_sparse_backward(values, named, rows, -1, False)
    return result


def _shares(index: Tensor, factors: Tensor | None, rows: int, dtype: torch.dtype) -> Tensor:
    """Each entry's factor, over the number of entries that name its row."""
    counts = take_rows(scatter_reduce(torch.ones_like(index), "sum", index, rows), index).to(dtype)
    return counts.reciprocal() if factors is None else factors / counts


class _Bags(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        factors: Tensor | None,
        index: Tensor,
        bounds: Tensor,
        mode: str,
        sparse: bool,
    ) -> Tensor:
        ctx.rows, ctx.mode, ctx.sparse = weight.shape[0], mode, sparse
        # Another call's max_norm may change the table before the backward pass.
        reads_table = factors is not None and factors.requires_grad
        ctx.save_for_backward(weight if reads_table else None, factors, index, bounds)
        options = {"offsets": bounds, "index": index, "weights": factors}
        return segment_reduce(weight, mode, **options, empty_value=0)  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, factors, index, bounds = ctx.saved_tensors

        def dense(x: Tensor | None, weights: Tensor | None, of_weights: bool) -> Any:
            edges = (index, weights, bounds, None, None, ctx.rows)
            options = (ctx.mode, 0, None, grad.dtype, of_weights)
            return ops._edge_gradient.default(grad, x, *edges, *options)

        if ctx.sparse:
            of_table = _sparse_gradient(grad, index, factors, bounds, ctx.rows, ctx.mode)
        else:
            of_table = dense(None, _shares(index, factors, ctx.rows, accumulator(grad)), False)
        of_factors = None if table is None else dense(table, factors, True)
        return of_table, of_factors, None, None, None, None


def reduce_bags(
    weight: Tensor, index: Tensor, factors: Tensor | None, bounds: Tensor, mode: str, sparse: bool
) -> Tensor:
    """The gradient of ``weight`` is sparse, or else scaled by frequency."""
    if is_recording() or torch._C._are_functorch_transforms_active():
        # These keep no backward pass of ours, so PyTorch's gather has to carry the option.
        named = _rows_in_bags(index, bounds) if sparse else index
        rows = F.embedding(named, weight, scale_grad_by_freq=not sparse, sparse=sparse)
        return segment_reduce(rows, mode, offsets=bounds, weights=factors, empty_value=0)
    result: Tensor = _Bags.apply(weight, factors, index, bounds, mode, sparse)
    return result
