"""Views that take some of a tensor's channels, which are its last dimension."""

from typing import NamedTuple

from torch.fx import Node

from torch_ext._match.calls import call_of, constant
from torch_ext._match.effects import is_plain
from torch_ext._match.graph import is_tensor, same_shape, value


class Channels(NamedTuple):
    """``whole[..., picked]``, however ``nodes`` spell it."""

    whole: Node
    picked: range
    nodes: set[Node]


def _picked(part: Node, whole: Node) -> range | None:
    """Read off the two tensors' places in memory."""
    x, y = value(whole), value(part)
    if not (is_plain(x) and is_plain(y) and x.untyped_storage() is y.untyped_storage()):
        return None
    if x.dtype != y.dtype or x.dim() == 0 or not same_shape(x.shape[:-1], y.shape[:-1]):
        return None
    rows = [dim for dim in range(x.dim() - 1) if constant(x.shape[dim]) != 1]
    if y.dim() == 0 or not same_shape([*map(x.stride, rows)], [*map(y.stride, rows)]):
        return None
    sizes = (x.stride(-1), y.stride(-1), y.storage_offset() - x.storage_offset(), y.shape[-1])
    unit, step, start, count = map(constant, sizes)
    if not unit or not step or start is None or count is None or step % unit or start % unit:
        return None
    return range(int(start // unit), int((start + count * step) // unit), int(step // unit))


def channels_of(part: Node) -> list[Channels]:
    """For each tensor that it is such a view of, the nearest first."""
    found, node = [], part
    nodes: set[Node] = set()
    while is_tensor(part) and (call := call_of(node)).name in ("getitem", "split", "reshape"):
        nodes, node = nodes | {node}, call.input
        if not isinstance(node, Node):
            break
        if is_tensor(node) and (picked := _picked(part, node)) is not None:
            found.append(Channels(node, picked, nodes))
    return found


def parts_of(whole: Node) -> list[Node]:
    """Its slices, and the pieces that it is split into."""
    pieces = [x for reader in whole.users if call_of(reader).name == "split" for x in reader.users]
    return [x for x in (*whole.users, *pieces) if call_of(x).name == "getitem" and is_tensor(x)]


class Halves(NamedTuple):
    whole: Node
    #: The even and the odd channels, and not the first and the second half.
    are_interleaved: bool
    nodes: set[Node]


def halves_of(first: Node, second: Node) -> Halves | None:
    for a, b in ((a, b) for a in channels_of(first) for b in channels_of(second)):
        width = 2 * len(a.picked)
        if a.whole is b.whole and same_shape(value(a.whole).shape[-1:], [width]):
            if (a.picked, b.picked) == (range(width // 2), range(width // 2, width)):
                return Halves(a.whole, False, a.nodes | b.nodes)
            if (a.picked, b.picked) == (range(0, width, 2), range(1, width, 2)):
                return Halves(a.whole, True, a.nodes | b.nodes)
    return None
