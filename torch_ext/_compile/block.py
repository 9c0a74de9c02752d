"""A part of Dynamo's graph that one of our operators computes, and what forbids replacing it."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch._inductor import config
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node

from torch_ext._blas import is_supported
from torch_ext._compile.calls import call_of, value_readers
from torch_ext._compile.effects import is_plain, may_alias, tensors_of
from torch_ext._compile.graph import aten, is_tensor, recorded, value
from torch_ext._compile.layers import Layer
from torch_ext._compile.sizes import Sizes
from torch_ext._library import ops

AUTOCAST_SWITCHES = (_enter_autocast, _exit_autocast)
# The last comes from a module that is built on the spot, as in CrossEntropyLoss()(logits, targets).
_HARMLESS_EFFECTS = (*AUTOCAST_SWITCHES, aten._assert_scalar.default, torch._C._log_api_usage_once)


@dataclass(frozen=True)
class Block(ABC):
    op: ClassVar[Any]

    layers: list[Layer]
    # All that the operator replaces. Only the last may have readers outside.
    nodes: set[Node]

    @property
    def first(self) -> Node:
        return min(self.nodes)

    @property
    def last(self) -> Node:
        return max(self.nodes)

    def strangers(self) -> Iterator[Node]:
        """The other nodes that run between its first and its last."""
        node, last = self.first, self.last
        while (node := node.next) is not last:
            if node not in self.nodes:
                yield node

    @property
    @abstractmethod
    def operands(self) -> list[Node]:
        """The tensors that the operator reads."""

    @abstractmethod
    def insert_arguments(self, sizes: Sizes) -> tuple[list[Node], dict[str, Any]]:
        """The operator's arguments, with the nodes that prepare them."""

    @abstractmethod
    def features(self) -> dict[str, Any]:
        """For the log, which names those that are true."""

    def own_obstacle(self) -> str | None:
        return None


def _unsuitable_tensors(block: Block) -> str | None:
    tensors, layer = tensors_of([*block.nodes, *block.operands]), block.layers[0]
    product = value(layer.product)
    if not all(map(is_plain, tensors)) or not is_supported(product):
        return "it has tensors other than plain, dense floating ones"
    if any(tensor.device != product.device for tensor in tensors):
        return "it spans several devices"
    takes_all = all(layer.takes(node) for node in block.nodes if is_tensor(node))
    if not takes_all or any(each.dtype != layer.dtype for each in block.layers):
        return "it changes its precision on the way"
    if product.is_cuda and (
        layer.dtype.itemsize > 2 or ops._runs_on_cublas(product.device, layer.dtype)
    ):
        return "on a GPU only 16-bit operands on Hopper run fused"
    sizes = Sizes(block.first)
    if not all(sizes.knows(tensor.shape) for tensor in tensors_of(block.nodes)):
        return "its sizes depend on data"
    return None


def _other_readers(block: Block) -> str | None:
    for node in sorted(block.nodes)[:-1]:
        for reader in value_readers(node):
            if reader.op == "output":
                return f"{node} is an output of the graph"
            if reader not in block.nodes or node in block.operands:
                return f"{node} is also read by {reader}"
    return None


def _own_mutations(block: Block) -> str | None:
    """An in-place step is like any other while nothing reads what it overwrote."""
    for node in sorted(block.nodes):
        if (call := call_of(node)).in_place:
            later = [reader for reader in block.nodes if reader > node]
            older = [each for reader in later for each in reader.all_input_nodes if each < node]
            if call.input not in block.nodes or may_alias([node], older):
                return f"{node} overwrites a tensor that is still needed"
    return None


def _may_change_state(node: Node) -> bool:
    """A call that gives nothing is there for its effect, such as a switch of the grad mode."""
    if node.op in ("placeholder", "get_attr") or node.target in _HARMLESS_EFFECTS:
        return False
    is_operator = getattr(node.target, "__module__", None) == operator.add.__module__
    return node.op == "call_module" or (recorded(node) is None and not is_operator)


def _interruptions(block: Block) -> str | None:
    """The operator runs in the last node's place, so it reads the layers' operands later."""
    for node in block.strangers():
        if _may_change_state(node):
            return f"{node} comes between its steps"
        call = call_of(node)
        only_reads = (call.name and not call.in_place) or node.target is getattr
        read = [each for layer in block.layers if layer.product < node for each in layer.operands]
        if not only_reads and may_alias(node.all_input_nodes, set(read) - block.nodes):
            return f"{node} may change one of its operands"
    if any(node.meta.get("custom") != block.last.meta.get("custom") for node in block.nodes):
        return "its steps have different streams or annotations"
    return None


def obstacle(block: Block) -> str | None:
    """Why the block must stay as it is, if it must."""
    if config.emulate_precision_casts:
        return "emulate_precision_casts asks for its roundings"
    checks = (_unsuitable_tensors, _other_readers, _own_mutations, _interruptions)
    return next(filter(None, (check(block) for check in checks)), None) or block.own_obstacle()
