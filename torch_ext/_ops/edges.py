"""Reductions over the edges of a graph that come in any order."""

import torch
from torch import Tensor

from torch_ext._library import ops
from torch_ext._ops.tracing import keeping_sizes


@keeping_sizes
def scatter_reduce(
    x: Tensor,
    op: str,
    targets: Tensor,
    count: int,
    *,
    index: Tensor | None = None,
    weights: Tensor | None = None,
    dim: int = 0,
    initial: float | None = None,
    empty_value: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """:func:`segment_reduce`, where edge e belongs to segment ``targets[e]`` of ``count``.

    An arg result is the number of the edge.
    """
    options = (dim, initial, empty_value, out_dtype, False)
    result: Tensor = ops._edge_reduce.default(
        x, index, weights, None, None, targets, count, op, *options
    )
    return result


def take_rows(x: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """``x.index_select(dim, index)``, with a deterministic gradient."""
    result: Tensor = ops._take_rows.default(x, index, dim)
    return result


def empty_cache() -> None:
    """Frees the cached sorts, which scatters and gathered reductions reuse in their next call.

    Those of a CUDA graph stay for as long as it does.
    """
    ops._forget_edges()
