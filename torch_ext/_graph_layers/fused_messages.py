"""One ``propagate`` of a PyTorch Geometric layer as one reduction over gathered rows."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import GraphConv, MessagePassing

from torch_ext._graph_layers.functions import is_index, unwrapped
from torch_ext._graph_layers.message_recipe import MessageRecipe, is_gathered
from torch_ext._ops.blas import is_plain
from torch_ext._ops.edges import scatter_reduce
from torch_ext._ops.tracing import may_need_gradient
from torch_ext._swap.obstacles import Obstacle, call_obstacle, global_obstacle, report
from torch_ext._swap.recomputation import as_in_forward

_OWN_MESSAGE = Obstacle("has a message of its own", "send x_j, or x_j times a weight")
_UNUSUAL_CALL = Obstacle("propagates in an unusual way", "pass the edges, and the rest by name")


def _has_hooks(layer: Any) -> bool:
    return bool(
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
    )


def _layer_obstacle(layer: Any, recipe: MessageRecipe) -> Obstacle | None:
    cls = type(layer)
    if cls.message is not recipe.function or "message" in layer.__dict__:
        return _OWN_MESSAGE
    if cls.aggregate is not MessagePassing.aggregate or "aggregate" in layer.__dict__:
        return Obstacle("has an aggregate of its own", "pass aggr= instead")
    if getattr(layer.aggr_module, "_reduction", None) is None:
        return Obstacle("has another aggregation", "use a converted sum, mean, min or max")
    if layer.explain:
        return Obstacle("is being explained", "clear the masks")
    if layer.decomposed_layers != 1:
        return Obstacle("has decomposed_layers", "set it to 1")
    if as_in_forward(layer, "messages", _has_hooks, layer):
        return Obstacle("has a hook on its messages", "remove the hook")
    return call_obstacle(layer.aggr_module, "aggr_module") or global_obstacle()


def _takes_own_product(layer: Any, edge_index: Tensor) -> bool:
    """Whether PyG would call a ``message_and_aggregate`` that may differ from the messages."""
    if not (layer.fuse and layer.SUPPORTS_FUSED_EDGE_INDEX and isinstance(edge_index, EdgeIndex)):
        return False
    return edge_index.is_sorted_by_col and not (
        layer._original.message_and_aggregate is GraphConv.message_and_aggregate
        and type(layer).message is GraphConv.message
        and layer.flow == "source_to_target"
    )


def _edge_weights(factor: Tensor, x: Tensor, dim: int, edges: int) -> Tensor | None:
    """``[E]`` or ``[E, heads]``, if that is all that ``factor`` varies in beside x's rows."""
    if factor.dim() != x.dim() - dim or factor.dim() < 2:
        return None
    heads, *rest = factor.shape[1:]
    if any(size != 1 for size in rest):
        return None
    if heads == 1:
        return factor.flatten().expand(edges)
    return factor.flatten(1).expand(edges, heads) if rest and heads == x.shape[dim + 1] else None


def _fused(layer: Any, edge_index: Any, given: dict[str, Any], is_generated: bool) -> Any:
    recipe: MessageRecipe | None = getattr(layer, "_message_recipe", None)
    if recipe is None:
        return _OWN_MESSAGE
    if (obstacle := _layer_obstacle(layer, recipe)) is not None:
        return obstacle
    if not is_index(edge_index, 2):
        return Obstacle("got no list of edges", "pass an edge_index of shape [2, E]")
    if _takes_own_product(layer, edge_index):
        return Obstacle("has a message_and_aggregate of its own", "pass a plain edge_index")
    needed = [recipe.rows, *layer._update_arguments] + ([recipe.weights] if recipe.weights else [])
    if any(name not in given or name in layer.special_args or is_gathered(name) for name in needed):
        return _UNUSUAL_CALL

    source, target = (0, 1) if layer.flow == "source_to_target" else (1, 0)
    sizes = layer._check_input(edge_index, given.get("size"))
    x = given[recipe.rows]
    is_pair = isinstance(x, (tuple, list)) and len(x) == 2
    for side, nodes in enumerate(x) if is_pair else [(source, x)]:
        if isinstance(nodes, Tensor):
            layer._set_size(sizes, side, nodes)
    if is_pair:
        # The code that PyG generates sends the first of a pair, whatever the flow.
        x = x[0 if is_generated else source]
    weights = None if recipe.weights is None else given[recipe.weights]
    if not is_plain(x) or not (recipe.takes_none if weights is None else is_plain(weights)):
        return Obstacle("got a tensor that our kernels do not take", "pass plain floating ones")

    dim, dtype, edges = layer.node_dim % x.dim(), x.dtype, unwrapped(edge_index)
    if weights is not None:
        for method, arguments in recipe.views:
            weights = getattr(weights, method)(*arguments)
        if (weights := _edge_weights(weights, x, dim, edges.shape[1])) is None:
            return Obstacle("has weights that vary along a row", "give one for each edge or head")
        dtype = torch.promote_types(dtype, weights.dtype)
    op = layer.aggr_module._reduction
    if (op in ("min", "max") and may_need_gradient(x)) or (
        weights is not None and may_need_gradient(weights)
    ):
        # These gradients read x. PyG's read the gathered rows, so a program may change x in place.
        x = x.clone()
    result = scatter_reduce(
        x.double() if dtype == torch.float64 else x,
        op,
        edges[target],
        sizes[source] if sizes[target] is None else sizes[target],
        index=edges[source],
        weights=weights,
        dim=dim,
        empty_value=0,
        out_dtype=dtype,
    )
    return layer.update(result, **{name: given[name] for name in layer._update_arguments})


def call_propagate(layer: Any, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``stock`` is the class's ``propagate``: PyG's generic one, a generated one, or its own."""
    is_generated = "CollectArgs" in getattr(stock, "__globals__", ())
    if is_generated or stock is MessagePassing.propagate:
        edges = (*args, kwargs["edge_index"]) if "edge_index" in kwargs else args
        result = _fused(layer, edges[0], kwargs, is_generated) if len(edges) == 1 else _UNUSUAL_CALL
        if not isinstance(result, Obstacle):
            report(layer, "messages", None)
            return result
        report(layer, "messages", result)
    return stock(layer, *args, **kwargs)
