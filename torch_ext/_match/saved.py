"""Keeps what our calls save for the backward pass from the program's later writes.

The steps that they replace may have saved other tensors: the gathered rows, the repeated heads, a
cast, or nothing at all for a frozen layer.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_ext._library import ops
from torch_ext._match.calls import call_of
from torch_ext._match.effects import is_outside_too, may_alias, written_by
from torch_ext._match.graph import aten, insert, is_tensor
from torch_ext._match.steps import NEEDS_GRADIENT, hand_over, in_place_of

#: In the meta of an adapter's input, of which the program saved only a copy.
WAS_NOT_SAVED = "torch_ext_was_not_saved"
_WITH_ADAPTERS = (ops._lora_linear.default, ops._lora_mlp.default, ops._projections.default)
_SAVERS = (
    *_WITH_ADAPTERS,
    ops.mlp.default,
    ops.linear_cross_entropy.default,
    ops._edge_reduce.default,
)


@torch.library.custom_op("torch_ext_compile::opaque_copy", mutates_args=())
def _opaque_copy(x: Tensor) -> Tensor:
    """Inductor drops a clone and saves its source, even an input that the graph overwrites."""
    return x.clone()


_opaque_copy.register_fake(lambda x: x.clone())
_opaque_copy.register_autograd(lambda ctx, grad: grad)


def _copy_operands(call: Node, written: Collection[Node]) -> None:
    for operand in filter(is_tensor, call.all_input_nodes):
        if may_alias([operand], written):
            is_input = may_alias([operand], call.graph.find_nodes(op="placeholder"))
            copy = torch.ops.torch_ext_compile.opaque_copy if is_input else aten.clone
            with in_place_of(call):
                call.replace_input_with(operand, insert(copy.default, operand))


def _copy_result(call: Node) -> None:
    with in_place_of(call.next):
        copy = insert(aten.clone.default, call)
    hand_over(call, copy)
    copy.args = (call,)


def protect_saved_tensors(graph: Graph) -> None:
    written: set[Node] = set()
    exposed = {node for node in graph.nodes if WAS_NOT_SAVED in node.meta and is_outside_too(node)}
    for node in list(reversed(graph.nodes)):
        is_attention = call_of(node).name == "attention"
        if not (node.meta.get(NEEDS_GRADIENT) and (is_attention or node.target in _SAVERS)):
            written.update(written_by(node))
            continue
        _copy_operands(node, written | exposed if node.target in _WITH_ADAPTERS else written)
        # Unlike the unfused formula, a fused attention saves its result.
        if is_attention and may_alias([node], written):
            _copy_result(node)
