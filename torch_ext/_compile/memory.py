"""Which tensors Inductor will write to memory, whatever else it fuses."""

from collections.abc import Iterator

import torch
from torch._inductor.lowering import fallbacks
from torch.fx import Node

from torch_ext._match.graph import aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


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
