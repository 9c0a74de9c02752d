"""Reaches Dynamo's graph from the code that it is tracing, for us or for the user's compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_ext._match.graph import recorded, steps_from
from torch_ext._match.rewriting import fuse_converted

#: The attribute of Dynamo's output graph while our own tracer fills it.
IS_OURS = "torch_ext_traces"
#: To the latest question. Dynamo's lock lets one thread trace at a time.
ANSWER: list[Any] = [None]


def output_of(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def _fuse_in_users_graph(graph: GraphModule) -> None:
    fuse_converted(graph, is_eager=False)


def _ask_for_rewrite(context: Any) -> None:
    output = output_of(context)
    if not hasattr(output, IS_OURS) and _fuse_in_users_graph not in output.register_finalizer_fns:
        output.add_graph_finalizer(_fuse_in_users_graph)


def rewrite_when_traced() -> None:
    """Under the user's ``torch.compile``: rewrites that graph before any backend sees it."""
    comptime(_ask_for_rewrite)


def _put_question(context: Any) -> None:
    _ask_for_rewrite(context)
    nodes = [proxy.node for proxy in context.get_local("tensors").as_proxy()]
    # Under dynamic=True, a float of a module is an input of the graph.
    for step in steps_from(nodes[0]):
        for number in map(recorded, step.all_input_nodes):
            if isinstance(number, torch.SymFloat) and number.node.hint is not None:
                guard_scalar(number)
    ANSWER[:] = [context.get_local("question").as_python_constant()(*nodes)]


def _answer() -> Any:
    return ANSWER[0]


torch.compiler.assume_constant_result(_answer)


def ask(question: Callable[..., Any], *tensors: Tensor) -> Any:
    """``question`` of the tensors' nodes, as a constant."""
    comptime(_put_question)
    return _answer()
