"""Follows a layer's result to attention: it is cut into heads, normalised and rotated."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.calls import call_of, constant, only_reader, spelling, value_readers
from torch_ext._match.graph import is_widening, memory_order, same_shape, value
from torch_ext._match.layers import keeps_values
from torch_ext._match.layouts import is_rounded_later, takes_any_layout

# Where the operator's [batch, heads, length, size] lie in memory.
_IN_MEMORY = (0, 2, 1, 3)


@dataclass(frozen=True)
class Branch:
    """A layer's product, and some steps after it."""

    nodes: tuple[Node, ...]
    head_size: int = 0
    #: Which of the operator's dimensions each of the last step's is.
    order: tuple[int, ...] = _IN_MEMORY
    norm_weight: Node | None = None
    #: eps and the offset.
    norm: tuple[float, float] | None = None
    #: cos, sin, whether it is interleaved, and the order that those tables have.
    rotation: tuple[Node, Node, bool, tuple[int, ...]] | None = None

    @property
    def product(self) -> Node:
        return self.nodes[0]

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def changes(self) -> bool:
        return bool(self.norm or self.rotation)

    def may_be_view(self) -> bool:
        """Of a tensor with the other layers' results, and in the type of those."""
        dtype, order = value(self.product).dtype, memory_order(self.end)
        if self.head_size:
            order = [self.order[dim] for dim in order]
        reorders = order != (list(_IN_MEMORY) if self.head_size else sorted(order))
        is_narrow = value(self.end).dtype == dtype or is_rounded_later(self.end, dtype)
        return is_narrow and takes_any_layout(self.end, reorders=reorders)


def _permutation(node: Node) -> list[int] | None:
    given: Any = node.args[1:]
    if spelling(node) == "permute" and len(given) == 1:
        given = given[0]
    if node.kwargs or not all(isinstance(dim, int) for dim in given):
        return None
    dims = [dim % 4 for dim in given]
    if spelling(node) == "transpose":
        return [dims[1] if x == dims[0] else dims[0] if x == dims[1] else x for x in range(4)]
    return dims if spelling(node) == "permute" else None


def _cut(branch: Branch, step: Node) -> Branch | None:
    before, after = value(branch.end), value(step)
    if call_of(step).name != "reshape" or (before.dim(), after.dim()) != (3, 4):
        return None
    size = constant(after.shape[-1])
    fits = size and before.dtype == after.dtype and same_shape(before.shape[:2], after.shape[:2])
    return replace(branch, head_size=int(size or 0)) if fits else None


def _normalised(branch: Branch, step: Node) -> Branch | None:
    weight: Any
    _, weight, bias, residual, eps, offset, centers, skips, copies, _ = step.args
    if branch.changes or not weight or bias or residual or centers or skips or copies:
        return None
    (result,) = value_readers(step)
    assert result.target is operator.getitem and isinstance(eps, float | int)
    assert isinstance(offset, float | int)
    return replace(branch, nodes=(*branch.nodes, result), norm_weight=weight, norm=(eps, offset))


def _longer(branch: Branch, step: Node) -> Branch | None:
    if step.args[:1] != (branch.end,):
        return None
    longer = replace(branch, nodes=(*branch.nodes, step))
    if not branch.head_size:
        cut = _cut(branch, step)
        return cut and replace(cut, nodes=longer.nodes)
    if step.target is ops._norm.default:
        return _normalised(longer, step)
    if step.target is ops.rotary.default and not branch.rotation:
        cos, sin = (each for each in step.args[1:] if isinstance(each, Node))
        return replace(longer, rotation=(cos, sin, bool(step.kwargs["interleaved"]), branch.order))
    if call_of(step).name == "permute" and (dims := _permutation(step)) and dims[-1] == 3:
        return replace(longer, order=tuple(branch.order[dim] for dim in dims))
    is_cast = call_of(step).name == "cast" and keeps_values(step)
    return (
        longer if is_cast and is_widening(value(branch.product).dtype, value(step).dtype) else None
    )


def branches_from(product: Node) -> Iterator[Branch]:
    """The product alone, and then with one more step at a time."""
    branch: Branch | None = Branch((product,))
    while branch:
        yield branch
        step = only_reader(branch.end)
        branch = _longer(branch, step) if step else None
