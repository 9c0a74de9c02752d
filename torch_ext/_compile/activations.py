"""Finds an activation after a node, however the model or a decomposition spelled it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torch_ext._compile.graph import CAST, arithmetic, aten, value
from torch_ext._compile.terms import Term, X

_ONE, _HALF = Term(1), Term(0.5)
# More than any spelling takes. It bounds the work on a long pointwise chain.
_MAX_NODES = 32


def _sigmoid(x: Term) -> Term:
    return (_ONE + (-x).apply("exp")).reciprocal()


_CUBIC = Term(math.sqrt(2 / math.pi)) * (X + Term(0.044715) * X * X * X)
_KNOWN = {
    "relu": X.apply("relu"),
    "gelu": _HALF * X * (_ONE + (X * Term(math.sqrt(0.5))).apply("erf")),
    "gelu_tanh": _HALF * X * (_ONE + _CUBIC.apply("tanh")),
    "silu": X * _sigmoid(X),
}
_POWERS = {Term(2): 2, Term(3): 3}
_RULES: dict[Any, Callable[..., Term | None]] = {
    aten.add: lambda x, y: x + y,
    aten.sub: lambda x, y: x + -y,
    aten.mul: lambda x, y: x * y,
    aten.div: lambda x, y: x * y.reciprocal(),
    aten.neg: lambda x: -x,
    aten.reciprocal: Term.reciprocal,
    aten.pow: lambda x, y: math.prod([x] * _POWERS[y], start=_ONE) if y in _POWERS else None,
    aten.sigmoid: _sigmoid,
    aten.exp: lambda x: x.apply("exp"),
    aten.erf: lambda x: x.apply("erf"),
    aten.tanh: lambda x: x.apply("tanh"),
    aten.relu: lambda x: x.apply("relu"),
}


def _term_of(node: Node, terms: dict[Node, Term], dtypes: set[torch.dtype]) -> Term | None:
    if node.target is CAST:
        return terms[node.all_input_nodes[0]] if value(node).dtype in dtypes else None
    rule = _RULES.get(getattr(node.target, "overloadpacket", None))
    # Keywords, such as rounding_mode, make it another function.
    if rule is None or node.kwargs:
        return None
    operands = []
    for argument in node.args:
        operand = terms.get(argument) if isinstance(argument, Node) else None
        if isinstance(argument, int | float):
            operand = Term(argument)
        if operand is None or not operand.is_moderate():
            return None
        operands.append(operand)
    return rule(*operands)


def _between(start: Node, end: Node) -> set[Node]:
    nodes, pending = set(), [end]
    while pending:
        if (node := pending.pop()) is not start and node not in nodes:
            nodes.add(node)
            pending.extend(node.all_input_nodes)
    return nodes


def find_activation(start: Node) -> tuple[str, Node, set[Node]] | None:
    """Its name, its last node, and all of its nodes."""
    dtypes = {value(start).dtype, arithmetic(start)}
    # In fp32, constants written with seven digits pass.
    tolerance = 4 * torch.finfo(arithmetic(start)).eps
    terms, pending = {start: X}, list(start.users)
    while pending and len(terms) <= _MAX_NODES:
        node = pending.pop(0)
        if node in terms or (term := _term_of(node, terms, dtypes)) is None:
            continue
        terms[node] = term
        pending.extend(node.users)
        for name, known in _KNOWN.items():
            if term.matches(known, tolerance):
                return name, node, _between(start, node)
    return None
