"""Questions about the nodes of Dynamo's graph, or of one that Inductor is about to compile."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.lowering import fallbacks
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default


def _value_key(node: Node) -> str:
    return "example_value" if "example_value" in node.meta else "val"


def recorded(node: Node) -> Any:
    """What the node gave when it was traced."""
    return node.meta.get(_value_key(node))


def value(node: Node) -> Tensor:
    """A fake tensor with the node's shape, strides and type."""
    tensor: Tensor = recorded(node)
    return tensor


def insert(target: Any, first: Node, *args: Any, **kwargs: Any) -> Node:
    """Adds a call at the graph's insertion point, and records its value."""
    node = first.graph.call_function(target, (first, *args), kwargs)
    fake_args, fake_kwargs = map_arg((node.args, node.kwargs), recorded)
    with enable_python_dispatcher():
        node.meta[_value_key(first)] = target(*fake_args, **fake_kwargs)
    return node


def arithmetic(node: Node) -> torch.dtype:
    """The type in which kernels compute with the node's values."""
    return torch.promote_types(value(node).dtype, torch.float32)


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(recorded(argument), Tensor)


def other_operand(node: Node, known: Node) -> Any:
    """Of a call with two operands. None if both are the known one."""
    first, second = node.args if len(node.args) == 2 else (None, None)
    return None if first is second else second if first is known else first


def same_shape(x: Any, y: Any) -> bool:
    return bool(statically_known_true(sym_eq(tuple(x), tuple(y))))


def is_dense(node: Node) -> bool:
    tensor = value(node)
    strides = torch._prims_common.make_contiguous_strides_for(tensor.shape)
    return same_shape(tensor.stride(), strides) or (
        all(isinstance(size, int) for size in tensor.shape) and tensor.is_contiguous()
    )


def is_view(node: Node) -> bool:
    return node.target in RESHAPES or bool(getattr(node.target, "is_view", False))


def is_opaque(node: Node) -> bool:
    """Whether Inductor has nothing to fuse with this node, which reads or writes plain memory."""
    if node.op != "call_function":
        return True
    if not isinstance(node.target, torch._ops.OpOverload):
        return any(is_opaque(source) for source in node.all_input_nodes)  # An item of a tuple.
    is_custom = node.target.namespace not in ("aten", "prims")
    return (
        is_custom
        or node.target in (*PRODUCTS, aten.convolution.default)
        or node.target in fallbacks
    )


def is_in_memory(node: Node) -> bool:
    return is_in_memory(node.all_input_nodes[0]) if is_view(node) else is_opaque(node)


def readers(node: Node) -> Iterator[Node]:
    """The users of a node's values, through any views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        elif user.target is not aten.sym_size.int:
            yield user
