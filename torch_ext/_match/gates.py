"""Finds ``activation(gate) * values`` in Dynamo's graph, with the clamps and the offset."""

from dataclasses import dataclass, replace

from torch.fx import Node

from torch_ext._match.activations import find_activation, find_scaled_activation
from torch_ext._match.calls import call_of, constant, only_reader, plus_number
from torch_ext._match.channels import halves_of, parts_of
from torch_ext._match.effects import written_by
from torch_ext._match.graph import is_tensor, other_operand, same_shape, steps_from, value
from torch_ext._match.layers import backwards, onwards
from torch_ext._match.sizes import Sizes

#: In the meta of the steps that were traced only to be looked at.
IS_PROBE = "torch_ext_is_probe"


@dataclass(frozen=True)
class Hidden:
    """``last`` is an MLP's hidden state, which ``nodes`` compute from the pre-activations."""

    nodes: frozenset[Node]
    last: Node
    activation: str
    #: What the activated gate multiplies. None without a gate.
    values: Node | None = None
    limit: float | None = None
    up_offset: float = 0.0


def _bounds(node: Node | None) -> tuple[float | None, float | None] | None:
    """Of a clamp between numbers."""
    if node is None or (call := call_of(node)).name != "clamp":
        return None
    low, high = (call.arguments.get(name) for name in ("min", "max"))
    are_numbers = all(each is None or constant(each) is not None for each in (low, high))
    return (constant(low), constant(high)) if are_numbers else None


def _with_values(hidden: Hidden, values: Node, limit: float | None) -> Hidden | None:
    if not is_tensor(values) or not same_shape(value(values).shape, value(hidden.last).shape):
        return None
    path, offset = backwards(values), 0.0
    if parts := plus_number(path[-1]):
        path, offset = path + backwards(parts[0]), parts[1]
    if limit is not None:
        if _bounds(path[-1]) != (-limit, limit):
            return None
        path += backwards(call_of(path[-1]).input)
    after = onwards(hidden.last)
    nodes = hidden.nodes | {*path, *after}
    return Hidden(nodes, after[-1], hidden.activation, path[-1], limit, offset)


def find_hidden(pre_activation: Node) -> Hidden | None:
    """From the result of the layer that is activated."""
    before, limit = onwards(pre_activation), None
    clamp = only_reader(before[-1])
    if clamp and (bounds := _bounds(clamp)):
        if bounds[0] is not None or (limit := bounds[1]) is None or limit <= 0:
            return None
        before += onwards(clamp)
    if found := find_activation(before[-1]):
        name, activated, nodes = found
        after = onwards(activated)
        hidden = Hidden(frozenset({*before, *nodes, *after}), after[-1], name)
        product = only_reader(hidden.last)
        if product is None or call_of(product).name != "mul":
            return hidden if limit is None else None
        gate, values = hidden.last, other_operand(product, hidden.last)
        hidden = replace(hidden, nodes=hidden.nodes | {product}, last=product)
    elif scaled := find_scaled_activation(before[-1]):
        name, last, nodes, values = scaled
        gate, hidden = before[-1], Hidden(frozenset({*before, *nodes}), last, name)
    else:
        return None
    is_whole = same_shape(value(gate).shape, value(hidden.last).shape)
    return _with_values(hidden, values, limit) if is_whole else None


def ask_for_gate(probe: Node, result: Node) -> tuple[str, float | None, float, bool] | None:
    """The activation, limit, offset and interleaving, if it gates its second half by its first."""
    Sizes(result).specialise(value(probe).shape[-1])
    steps = steps_from(probe)
    for node in steps:
        node.meta[IS_PROBE] = True
    if any(map(written_by, steps)):
        return None
    for gate in parts_of(probe):
        hidden = find_hidden(gate)
        halves = halves_of(gate, hidden.values) if hidden and hidden.values else None
        if hidden and halves and halves.whole is probe and hidden.last is result:
            return hidden.activation, hidden.limit, hidden.up_offset, halves.are_interleaved
    return None
