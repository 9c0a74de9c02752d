"""Recognises a graph layer's ``message`` by its trace."""

import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from torch_ext._swap import traces

#: Calls of tensor methods that only change the shape: each one's name and arguments.
Views = tuple[tuple[str, tuple[Any, ...]], ...]
# Code with only these names asks nothing of its layer or its tensors, so one trace serves all.
_NAMES = {"torch", "mul", "view", "reshape", "unsqueeze"}


class MessageRecipe(NamedTuple):
    """``function`` gives the source node's row, times the edge's weight if there is one."""

    function: Any
    #: The arguments of ``propagate`` that hold the rows and the weights.
    rows: str
    weights: str | None
    views: Views
    #: Whether weights of None count as 1.
    takes_none: bool


def _send(layer: Module, function: Any, names: list[str], *tensors: Tensor | None) -> Any:
    """The copies tell the arguments apart in the graph."""
    copies = [None if x is None else x.clone() for x in tensors]
    return function(layer, **dict(zip(names, copies, strict=False)))


def _views(node: Any, weights: Node) -> Views | None:
    if node is weights:
        return ()
    if not isinstance(node, Node) or len(node.all_input_nodes) != 1 or node.kwargs:
        return None
    if node.target is operator.getitem:
        key = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        name = "__getitem__" if all(x in (None, ..., slice(None)) for x in key) else None
    else:
        name = {"view": "reshape", "reshape": "reshape", "unsqueeze": "unsqueeze"}.get(
            str(node.target)
        )
    before = _views(node.args[0], weights) if name else None
    return None if name is None or before is None else (*before, (name, node.args[1:]))


def _sent(function: Any, names: list[str], weights: Tensor | None) -> Views | None:
    """How it shapes the weights that the rows are multiplied by. None if it does anything else."""
    # Late, since it imports Dynamo.
    from torch_ext._match.calls import call_of
    from torch_ext._match.graph import other_operand
    from torch_ext._swap.refusals import UntraceableError
    from torch_ext._swap.tracer import Capture

    call = traces.Call(_send, Module(), (function, names, torch.ones(1, 1), weights), {})
    try:
        graph = Capture(call, []).graph.graph
    except UntraceableError:
        return None
    copies = graph.find_nodes(op="call_method", target="clone")
    results: Any = graph.output_node().args[0]
    steps = [call_of(node) for node in graph.nodes]
    if len(results) != 1 or any(step.in_place for step in steps):
        return None
    if weights is None:
        return () if results[0] is copies[0] else None
    is_product = call_of(results[0]).name == "mul" and copies[0] in results[0].args
    return _views(other_operand(results[0], copies[0]), copies[1]) if is_product else None


def is_gathered(argument: str) -> bool:
    return argument.endswith(("_i", "_j"))


def message_recipe(function: Any) -> MessageRecipe | None:
    code = getattr(function, "__code__", None)
    if code is None or code.co_freevars or not _NAMES.issuperset(code.co_names):
        return None
    _, *names = inspect.signature(function).parameters
    gathered = [name for name in names if is_gathered(name)]
    others = [name for name in names if not is_gathered(name)]
    if len(gathered) != 1 or not gathered[0].endswith("_j") or len(others) > 1:
        return None
    with traces.without_modes():
        bare = _sent(function, gathered + others, None)
        views = _sent(function, gathered + others, torch.ones(1)) if others else bare
    if views is None:
        return None
    name = gathered[0].removesuffix("_j")
    return MessageRecipe(function, name, next(iter(others), None), views, bare is not None)
