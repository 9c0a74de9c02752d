"""Finds an MLP in Dynamo's graph, from the layer whose result is activated."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.activations import find_activation
from torch_ext._match.block import Block
from torch_ext._match.calls import call_of, only_reader, spelling, value_readers
from torch_ext._match.graph import (
    insert,
    is_dense,
    is_tensor,
    other_operand,
    recorded,
    same_shape,
    value,
)
from torch_ext._match.layers import Layer, backwards, layer_at, layer_ending_in, onwards
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import change_of_state

_BLOCK_OPS = (ops.mlp.default, ops.linear_cross_entropy.default)


@dataclass(frozen=True)
class Mlp(Block):
    """Its layers are the gate, if it has one of its own, then up, then down."""

    op = ops.mlp.default

    activation: str
    # Which half of a joined first layer is the gate.
    gate_half: int | None = None
    residual: Node | None = None

    @property
    def operands(self) -> list[Node]:
        *inner, down = self.layers
        outer = (down.matrix, down.bias, self.residual)
        return [node for layer in inner for node in layer.operands] + [*filter(None, outer)]

    def insert_arguments(self, sizes: Sizes) -> tuple[list[Node], dict[str, Any]]:
        *gate, up, down = [(layer.insert_weight(), layer.bias) for layer in self.layers]
        if self.gate_half is not None:
            (weight, bias), half = up, self.gate_half
            weights, biases = _insert_halves(weight), _insert_halves(bias) if bias else [None] * 2
            gate, up = [(weights[half], biases[half])], (weights[1 - half], biases[1 - half])
        gate_weight, gate_bias = gate[0] if gate else (None, None)
        rows = sizes.insert_rows_like(self.layers[0].input, self.last)
        return [rows, up[0], down[0]], {
            "gate": gate_weight,
            "up_bias": up[1],
            "gate_bias": gate_bias,
            "down_bias": down[1],
            "activation": self.activation,
            "residual": self.residual,
        }

    def features(self) -> dict[str, Any]:
        return {
            "gate": len(self.layers) == 3,
            "joined gate": self.gate_half is not None,
            "bias": any(layer.bias for layer in self.layers),
            self.activation: True,
            "residual": self.residual,
        }


def _insert_halves(joined: Node) -> list[Node]:
    halves = insert(torch.chunk, joined, 2)
    return [insert(operator.getitem, halves, index) for index in range(2)]


def _halves(joined: Node) -> list[Node]:
    """The first and the second half of its last dimension, if that is all that is read of it."""
    split = only_reader(joined)
    if split is None or call_of(split).name != "split" or call_of(split).input is not joined:
        return []
    items = {item.args[1]: item for item in split.users if item.target is operator.getitem}
    if len(recorded(split)) != 2 or items.keys() != {0, 1}:
        return []
    shape = value(joined).shape
    halves = [items[0], items[1]]
    doubled = [(*value(half).shape[:-1], 2 * value(half).shape[-1]) for half in halves]
    return halves if all(same_shape(each, shape) for each in doubled) else []


def _same_input(x: Node, y: Node) -> bool:
    """Each Conv1D takes a view of its own. One from ``no_grad`` passes no gradient on."""
    are_views = spelling(x) == spelling(y) == "view" and x.args[0] is y.args[0]
    is_alike = value(x).dtype == value(y).dtype and same_shape(value(x).shape, value(y).shape)
    return x is y or (are_views and is_alike and not change_of_state({x, y}))


def _gated(mlp: Mlp, activated: Node, up_half: Node | None) -> tuple[Mlp, Node] | None:
    """With the product of the activated gate and the other layer, or the other half."""
    product = only_reader(activated)
    if product is None or call_of(product).name != "mul":
        return None
    other = other_operand(product, activated)
    if not is_tensor(other) or not same_shape(value(other).shape, value(activated).shape):
        return None
    path = backwards(other)
    mlp = replace(mlp, nodes=mlp.nodes | {product, *path})
    if up_half:
        return (mlp, product) if path[-1] is up_half else None
    gate, up = mlp.layers[0], layer_ending_in(path[-1])
    if up is None or up.product is gate.product or not _same_input(gate.input, up.input):
        return None
    return replace(mlp, layers=[gate, up], nodes=mlp.nodes | up.nodes), product


def _layer_reading(hidden: Node) -> Layer | None:
    for reader in value_readers(hidden):
        if (layer := layer_at(reader)) and layer.input is hidden:
            # Under autocast a late bias widens the result, which ours would round once more.
            widens = value(layer.last).dtype != layer.dtype
            return replace(layer, last=layer.product, bias=None) if widens else layer
    return None


def _from_activation(mlp: Mlp, pre_activation: Node, up_half: Node | None = None) -> Mlp | None:
    before = onwards(pre_activation)
    found = find_activation(before[-1])
    if found is None:
        return None
    name, activated, nodes = found
    after = onwards(activated)
    mlp = replace(mlp, activation=name, nodes=mlp.nodes | {*before, *nodes, *after})
    if gated := _gated(mlp, after[-1], up_half):
        mlp, after = gated[0], onwards(gated[1])
    elif up_half:
        return None
    down = _layer_reading(after[-1])
    if down is None:
        return None
    return replace(mlp, layers=[*mlp.layers, down], nodes=mlp.nodes | {*after, *down.nodes})


def _is_stored_anyway(node: Node) -> bool:
    """Inductor would put a sum into the kernel of any other reader, such as a norm."""
    return all(
        reader.op == "output" or reader.target in _BLOCK_OPS or layer_at(reader)
        for reader in value_readers(onwards(node)[-1])
    )


def _with_residual(mlp: Mlp) -> Mlp | None:
    path = onwards(mlp.last)
    total = only_reader(path[-1])
    if total is None or call_of(total).name != "add":
        return None
    residual = other_operand(total, path[-1])
    if not is_tensor(residual) or value(residual).dtype != value(total).dtype:
        return None
    fits = all(same_shape(value(each).shape, value(total).shape) for each in (residual, path[-1]))
    if not (fits and is_dense(total) and _is_stored_anyway(total)):
        return None
    return replace(mlp, nodes=mlp.nodes | {*path, total}, residual=residual)


def find_mlps(product: Node) -> Iterator[Mlp]:
    """The MLP that starts at this product: first with its residual, then without."""
    layer = layer_at(product)
    if layer is None:
        return
    start, path = Mlp([layer], layer.nodes, ""), onwards(layer.last)
    if halves := _halves(path[-1]):
        start = replace(start, nodes=start.nodes | {*path, *halves, *halves[0].all_input_nodes})
        gates = (
            _from_activation(replace(start, gate_half=half), halves[half], halves[1 - half])
            for half in range(2)
        )
        mlp = next(filter(None, gates), None)
    else:
        mlp = _from_activation(start, layer.last)
    if mlp:
        yield from filter(None, (_with_residual(mlp), mlp))
