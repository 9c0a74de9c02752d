"""What norms and rotation share: each is one pass over the rows of one tensor."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from torch_ext._match.block import Block
from torch_ext._match.calls import call_of, only_reader, value_readers
from torch_ext._match.graph import is_widening, value
from torch_ext._match.layers import backwards, keeps_values, widenings


@dataclass(frozen=True)
class RowBlock(Block):
    nodes: set[Node]
    input: Node

    def describe(self) -> str:
        return f"{self.kind} {list(value(self.input).shape)}"


def is_from_double(input: Node) -> bool:
    """An fp64 model is run to be compared, so its steps in fp32 keep their own roundings."""
    return any(value(x).dtype == torch.float64 != value(input).dtype for x in backwards(input))


def before_casts(node: Node, nodes: set[Node]) -> tuple[Node, set[Node]]:
    """The narrowest tensor with its values that only ``nodes`` widen, and those casts."""
    casts: set[Node] = set()
    for source in widenings(node)[1:]:
        if not set(value_readers(node)) <= nodes | casts:
            break
        node, casts = source, casts | {node}
    return node, casts


def next_cast(node: Node, input: Node) -> Node | None:
    """Its only reader, if that rounds it to no less than the input's type."""
    reader = only_reader(node)
    if reader is None or not keeps_values(reader) or call_of(reader).input is not node:
        return None
    return reader if is_widening(value(input).dtype, value(reader).dtype) else None
