"""Finds an activation after a node, however the model or a decomposition spelled it.

A piece of graph made of analytic functions is run on sample values. Analytic functions that agree
there agree everywhere, which would not hold for a clamp or a comparison.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ext._compile.graph import CAST, aten, is_tensor, value
from torch_ext._products import ACTIVATIONS

_ANALYTIC = {aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.reciprocal, aten.pow}
_ANALYTIC |= {aten.exp, aten.erf, aten.tanh, aten.sigmoid, aten.gelu, aten.silu}
# Constants written with seven digits pass; the two GELUs differ by 5e-4.
_TOLERANCE = 1e-6


def _evaluate(
    node: Node, samples: dict[Node, Tensor], exact_dtypes: set[torch.dtype]
) -> Tensor | None:
    source: Any = node.args[0] if node.args else None
    if node.target is CAST:
        return samples.get(source) if value(node).dtype in exact_dtypes else None
    if (
        getattr(node.target, "overloadpacket", None) not in _ANALYTIC
        or "rounding_mode" in node.kwargs
    ):
        return None
    if not all(x in samples for x in node.all_input_nodes):
        return None
    result: Tensor = node.target(*map_arg(node.args, samples.__getitem__), **node.kwargs)  # type: ignore[operator]
    return result


def _between(start: Node, end: Node) -> set[Node]:
    nodes, pending = set(), [end]
    while pending:
        if (node := pending.pop()) is not start and node not in nodes:
            nodes.add(node)
            pending.extend(filter(is_tensor, node.all_input_nodes))
    return nodes


def find_activation(start: Node) -> tuple[str, Node, set[Node]] | None:
    """Its name, its last node, and all of its nodes."""
    for user in start.users:
        if user.target is aten.relu.default:
            return "relu", user, {user}
    exact_dtypes = {value(start).dtype, torch.promote_types(value(start).dtype, torch.float32)}
    with unset_fake_temporarily():
        x = torch.linspace(-9, 9, 64, dtype=torch.float64, device="cpu")
        samples, pending = {start: x}, list(start.users)
        while pending:
            node = pending.pop(0)
            if node in samples or (y := _evaluate(node, samples, exact_dtypes)) is None:
                continue
            samples[node] = y
            pending.extend(node.users)
            for name, function in ACTIVATIONS.items():
                if name != "relu" and (y - function(x)).abs().max() < _TOLERANCE:
                    return name, node, _between(start, node)
    return None
