"""Questions about the nodes of Dynamo's graph, or of one that Inductor is about to compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

aten = torch.ops.aten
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


def is_on_gpu(node: Node) -> bool:
    """Some rewrites gain only there, since on the CPU PyTorch's kernels have wider vectors."""
    return value(node).is_cuda


def steps_from(start: Node) -> set[Node]:
    """It, and all that is computed from it."""
    steps = {start}
    for node in start.graph.nodes:
        if steps.intersection(node.all_input_nodes):
            steps.add(node)
    return steps


def same_shape(x: Any, y: Any) -> bool:
    return bool(statically_known_true(sym_eq(tuple(x), tuple(y))))


def is_dense(node: Node) -> bool:
    tensor = value(node)
    strides = torch._prims_common.make_contiguous_strides_for(tensor.shape)
    return same_shape(tensor.stride(), strides) or (
        all(isinstance(size, int) for size in tensor.shape) and tensor.is_contiguous()
    )


def is_widening(before: torch.dtype, after: torch.dtype) -> bool:
    """Whether a cast keeps every value."""
    return before.is_floating_point and torch.promote_types(before, after) == after


def _hint(size: Any) -> int:
    """A size that depends on data has none, and counts as 2."""
    if isinstance(size, int):
        return size
    expression, hint = size.node.expr, size.node.hint
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 2)) if hint is None else hint)


def memory_order(node: Node) -> list[int]:
    """Its dimensions by falling stride, as they were traced. This adds no guard."""
    strides = [*map(_hint, value(node).stride())]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def insert_permuted(node: Node, order: Sequence[int], *, back: bool = False) -> Node:
    if list(order) == sorted(order):
        return node
    return insert(torch.permute, node, [*map(order.index, sorted(order))] if back else order)


def insert_cast(node: Node, dtype: torch.dtype) -> Node:
    return node if value(node).dtype == dtype else insert(aten.to.dtype, node, dtype)
