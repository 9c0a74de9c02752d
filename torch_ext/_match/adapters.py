"""Finds ``layer(x) + scale * b(a(dropout(x)))`` in Dynamo's graph, from the layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.block import ProductBlock
from torch_ext._match.calls import call_of, constant, only_reader, value_readers
from torch_ext._match.draws import reorders_draws
from torch_ext._match.effects import first_writer, may_alias
from torch_ext._match.graph import insert, is_tensor, other_operand, same_shape, value
from torch_ext._match.layers import (
    Layer,
    backwards,
    keeps_rows,
    layer_at,
    layer_ending_in,
    onwards,
)
from torch_ext._match.saved import WAS_NOT_SAVED
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import change_of_state


@dataclass(frozen=True)
class Term:
    """What one adapter adds."""

    nodes: set[Node]
    a: Layer
    b: Layer
    #: All of its factors, and those that come after b.
    scale: float
    outer_scale: float
    dropout: float
    #: What dropout or a reads, and then each node that this is a copy of.
    sources: list[Node]
    #: The node that it and its base are both copies of, and all steps from there.
    inputs: Sequence[Node] = ()


@dataclass(frozen=True)
class Adapted(ProductBlock):
    """Its one layer is the base."""

    op, kind = ops._lora_linear.default, "adapter"

    terms: list[Term]

    @property
    def _thin_layers(self) -> list[Layer]:
        return [layer for term in self.terms for layer in (term.a, term.b)]

    @property
    def operands(self) -> list[Node]:
        thin = (node for layer in self._thin_layers for node in (layer.matrix, layer.bias) if node)
        return [*self.layers[0].operands, *thin]

    @property
    def sites(self) -> list[Node]:
        return [self.layers[0].product, self.terms[0].a.product]

    @property
    def drops(self) -> bool:
        return any(term.dropout for term in self.terms)

    def features(self) -> dict[str, Any]:
        return {
            "dropout": self.drops,
            "bias": any(term.b.bias for term in self.terms),
            f"{len(self.terms)} adapters": len(self.terms) > 1,
        }

    def keeps_precision(self) -> bool:
        """fp32 adapters may run in bf16, which has their range, if the sum ends in that anyway."""
        base = self.layers[0]
        may_narrow = base.dtype == value(self.last).dtype == torch.bfloat16
        types = (base.dtype, torch.float32) if may_narrow else (base.dtype,)
        are_factors = all(base.takes(each.matrix) for each in self._thin_layers)
        takes_all = all(base.takes(node) for node in self.nodes if is_tensor(node))
        return are_factors and takes_all and all(x.dtype in types for x in self._thin_layers)

    def interruptions(self) -> str | None:
        inputs = {node for term in self.terms for node in term.inputs}
        copies = [node for node in inputs if keeps_rows(node) and call_of(node).input in inputs]
        if not all(map(self.layers[0].takes, copies)):
            return "its layers read different roundings"
        if copies and (writer := first_writer(min(copies), self.last, inputs)):
            return f"{writer} may change one of its inputs"
        if reorders_draws(sorted(self.nodes), self.last):
            return "something random comes between its steps"
        return change_of_state([*copies, self.last]) or super(ProductBlock, self).interruptions()

    def _note_unsaved_input(self) -> None:
        """PEFT saves a copy of it in fp32 or after dropout, so the program may overwrite it."""
        base, x = self.layers[0], self.layers[0].input
        learns = any(value(term.a.matrix).requires_grad for term in self.terms)
        readers = [each for each in (base, *self._thin_layers) if value(each.matrix).requires_grad]
        was_saved = any(may_alias([x], [y.input]) and y.dtype == value(x).dtype for y in readers)
        if learns and not was_saved and value(x).dtype == base.dtype:
            inputs = [
                each for each in x.graph.find_nodes(op="placeholder") if may_alias([x], [each])
            ]
            for node in (x, *inputs):
                node.meta[WAS_NOT_SAVED] = True

    def insert_arguments(self, sizes: Sizes) -> tuple[list[Any], dict[str, Any]]:
        self._note_unsaved_input()
        (base,), bias = self.layers, self.layers[0].bias
        for term in self.terms:
            if term.b.bias:
                scaled = insert(torch.mul, term.b.bias, term.outer_scale)
                bias = insert(torch.add, bias, scaled) if bias else scaled
        factors = [
            (term.a.insert_weight(), term.b.insert_weight(), term.scale) for term in self.terms
        ]
        a, b, scale = factors[0]
        if len(factors) > 1:
            a = _insert_joined([each for each, _, _ in factors], 0)
            b = _insert_joined([insert(torch.mul, each, by) for _, each, by in factors], 1)
            scale = 1.0
        rows = sizes.insert_rows_like(base.input, self.last)
        layer = (rows, base.insert_weight(), None, bias, None, None, 1.0, 1.0, None, None, None)
        return [*layer, a, b, scale, self.terms[0].dropout], {}


def _insert_joined(matrices: list[Node], dim: int) -> Node:
    joined = matrices[0].graph.call_function(torch.cat, (matrices, dim))
    joined.meta["example_value"] = torch.cat([*map(value, matrices)], dim)
    return joined


def _factor(node: Node) -> tuple[Node, float] | None:
    """The tensor and the number, of their product or quotient."""
    name = call_of(node).name
    if name not in ("mul", "div") or len(node.args) != 2:
        return None
    orders: Any = (node.args, node.args[::-1]) if name == "mul" else (node.args,)
    for tensor, given in orders:
        number = constant(given)
        if is_tensor(tensor) and number is not None and (name == "mul" or number):
            factor = float(number) if name == "mul" else 1 / number
            return (tensor, factor) if math.isfinite(factor) else None
    return None


def _scaled_layer(end: Node) -> tuple[Layer, float, set[Node]] | None:
    """The layer whose result the node is a multiple of, that factor, and all steps."""
    scale, nodes = 1.0, set()
    while (layer := layer_ending_in(end)) is None:
        nodes.add(end)
        if factor := _factor(end):
            end, scale = factor[0], scale * factor[1]
        elif keeps_rows(end):
            end = call_of(end).input
        else:
            return None
    is_plain = layer.precision is None and layer.adapter is None
    return (layer, scale, nodes | layer.nodes) if is_plain else None


def _term_at(end: Node) -> Term | None:
    outer = _scaled_layer(end)
    inner = _scaled_layer(outer[0].input) if outer else None
    if not outer or not inner or inner[0].bias:
        return None
    (b, outer_scale, of_b), (a, inner_scale, of_a) = outer, inner
    sources, dropout, nodes = backwards(a.input), 0.0, of_a | of_b
    if (call := call_of(sources[-1])).name == "dropout":
        rate = constant(call.arguments.get("p", 0.5))
        if rate is None or not 0 < rate < 1:
            return None
        sources, dropout, nodes = backwards(call.input), float(rate), nodes | {*sources}
    return Term(nodes, a, b, outer_scale * inner_scale, outer_scale, dropout, sources)


def _beside(term: Term, base: Layer) -> Term | None:
    """With only its own sources. None if the two have different inputs."""
    # A 4-bit layer may round its input first.
    of_base = backwards(base.input)
    shared = next((node for node in term.sources if node in of_base), None)
    if shared is None:
        return None
    own = term.sources[: term.sources.index(shared)]
    return replace(term, sources=own, inputs=[shared, *own, *of_base[: of_base.index(shared)]])


def _with_next_term(block: Adapted) -> Adapted | None:
    base, path = block.layers[0], onwards(block.last)
    total = only_reader(path[-1])
    if total is None or call_of(total).name != "add":
        return None
    other = other_operand(total, path[-1])
    if not is_tensor(other) or (term := _term_at(other)) is None:
        return None
    fits = all(same_shape(value(x).shape, value(total).shape) for x in (other, path[-1]))
    if not fits or (term := _beside(term, base)) is None:
        return None
    return replace(
        block, nodes=block.nodes | {*path, total} | term.nodes, terms=[*block.terms, term]
    )


def _completed(block: Adapted) -> Adapted:
    """With the casts of its input that nothing else reads, and one back to the base's type."""
    nodes, cast = set(block.nodes), only_reader(block.last)
    for source in sorted({node for term in block.terms for node in term.sources}, reverse=True):
        if set(value_readers(source)) <= nodes:
            nodes.add(source)
    if (
        cast
        and call_of(cast).name == "cast"
        and keeps_rows(cast)
        and call_of(cast).input is block.last
    ):
        nodes.add(cast)
    return replace(block, nodes=nodes)


def find_adapters(product: Node) -> Iterator[Adapted]:
    """The layer with all of its adapters, and then with fewer. One with dropout joins no other."""
    base = layer_at(product)
    if base is None or not base.is_ours or base.precision or base.adapter:
        return
    found = [Adapted([base], base.nodes, [])]
    while (longer := _with_next_term(found[-1])) and not (longer.drops and len(longer.terms) > 1):
        found.append(longer)
    yield from map(_completed, reversed(found[1:]))
