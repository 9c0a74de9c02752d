"""Whether the program could tell that q, k or v lies in memory in another way, or is narrower."""

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.calls import call_of, spelling, value_readers
from torch_ext._match.effects import first_writer
from torch_ext._match.graph import aten, insert, is_dense, is_tensor, same_shape, value
from torch_ext._match.layers import keeps_values

#: Marks a result of the graph whose reader takes any strides.
IN_ANY_LAYOUT = aten.alias.default
_TAKERS = (IN_ANY_LAYOUT, ops._norm.default)
_PRODUCTS = ("attention", "matmul", "linear", "_linear", "_fp8_linear", "_lora_linear")
_MOVES = ("permute", "getitem", "expand", "cast", "repeat_interleave")
# Unlike a view, they copy if they must.
_RESHAPES = ("reshape", "flatten", "unflatten", "unsqueeze")


def _splits_rows(node: Node) -> bool:
    before = value(call_of(node).input).shape[:-1]
    return same_shape(value(node).shape[: len(before)], before)


def _hands_on(node: Node) -> bool:
    name = call_of(node).name
    if name == "reshape":
        is_same_type = value(node).dtype == value(call_of(node).input).dtype
        return is_same_type and (spelling(node) in _RESHAPES or _splits_rows(node))
    # An active dropout draws its mask in the order of memory.
    is_move = name in _MOVES or (name == "dropout" and keeps_values(node))
    return is_tensor(node) and (is_move or node.target is ops.rotary.default)


def _final_readers(node: Node, reorders: bool) -> list[Node] | None:
    found = []
    for reader in value_readers(node):
        name = call_of(reader).name
        if call_of(reader).in_place:
            return None
        if _hands_on(reader):
            if (later := _final_readers(reader, reorders)) is None:
                return None
            found += later
            continue
        # An attention's result has the order of its queries.
        if name == "attention" and reorders and _final_readers(reader, reorders) is None:
            return None
        is_dense_again = name == "clone" and spelling(reader) != "clone" and is_dense(reader)
        if not (name in _PRODUCTS or is_dense_again or reader.target in _TAKERS):
            return None
        found.append(reader)
    return found


def takes_any_layout(node: Node, *, reorders: bool) -> bool:
    """Its rows may lie further apart, and if ``reorders``, in another order."""
    is_written = first_writer(node, node.graph.output_node(), [node])
    return not is_written and _final_readers(node, reorders) is not None


def is_rounded_later(node: Node, dtype: torch.dtype) -> bool:
    """Whether only products in that type use it, as under autocast. It may also be cached."""

    def rounds(reader: Node) -> bool:
        if _hands_on(reader) and call_of(reader).name != "cast":
            return all(map(rounds, value_readers(reader)))
        return call_of(reader).name in _PRODUCTS and value(reader).dtype == dtype

    readers = [each for each in value_readers(node) if each.target is not IN_ANY_LAYOUT]
    return bool(readers) and all(map(rounds, readers))


def hand_on_narrowed(node: Node, dtype: torch.dtype) -> None:
    """It now has a narrower type than it was traced with, which only a cache would keep."""
    for mark in [each for each in node.users if each.target is IN_ANY_LAYOUT]:
        readers = list(mark.users)
        with node.graph.inserting_after(mark):
            cast = insert(aten.to.dtype, mark, dtype)
        for reader in readers:
            reader.replace_input_with(mark, cast)
