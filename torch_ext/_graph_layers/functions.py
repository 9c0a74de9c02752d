"""Deterministic forms of the functions that PyTorch Geometric's layers call.

Each has the arguments of PyG's function, and hands it what our kernels do not take.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index, utils
from torch_geometric.nn.conv.gcn_conv import gcn_norm as stock_gcn_norm
from torch_geometric.utils import scatter as stock_scatter
from torch_geometric.utils import segment as stock_segment
from torch_geometric.utils import softmax as stock_softmax
from torch_geometric.utils.num_nodes import maybe_num_nodes

from torch_ext._ops.blas import is_plain
from torch_ext._ops.devices import can
from torch_ext._ops.edges import scatter_reduce, take_rows
from torch_ext._ops.reductions import segment_reduce, segment_softmax

_OPS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "min", "max": "max"}


def is_index(index: Any, dims: int = 1) -> bool:
    return (
        isinstance(index, Tensor)
        and index.layout == torch.strided
        and index.dtype in (torch.int32, torch.int64)
        and index.dim() == dims
    )


def unwrapped(index: Tensor) -> Tensor:
    return index.as_tensor() if isinstance(index, (EdgeIndex, Index)) else index


def _has_rows(src: Tensor, dim: int) -> bool:
    return is_plain(src) and -src.dim() <= dim < src.dim()


def scatter(
    src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Any:
    if not (reduce in _OPS and _has_rows(src, dim) and is_index(index)):
        return stock_scatter(src, index, dim, dim_size, reduce)
    targets = unwrapped(index).expand(src.shape[dim])
    count = maybe_num_nodes(targets, dim_size)
    return scatter_reduce(src, _OPS[reduce], targets, count, dim=dim, empty_value=0)


def segment(src: Tensor, ptr: Tensor, reduce: str = "sum") -> Any:
    if not (reduce in _OPS and _has_rows(src, 0) and is_index(ptr)):
        return stock_segment(src, ptr, reduce)
    return segment_reduce(src, _OPS[reduce], offsets=unwrapped(ptr), empty_value=0)


def softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Any:
    groups = ptr if index is None else index
    if groups is None or not (_has_rows(src, dim) and is_index(groups)):
        return stock_softmax(src, index, ptr, num_nodes, dim)
    groups = unwrapped(groups)
    if index is None:
        return segment_softmax(src, offsets=groups, dim=dim)
    count = maybe_num_nodes(groups, num_nodes) if ptr is None else ptr.shape[-1] - 1
    # Not logsumexp, whose rounding would spoil the weights of large scores.
    peaks = scatter_reduce(src.detach(), "max", groups, count, dim=dim)
    terms = (src - take_rows(peaks, groups, dim)).exp()
    wide = torch.promote_types(terms.dtype, torch.float32)
    totals = scatter_reduce(terms, "sum", groups, count, dim=dim, empty_value=1, out_dtype=wide)
    return (terms * take_rows(totals.reciprocal(), groups, dim)).to(terms.dtype)


def _weights_with_loops(edges: Tensor, weights: Tensor, fill: float, count: int) -> Tensor:
    """Of a node's own loops the last counts. PyG lets them race on CUDA."""
    is_loop = edges[0] == edges[1]
    # Weight 0 is the fill, and those of the edges follow.
    places = torch.arange(1, edges.shape[1] + 1, device=edges.device)
    last_loops = scatter_reduce(places * is_loop, "max", edges[1], count, empty_value=0)
    padded = torch.cat([weights.new_full((1,), fill), weights])
    return take_rows(padded, torch.cat([places[is_loop.logical_not()], last_loops]))


def gcn_norm(
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    improved: bool = False,
    add_self_loops: bool = True,
    flow: str = "source_to_target",
    dtype: torch.dtype | None = None,
) -> Any:
    if not (is_index(edge_index, 2) and can(edge_index.device, "run")) or not (
        edge_weight is None or (is_plain(edge_weight) and edge_weight.shape == edge_index.shape[1:])
    ):
        options = (num_nodes, improved, add_self_loops, flow, dtype)
        return stock_gcn_norm(edge_index, edge_weight, *options)
    count = maybe_num_nodes(edge_index, num_nodes)
    if add_self_loops:
        if edge_weight is not None:
            fill = 2 if improved else 1
            edge_weight = _weights_with_loops(unwrapped(edge_index), edge_weight, fill, count)
        edge_index, _ = utils.add_remaining_self_loops(edge_index, num_nodes=count)
    rows, columns = unwrapped(edge_index)
    if edge_weight is None:
        edge_weight = torch.ones(rows.shape, dtype=dtype, device=rows.device)
    targets = columns if flow == "source_to_target" else rows
    wide = torch.promote_types(edge_weight.dtype, torch.float32)
    degrees = scatter_reduce(edge_weight, "sum", targets, count, out_dtype=wide)
    # Masked before the root, whose slope at 0 would turn even a gradient of 0 into NaN.
    scales = degrees.masked_fill(degrees == 0, math.inf).rsqrt()
    weights = take_rows(scales, rows) * edge_weight * take_rows(scales, columns)
    return edge_index, weights.to(edge_weight.dtype)


REPLACEMENTS: dict[Any, Any] = {
    stock_scatter: scatter,
    stock_segment: segment,
    stock_softmax: softmax,
    stock_gcn_norm: gcn_norm,
}
