"""Finds an activation after a node, however the model or a decomposition spelled it."""

import math
from collections.abc import Callable

import torch
from torch.fx import Node

from torch_ext._match.calls import call_of, constant, only_reader
from torch_ext._match.formulas import FORMULAS, KNOWN, sigmoid
from torch_ext._match.graph import arithmetic, is_tensor, other_operand, value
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


def _terms_from(start: Node) -> dict[Node, Term]:
    """The nodes that are pointwise functions of it alone, each after its operands."""
    dtypes = {value(start).dtype, arithmetic(start)}
    terms, pending = {start: X}, list(start.users)
    while pending and len(terms) <= _MAX_NODES:
        node = pending.pop(0)
        if node not in terms and (term := _term_of(node, terms, dtypes)) is not None:
            terms[node] = term
            pending.extend(node.users)
    return terms


def _name_of(term: Term, start: Node) -> str | None:
    # In fp32, constants written with seven digits pass.
    tolerance = 4 * torch.finfo(arithmetic(start)).eps
    return next((name for name, known in KNOWN.items() if term.matches(known, tolerance)), None)


def find_activation(start: Node) -> tuple[str, Node, set[Node]] | None:
    """Its name, its last node, and all of its nodes. Of ReLU and its square, that is the second."""
    terms = _terms_from(start)
    found: tuple[str, Node, set[Node]] | None = None
    for node, term in terms.items():
        if name := _name_of(term, start):
            nodes = _between(start, node, terms)
            if found is None or (found[1] in nodes and nodes.issuperset(found[1].users)):
                found = name, node, nodes
    return found


def find_scaled_activation(start: Node) -> tuple[str, Node, set[Node], Node] | None:
    """Likewise, with a tensor that comes between its factors, as in ``x * up * sigmoid(x)``."""
    terms = _terms_from(start)
    for first, product in ((node, user) for node in terms for user in node.users):
        tensor = other_operand(product, first) if call_of(product).name == "mul" else None
        if tensor is None or not is_tensor(tensor) or tensor in terms:
            continue
        term, last, nodes = terms[first], product, {product, *_between(start, first, terms)}
        while (reader := only_reader(last)) and call_of(reader).name == "mul":
            factor = other_operand(reader, last)
            number = constant(factor)
            if number is None and factor not in terms:
                break
            term, last = term * (terms[factor] if number is None else Term(number)), reader
            nodes |= {reader, *(_between(start, factor, terms) if number is None else ())}
            if name := _name_of(term, start):
                return name, last, nodes, tensor
    return None
