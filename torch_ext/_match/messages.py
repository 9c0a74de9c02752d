"""Finds gathered rows in Dynamo's graph, with a weight for each edge."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ext._match.calls import call_of, constant
from torch_ext._match.graph import is_tensor, other_operand, same_shape, value
from torch_ext._match.layers import widens

_EMBEDDING_OPTIONS = ("max_norm", "scale_grad_by_freq", "sparse")


@dataclass(frozen=True)
class Messages:
    """``x.index_select(dim, index) * weights``, which ``nodes`` compute."""

    nodes: frozenset[Node]
    x: Node
    dim: int
    # Of one dimension, or expanded from one.
    index: Node
    # Whether a negative index counts from the end.
    wraps: bool = False
    weights: Node | None = None
    # Those dimensions of the weights that are neither the edges nor the heads.
    spare_dims: tuple[int, ...] = ()


def dim_of(node: Node) -> int | None:
    """The call's ``dim``, counted from the front."""
    call = call_of(node)
    dim, rank = constant(call.arguments.get("dim")), value(call.input).dim()
    return int(dim) % rank if dim is not None and rank else None


def others(shape: Any, dim: int) -> list[Any]:
    return [*shape[:dim], *shape[dim + 1 :]]


def is_index(index: Any) -> bool:
    is_integer = is_tensor(index) and value(index).dtype in (torch.int32, torch.int64)
    return is_integer and value(index).dim() == 1


def spans_rows(index: Node, indexed: Node, dim: int) -> bool:
    """Whether an index of ``gather`` or ``scatter_add`` is the same all over each whole row."""
    sizes, strides = others(value(index).shape, dim), others(value(index).stride(), dim)
    fits = value(index).dim() == value(indexed).dim()
    return (
        fits
        and same_shape(sizes, others(value(indexed).shape, dim))
        and all(
            statically_known_true((size == 1) | ((size > 0) & (stride == 0)))
            for size, stride in zip(sizes, strides, strict=True)
        )
    )


def _subscripted(node: Node) -> Messages | None:
    """``x[index]``, ``x[:, index]``, ``x[..., index, :]`` and the like."""
    x, subscript = call_of(node).input, node.args[1]
    items: list[Any] = list(subscript) if isinstance(subscript, tuple) else [subscript]
    picks = [i for i, item in enumerate(items) if item not in (slice(None), Ellipsis)]
    if len(picks) != 1 or not is_index(items[place := picks[0]]):
        return None
    dim = value(x).dim() + place - len(items) if Ellipsis in items[:place] else place
    return Messages(frozenset([node]), x, dim, items[place], wraps=True)


def _gathered(node: Node) -> Messages | None:
    call, nodes = call_of(node), frozenset([node])
    given = call.arguments
    if not (call.name and is_tensor(node) and is_tensor(call.input)):
        return None
    if call.name == "getitem":
        return _subscripted(node)
    # torch.embedding has its operands the other way round.
    if node.target is F.embedding:
        is_plain = given.get("padding_idx") is None and not any(map(given.get, _EMBEDDING_OPTIONS))
        fits = is_plain and is_index(call.input)
        return Messages(nodes, given["weight"], 0, call.input) if fits else None
    if call.name not in ("index_select", "gather") or (dim := dim_of(node)) is None:
        return None
    index = given["index"]
    fits = spans_rows(index, call.input, dim) if call.name == "gather" else is_index(index)
    return Messages(nodes, call.input, dim, index) if fits else None


def _weighted(product: Node, rows: Node) -> Messages | None:
    weights, shape = other_operand(product, rows), value(product).shape
    if not (is_tensor(weights) and is_tensor(rows) and same_shape(value(rows).shape, shape)):
        return None
    if call_of(product).in_place and call_of(product).input is not rows:
        return None
    if (messages := find_messages(rows, takes_weights=False)) is None:
        return None
    sizes = value(weights).shape
    edges = messages.dim - len(shape) + len(sizes)
    if edges < 0 or not same_shape([sizes[edges]], [shape[messages.dim]]):
        return None
    spare = [i for i, size in enumerate(sizes) if i != edges and same_shape([size], [1])]
    kept = [i for i in range(len(sizes)) if i not in spare]
    # A weight for each element is as large as the rows, so there is nothing to spare.
    has_heads = kept == [edges, edges + 1] and edges + 2 < len(sizes)
    if kept != [edges] and not has_heads:
        return None
    nodes = messages.nodes | {product}
    return replace(messages, nodes=nodes, weights=weights, spare_dims=tuple(spare))


def find_messages(last: Node, takes_weights: bool = True) -> Messages | None:
    call = call_of(last)
    if takes_weights and call.name == "mul" and is_tensor(last):
        return next(filter(None, (_weighted(last, rows) for rows in last.all_input_nodes)), None)
    if widens(last) and (messages := find_messages(call.input, takes_weights)):
        return replace(messages, nodes=messages.nodes | {last})
    return _gathered(last)
