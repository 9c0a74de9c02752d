"""Nodes of Dynamo's graph that one call is to replace, in the place of the last."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ext._match.calls import reads_metadata, value_readers
from torch_ext._match.effects import tensors_of
from torch_ext._match.graph import aten, recorded
from torch_ext._match.sizes import Sizes

AUTOCAST_SWITCHES = (_enter_autocast, _exit_autocast)
# The last comes from a module that is built on the spot, as in CrossEntropyLoss()(logits, targets).
_HARMLESS_EFFECTS = (*AUTOCAST_SWITCHES, aten._assert_scalar.default, torch._C._log_api_usage_once)
# In the meta of an inserted node, whose own recorded tensor does not tell.
NEEDS_GRADIENT = "torch_ext_needs_gradient"


def may_change_state(node: Node) -> bool:
    """A call that gives nothing is there for its effect, such as a switch of the grad mode."""
    if node.op in ("placeholder", "get_attr") or node.target in _HARMLESS_EFFECTS:
        return False
    is_operator = getattr(node.target, "__module__", None) == operator.add.__module__
    return node.op == "call_module" or (recorded(node) is None and not is_operator)


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    node = first
    while node is not last and (node := node.next) is not last:
        yield node


def change_of_state(steps: Collection[Node]) -> str | None:
    """Why the steps may not have run alike, if that is so."""
    last = max(steps)
    strangers = (node for node in nodes_between(min(steps), last) if node not in steps)
    if node := next(filter(may_change_state, strangers), None):
        return f"{node} comes between its steps"
    if any(node.meta.get("custom") != last.meta.get("custom") for node in steps):
        return "its steps have different streams or annotations"
    return None


class Steps(ABC):
    # Only the last may have readers outside.
    nodes: set[Node]

    @property
    def first(self) -> Node:
        return min(self.nodes)

    @property
    def last(self) -> Node:
        return max(self.nodes)

    @property
    @abstractmethod
    def operands(self) -> list[Node]:
        """The tensors that the operator reads."""

    def strangers(self) -> Iterator[Node]:
        """The other nodes that run between its first and its last."""
        return (node for node in nodes_between(self.first, self.last) if node not in self.nodes)

    def readers_of(self, node: Node) -> list[Node]:
        return value_readers(node)

    def other_readers(self) -> str | None:
        for node in sorted(self.nodes)[:-1]:
            for reader in self.readers_of(node):
                if reader.op == "output":
                    return f"{node} is an output of the graph"
                if reader not in self.nodes or node in self.operands:
                    return f"{node} is also read by {reader}"
        return None

    def change_of_state(self) -> str | None:
        return change_of_state(self.nodes)


@contextmanager
def in_place_of(last: Node, *, before: Node | None = None) -> Iterator[None]:
    """New nodes come before it or before another, and take its annotations."""
    before = before or last
    node = before.prev
    with last.graph.inserting_before(before), torch.no_grad():
        yield
    while (node := node.next) is not before:
        node.meta = {k: v for k, v in last.meta.items() if k != "example_value"} | node.meta
        node.meta[NEEDS_GRADIENT] = any(each.requires_grad for each in tensors_of([last]))


def hand_over(old: Node, new: Node) -> None:
    """The recorded tensor goes along, since its storage tells which later nodes are its views."""
    old.replace_all_uses_with(new)
    new.meta["example_value"] = recorded(old)


def substitute(old: Node, new: Node | int) -> None:
    for user in list(old.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)


def detach_metadata_readers(nodes: Iterable[Node], sizes: Sizes) -> None:
    """They would keep the replaced nodes alive."""
    for node in sorted(nodes):
        for reader in list(filter(reads_metadata, node.users)):
            if reader.users:
                with node.graph.inserting_before(reader):
                    substitute(reader, sizes.insert(recorded(reader)))
            node.graph.erase_node(reader)
