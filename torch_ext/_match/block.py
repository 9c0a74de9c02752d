"""A part of Dynamo's graph that one of our operators computes, and what forbids replacing it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch._inductor import config
from torch.fx import Node

from torch_ext._match.calls import call_of
from torch_ext._match.effects import is_plain, may_alias, tensors_of
from torch_ext._match.graph import is_tensor, value
from torch_ext._match.layers import Layer
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import Steps
from torch_ext._ops.blas import is_supported
from torch_ext._ops.devices import can


@dataclass(frozen=True)
class Block(Steps):
    op: ClassVar[Any]

    layers: list[Layer]
    nodes: set[Node]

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
    if not can(product.device, "fuse", layer.dtype):
        return "on a GPU only 16-bit operands on Hopper run fused"
    sizes = Sizes(block.first)
    if not all(sizes.knows(tensor.shape) for tensor in tensors_of(block.nodes)):
        return "its sizes depend on data"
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


def _interruptions(block: Block) -> str | None:
    """The operator runs in the last node's place, so it reads the layers' operands later."""
    for node in block.strangers():
        call = call_of(node)
        only_reads = (call.name and not call.in_place) or node.target is getattr
        read = [each for layer in block.layers if layer.product < node for each in layer.operands]
        if not only_reads and may_alias(node.all_input_nodes, set(read) - block.nodes):
            return f"{node} may change one of its operands"
    return None


def obstacle(block: Block) -> str | None:
    """Why the block must stay as it is, if it must."""
    if config.emulate_precision_casts:
        return "emulate_precision_casts asks for its roundings"
    checks = (
        _unsuitable_tensors,
        Steps.other_readers,
        _own_mutations,
        Steps.change_of_state,
        _interruptions,
    )
    return next(filter(None, (check(block) for check in checks)), None) or block.own_obstacle()
