"""Finds an activation after a node, however the model or a decomposition spelled it."""

import math
from collections.abc import Callable

import torch
from torch.fx import Node

from torch_ext._match.calls import call_of, constant
from torch_ext._match.formulas import FORMULAS, KNOWN, sigmoid
from torch_ext._match.graph import arithmetic, is_tensor, value
from torch_ext._match.terms import Term, X

# More than any spelling takes. It bounds the work on a long pointwise chain.
_MAX_NODES = 32
_POWERS = {Term(2): 2, Term(3): 3}
_RULES: dict[str, Callable[..., Term | None]] = {
    **{str(name): formula for name, formula in FORMULAS.items()},
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x + -y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x * y.reciprocal(),
    "square": lambda x: x * x,
    "neg": lambda x: -x,
    "reciprocal": Term.reciprocal,
    "pow": lambda x, y: math.prod([x] * _POWERS[y], start=Term(1)) if y in _POWERS else None,
    "sigmoid": sigmoid,
    "exp": lambda x: x.apply("exp"),
    "erf": lambda x: x.apply("erf"),
    "tanh": lambda x: x.apply("tanh"),
}


def _term_of(node: Node, terms: dict[Node, Term], dtypes: set[torch.dtype]) -> Term | None:
    call = call_of(node)
    if call.name == "cast":
        source = terms.get(call.input) if is_tensor(node) else None
        is_exact = source and value(node).dtype in dtypes
        return source if is_exact and value(node).device == value(call.input).device else None
    rule = _RULES.get("gelu_tanh" if call.arguments.get("approximate") == "tanh" else call.name)
    if rule is None:
        return None
    operands = []
    for argument in (call.arguments[key] for key in ("input", "other") if key in call.arguments):
        operand = terms.get(argument) if isinstance(argument, Node) else None
        if (number := constant(argument)) is not None:
            operand = Term(number)
        if operand is None or not operand.is_moderate():
            return None
        operands.append(operand)
    return rule(*operands)


def _between(start: Node, end: Node, terms: dict[Node, Term]) -> set[Node]:
    nodes, pending = set(), [end]
    while pending:
        if (node := pending.pop()) is not start and node in terms and node not in nodes:
            nodes.add(node)
            pending.extend(node.all_input_nodes)
    return nodes


def find_activation(start: Node) -> tuple[str, Node, set[Node]] | None:
    """Its name, its last node, and all of its nodes. Of ReLU and its square, that is the second."""
    dtypes = {value(start).dtype, arithmetic(start)}
    # In fp32, constants written with seven digits pass.
    tolerance = 4 * torch.finfo(arithmetic(start)).eps
    terms, pending = {start: X}, list(start.users)
    found: tuple[str, Node, set[Node]] | None = None
    while pending and len(terms) <= _MAX_NODES:
        node = pending.pop(0)
        if node in terms or (term := _term_of(node, terms, dtypes)) is None:
            continue
        terms[node] = term
        pending.extend(node.users)
        for name, known in KNOWN.items():
            if term.matches(known, tolerance):
                nodes = _between(start, node, terms)
                if found is None or (found[1] in nodes and nodes.issuperset(found[1].users)):
                    found = name, node, nodes
    return found
