"""Finds an MLP in Dynamo's graph, from the layer whose result is activated."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.block import ProductBlock
from torch_ext._match.calls import call_of, only_reader, spelling, value_readers
from torch_ext._match.channels import halves_of, parts_of
from torch_ext._match.draws import reorders_draws
from torch_ext._match.gates import Hidden, find_hidden
from torch_ext._match.graph import (
    insert,
    is_dense,
    is_tensor,
    other_operand,
    same_shape,
    value,
)
from torch_ext._match.layers import Layer, adapter_arguments, layer_at, layer_ending_in, onwards
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import change_of_state

MLP_OPS = (ops.mlp.default, ops._lora_mlp.default)
_BLOCK_OPS = (*MLP_OPS, ops.linear_cross_entropy.default)


@dataclass(frozen=True)
class Mlp(ProductBlock):
    """Its layers are the gate, if it has one of its own, then up, then down."""

    kind = "MLP"

    hidden: Hidden
    # Which half of a joined first layer is the gate.
    gate_half: int | None = None
    residual: Node | None = None

    @property
    def op(self) -> Any:
        return MLP_OPS[any(layer.adapter for layer in self.layers)]

    @property
    def operands(self) -> list[Node]:
        *inner, down = self.layers
        outer = (*down.parameters, self.residual)
        return [node for layer in inner for node in layer.operands] + [*filter(None, outer)]

    def insert_arguments(self, sizes: Sizes) -> tuple[list[Node], dict[str, Any]]:
        *gate, up, down = [(layer.insert_weight(), layer.bias) for layer in self.layers]
        self._defer_weights()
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
            "activation": self.hidden.activation,
            "residual": self.residual,
            "precision": self.layers[0].precision,
            "limit": self.hidden.limit,
            "up_offset": self.hidden.up_offset,
            **self._insert_adapters(),
        }

    def _defer_weights(self) -> None:
        """With adapters, the operator dequantises each 4-bit weight only for its own product."""
        whole = self.layers if self.gate_half is None else self.layers[-1:]
        for layer in whole if self.op is ops._lora_mlp.default else ():
            weight = layer.matrix
            is_own = layer.is_like_linear and set(weight.users) <= self.nodes
            is_uncast = value(weight).dtype == layer.dtype
            if is_own and is_uncast and weight.target is ops._dequantized.default:
                with weight.graph.inserting_before(weight):
                    weight.update_kwarg("deferred", weight.graph.call_function(_is_unobserved))

    def _insert_adapters(self) -> dict[str, Any]:
        *gate, up, down = [layer.adapter for layer in self.layers]
        if self.gate_half is not None and up and up.b:
            halves = [up._replace(b=half) for half in _insert_halves(up.b)]
            adapters = [halves[1 - self.gate_half], halves[self.gate_half], down]
            return adapter_arguments(adapters) | {"is_joined": True}
        return adapter_arguments([up, gate[0] if gate else None, down])

    def features(self) -> dict[str, Any]:
        return {
            "gate": len(self.layers) == 3,
            "joined gate": self.gate_half is not None,
            "bias": any(layer.bias for layer in self.layers),
            self.hidden.activation: True,
            "limit": self.hidden.limit,
            "up_offset": self.hidden.up_offset,
            "residual": self.residual,
            "fp8": self.layers[0].precision,
            "adapters": any(layer.adapter for layer in self.layers),
        }

    def own_obstacle(self) -> str | None:
        if reorders_draws([layer.product for layer in self.layers], self.last):
            return "its adapters' masks would be drawn in another order"
        is_mixed = len({layer.precision for layer in self.layers}) > 1
        return "has only some layers in FP8" if is_mixed else None


def _is_unobserved() -> bool:
    """A dispatch mode may copy a result, and a deferred weight has no values yet."""
    return torch._C._len_torch_dispatch_stack() == 0


def _insert_halves(joined: Node) -> list[Node]:
    halves = insert(torch.chunk, joined, 2)
    return [insert(operator.getitem, halves, index) for index in range(2)]


def _same_input(x: Node, y: Node) -> bool:
    """Each Conv1D takes a view of its own. One from ``no_grad`` passes no gradient on."""
    are_views = spelling(x) == spelling(y) == "view" and x.args[0] is y.args[0]
    is_alike = value(x).dtype == value(y).dtype and same_shape(value(x).shape, value(y).shape)
    return x is y or (are_views and is_alike and not change_of_state({x, y}))


def _layer_reading(hidden: Node) -> Layer | None:
    for reader in value_readers(hidden):
        if (layer := layer_at(reader)) and layer.input is hidden:
            # Under autocast a late bias widens the result, which ours would round once more.
            widens = value(layer.last).dtype != layer.dtype
            return replace(layer, last=layer.product, bias=None) if widens else layer
    return None


def _from_gate(first: Layer, gate: Node) -> Mlp | None:
    hidden = find_hidden(gate)
    if hidden is None or (down := _layer_reading(hidden.last)) is None:
        return None
    mlp, values = Mlp([first, down], first.nodes | hidden.nodes | down.nodes, hidden), hidden.values
    if values is None:
        return mlp if gate is first.last else None
    if gate is first.last:
        up = layer_ending_in(values)
        if up is None or up.product is first.product or not _same_input(first.input, up.input):
            return None
        return replace(mlp, layers=[first, up, down], nodes=mlp.nodes | up.nodes)
    path = onwards(first.last)
    for half, halves in enumerate((halves_of(gate, values), halves_of(values, gate))):
        if halves and halves.whole is path[-1] and not halves.are_interleaved:
            return replace(mlp, nodes=mlp.nodes | {*path, *halves.nodes}, gate_half=half)
    return None


def is_stored_anyway(node: Node) -> bool:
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
    if not (fits and is_dense(total)):
        return None
    return replace(mlp, nodes=mlp.nodes | {*path, total}, residual=residual)


def find_mlps(product: Node) -> Iterator[Mlp]:
    """The MLP that starts at this product: first with its residual, then without."""
    layer = layer_at(product)
    if layer is None:
        return
    gates = [layer.last, *parts_of(onwards(layer.last)[-1])]
    if mlp := next(filter(None, (_from_gate(layer, gate) for gate in gates)), None):
        yield from filter(None, (_with_residual(mlp), mlp))
