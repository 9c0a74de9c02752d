"""Finds ``x * cos + turned(x) * sin`` in Dynamo's graph, from the sum backwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.calls import call_of, constant, only_reader
from torch_ext._match.channels import Halves, channels_of, halves_of
from torch_ext._match.graph import (
    aten,
    insert,
    insert_cast,
    insert_permuted,
    is_tensor,
    memory_order,
    same_shape,
    value,
)
from torch_ext._match.layers import widenings
from torch_ext._match.layouts import hand_on_narrowed, is_rounded_later, takes_any_layout
from torch_ext._match.rows import RowBlock, before_casts, is_from_double, next_cast
from torch_ext._match.sizes import Sizes


@dataclass(frozen=True)
class Rotation(RowBlock):
    kind = "rotation"

    cos: Node
    sin: Node
    is_interleaved: bool

    @property
    def operands(self) -> list[Node]:
        return [self.input, self.cos, self.sin]

    @property
    def dtype(self) -> torch.dtype:
        """Under autocast, attention would round a wider result at once."""
        narrow = value(self.input).dtype
        return narrow if is_rounded_later(self.last, narrow) else value(self.last).dtype

    def features(self) -> dict[str, Any]:
        is_partial = not same_shape(value(self.cos).shape[-1:], value(self.input).shape[-1:])
        return {"interleaved": self.is_interleaved, "partial": is_partial}

    def insert(self, sizes: Sizes) -> Node:
        x = insert_cast(self.input, self.dtype)
        result = insert(ops.rotary.default, x, self.cos, self.sin, interleaved=self.is_interleaved)
        if self.dtype != value(self.last).dtype:
            hand_on_narrowed(self.last, value(self.last).dtype)
        is_alike = same_shape(value(result).stride(), value(self.last).stride())
        if is_alike or takes_any_layout(self.last, reorders=True):
            return result
        # A later view may need the strides that the steps gave.
        order = memory_order(self.last)
        result = insert(aten.contiguous.default, insert_permuted(result, order))
        return insert_permuted(result, order, back=True)


def _pair(node: Any, name: str) -> tuple[Node, Node] | None:
    """The two tensors that such a call joins along its result's last dimension."""
    call = call_of(node) if is_tensor(node) else None
    if call is None or call.name != name or not isinstance(call.input, list | tuple):
        return None
    is_last = constant(call.arguments.get("dim")) in (-1, value(node).dim() - 1)
    return tuple(call.input) if is_last and len(call.input) == 2 else None


def _turned(node: Node) -> Halves | None:
    """The halves (a, b) of which it is (-b, a), with all the steps."""
    call = call_of(node)
    stacked = _pair(call.input, "stack") if call.name == "reshape" else None
    negated, first = stacked or _pair(node, "cat") or (None, None)
    if negated is None or first is None or call_of(negated).name != "neg":
        return None
    # A table's channels may still be a symbol, and with them the part of a head that is rotated.
    Sizes(node).specialise(value(node).shape[-1])
    halves = halves_of(first, call_of(negated).input)
    if halves is None or halves.are_interleaved != bool(stacked):
        return None
    if not same_shape(value(halves.whole).shape, value(node).shape):
        return None
    return halves._replace(nodes=halves.nodes | {negated, node, *([call.input] if stacked else [])})


def _factors(node: Any) -> list[Any]:
    """Of a product of two tensors, in both orders."""
    is_product = is_tensor(node) and call_of(node).name == "mul" and len(node.args) == 2
    return [node.args, node.args[::-1]] if is_product and all(map(is_tensor, node.args)) else []


def _is_table(table: Node, reader: Node) -> bool:
    channels = value(table).shape[-1:]
    Sizes(reader).specialise(channels)
    return value(table).is_floating_point() and same_shape(channels, value(reader).shape[-1:])


def _of_terms(last: Node, straight: Any, crossed: Any) -> Rotation | None:
    for (x, cos), (turned, sin) in product(_factors(straight), _factors(crossed)):
        *casts, turned = widenings(turned)
        halves, sources = _turned(turned), widenings(x)
        if halves is None or halves.whole not in sources:
            continue
        fits = _is_table(cos, last) and _is_table(sin, last) and value(x).is_floating_point()
        if fits and same_shape(value(x).shape, value(last).shape):
            nodes = {last, straight, crossed, *casts, *halves.nodes}
            nodes.update(sources[: sources.index(halves.whole)])
            input, more = before_casts(halves.whole, nodes)
            return Rotation(nodes | more, input, cos, sin, halves.are_interleaved)
    return None


def _with_other_channels(rotation: Rotation) -> Rotation | None:
    """With the cut before it and the join after it, if only the first channels are rotated."""
    joined = only_reader(rotation.last)
    rotated, others = _pair(joined, "cat") or (None, None)
    if joined is None or others is None or rotated is not rotation.last:
        return None
    for first, rest in product(channels_of(rotation.input), channels_of(others)):
        count, width = len(first.picked), len(first.picked) + len(rest.picked)
        is_cut = (first.picked, rest.picked) == (range(count), range(count, width))
        if is_cut and first.whole is rest.whole and value(first.whole).shape[-1] == width:
            nodes = rotation.nodes | first.nodes | rest.nodes | {joined}
            return replace(rotation, nodes=nodes, input=first.whole)
    return None


def _rounded(rotation: Rotation) -> Rotation:
    cast = next_cast(rotation.last, rotation.input)
    return _rounded(replace(rotation, nodes=rotation.nodes | {cast})) if cast else rotation


def find_rotations(last: Node) -> Iterator[Rotation]:
    """The rotation that ends in this sum: first of whole heads, then of only its own channels."""
    if call_of(last).name != "add" or len(last.args) != 2:
        return
    found = _of_terms(last, *last.args) or _of_terms(last, *last.args[::-1])
    if found and not is_from_double(found.input):
        rotation = _rounded(found)
        if whole := _with_other_channels(rotation):
            yield _rounded(whole)
        yield rotation
