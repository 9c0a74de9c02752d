"""Replaces a gather and the ``index_add`` or ``scatter_add`` of its rows with one reduction."""

import logging
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, sym_eq

from torch_ext._library import ops
from torch_ext._match.calls import call_of, constant, spelling, template_of, value_readers
from torch_ext._match.effects import first_writer, is_plain, tensors_of
from torch_ext._match.graph import arithmetic, aten, insert, insert_cast, same_shape, value
from torch_ext._match.messages import (
    Messages,
    dim_of,
    find_messages,
    is_index,
    others,
    spans_rows,
)
from torch_ext._match.steps import Steps, hand_over, in_place_of
from torch_ext._ops.blas import is_supported

logger = logging.getLogger("torch_ext")
_SIZE_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Aggregation(Steps):
    """``base.index_add(dim, targets, messages, alpha=alpha)``, in place or not."""

    nodes: set[Node]
    messages: Messages
    base: Node
    targets: Node
    alpha: Any

    @property
    def operands(self) -> list[Node]:
        messages = self.messages
        return [*filter(None, (messages.x, messages.index, messages.weights, self.targets))]

    def readers_of(self, node: Node) -> list[Node]:
        """A template may stay: Inductor computes nothing for its shape and type."""
        return [reader for reader in value_readers(node) if template_of(reader) is not node]


def _find(last: Node) -> Aggregation | None:
    call = call_of(last)
    if call.name not in ("index_add", "scatter_add") or (dim := dim_of(last)) is None:
        return None
    given = call.arguments
    targets, rows = given["index"], given["source" if call.name == "index_add" else "src"]
    if call.name == "index_add":
        # Tracing lets a source of another type or width pass, which eager mode refuses.
        source, base = value(rows), value(call.input)
        is_as_wide = sym_eq(others(source.shape, dim), others(base.shape, dim))
        fits = is_index(targets) and source.dtype == base.dtype and guard_or_false(is_as_wide)
    else:
        covers_rows = same_shape(value(targets).shape, value(rows).shape)
        fits = covers_rows and spans_rows(targets, call.input, dim)
    messages = find_messages(rows) if fits else None
    if messages is None or messages.dim != dim:
        return None
    return Aggregation(
        {*messages.nodes, last}, messages, call.input, targets, given.get("alpha", 1)
    )


def _obstacle(found: Aggregation) -> str | None:
    messages, result = found.messages, value(found.last)
    tensors = tensors_of([*found.nodes, *found.operands, found.base])
    if config.emulate_precision_casts:
        return "emulate_precision_casts asks for its roundings"
    if not (all(map(is_plain, tensors)) and all(map(is_supported, (value(messages.x), result)))):
        return "it has tensors other than plain, dense floating ones"
    if any(tensor.device != result.device for tensor in tensors):
        return "it spans several devices"
    if found.base in found.nodes:
        return f"it adds to {found.base}"
    if reason := found.other_readers() or found.change_of_state():
        return reason
    for step in sorted(messages.nodes):
        read = [each for each in step.all_input_nodes if each in found.operands]
        if writer := first_writer(step, found.last, read):
            return f"{writer} may change one of its operands"
    sizes = [value(node).shape[messages.dim] for node in (messages.x, found.first, found.last)]
    return None if all(guard_or_true(size < _SIZE_LIMIT) for size in sizes) else "it is too large"


def _insert_line(index: Node, dim: int) -> Node:
    """The one dimension that an index was expanded from."""
    if (rank := value(index).dim()) == 1:
        return index
    line = tuple(slice(None) if each == dim else 0 for each in range(rank))
    return insert(operator.getitem, index, line)


def _insert_operands(found: Aggregation) -> list[Any]:
    """x, index, weights and targets, as the operator takes them."""
    messages, last = found.messages, found.last
    x, dim, weights = messages.x, messages.dim, messages.weights
    index = _insert_line(messages.index, dim)
    if messages.wraps:
        from_end = insert(torch.add, index, insert(aten.sym_size.int, x, dim))
        index = insert(torch.where, insert(torch.lt, index, 0), from_end, index)
    if value(last).dtype == torch.float64:
        x = insert_cast(x, torch.float64)
    if weights:
        weights = insert(torch.squeeze, weights, messages.spare_dims)
        if value(weights).dtype not in (torch.float16, torch.bfloat16, torch.float32):
            weights = insert_cast(weights, arithmetic(last))
    return [x, index, weights, _insert_line(found.targets, dim)]


def _is_only_the_sum(found: Aggregation) -> bool:
    """Whether it adds to zeros that nothing else has seen."""
    is_zero = spelling(found.base) in ("zeros", "new_zeros", "zeros_like")
    is_unseen = found.readers_of(found.base) == [found.last] and "out" not in found.base.kwargs
    return is_zero and is_unseen and constant(found.alpha) == 1


def _insert_result(found: Aggregation) -> Node:
    base, dim, wanted = found.base, found.messages.dim, value(found.last)
    x, index, weights, targets = _insert_operands(found)
    is_sum = _is_only_the_sum(found)
    # In 16 bits, the sum alone could overflow where the result does not.
    dtype = wanted.dtype if is_sum else arithmetic(found.last)
    segments = (None, None, targets, insert(aten.sym_size.int, base, dim))
    options = ("sum", dim, None, None, dtype, False)
    total = insert(ops._edge_reduce.default, x, index, weights, *segments, *options)
    if is_sum and same_shape(value(total).stride(), wanted.stride()):
        return total
    if call_of(found.last).in_place:
        return insert(aten.add_.Tensor, base, total, alpha=found.alpha)
    result = insert_cast(insert(torch.add, base, total, alpha=found.alpha), wanted.dtype)
    return insert(aten.contiguous.default, result)


def _describe(found: Aggregation) -> str:
    rows, result = (list(value(node).shape) for node in (found.first, found.last))
    return f"{ops._edge_reduce.default} {rows} to {result}"


def fuse_aggregations(graph: Graph, objection: str | None) -> None:
    for node in list(graph.nodes):
        if (found := _find(node)) is None:
            continue
        if reason := objection or _obstacle(found):
            logger.info("did not fuse %s: %s", _describe(found), reason)
            continue
        features = {"weights": found.messages.weights, "addend": not _is_only_the_sum(found)}
        names = ", ".join(name for name, present in features.items() if present)
        logger.info("fused %s with [%s]", _describe(found), names)
        with in_place_of(node):
            hand_over(node, _insert_result(found))
        for step in sorted(found.nodes, reverse=True):
            if not step.users:
                graph.erase_node(step)
