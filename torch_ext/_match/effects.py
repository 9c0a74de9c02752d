"""Which tensors of Dynamo's graph share memory, and which calls may write to them."""

import inspect
import operator
from collections.abc import Collection, Iterable

import torch
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from torch_ext._match.calls import spelling
from torch_ext._match.graph import recorded

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNMENTS = {"setitem", *(f"i{name}" for name in _BINARY.split())}


def tensors_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [x for x in tree_leaves([*map(recorded, nodes)]) if isinstance(x, torch.Tensor)]


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def may_alias(these: Iterable[Node], those: Collection[Node]) -> bool:
    return any(
        not (is_plain(x) and is_plain(y)) or x.untyped_storage() is y.untyped_storage()
        for x in tensors_of(these)
        for y in tensors_of(those)
    )


def subgraph_of(node: Node) -> GraphModule | None:
    """Of a checkpoint or a nested compile region."""
    if node.target not in (tag_activation_checkpoint, invoke_subgraph):
        return None
    module: GraphModule = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))
    return module


def _is_in_place(node: Node, name: str) -> bool:
    if name.strip("_") in _ASSIGNMENTS:
        return True
    return name.endswith("_") and not name.endswith("__") and not hasattr(operator, name)


def _has_writing_option(node: Node) -> bool:
    given = node.kwargs
    if inspect.isfunction(node.target):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    return any(given.get(name) for name in ("out", "inplace", "max_norm"))


def _is_mutable(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def written_by(node: Node) -> list[Node]:
    """The arguments that it may change. Of a call that we do not know, all."""
    if not node.op.startswith("call_") or node.target is getattr:
        return []
    if module := subgraph_of(node):
        inner = [each for step in module.graph.nodes for each in written_by(step)]
        only_reads = not may_alias(inner, module.graph.find_nodes(op="placeholder"))
    elif name := spelling(node):
        if _is_in_place(node, name):
            changed = tree_leaves(node.args[:1] or dict(node.kwargs))
            return [each for each in changed if isinstance(each, Node)]
        updates_statistics = "batch_norm" in name or "instance_norm" in name
        only_reads = not (updates_statistics or _has_writing_option(node) or _is_mutable(node))
    else:
        only_reads = hasattr(node.target, "_schema") and not _is_mutable(node)
    return [] if only_reads else node.all_input_nodes


def is_outside_too(tensor: Node) -> bool:
    """Whether the program around the graph has it, and could change it."""
    graph = tensor.graph
    outside = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    return may_alias([tensor], outside)


def first_writer(start: Node, end: Node, tensors: Collection[Node]) -> Node | None:
    """The first call between the two that may change one of the tensors."""
    node = start
    while (node := node.next) is not end:
        if may_alias(written_by(node), tensors):
            return node
    return None
