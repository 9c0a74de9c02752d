"""A part of Dynamo's graph that one of our operators computes, and what forbids replacing it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node

from torch_ext._match.calls import call_of
from torch_ext._match.effects import first_writer, is_plain, may_alias, tensors_of
from torch_ext._match.graph import insert, insert_cast, is_tensor, value
from torch_ext._match.layers import PRODUCT_DTYPE, Layer
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import AUTOCAST_SWITCHES, Steps
from torch_ext._ops.blas import is_supported


class Block(Steps):
    #: What ``coverage`` calls it.
    kind: ClassVar[str]

    @abstractmethod
    def insert(self, sizes: Sizes) -> Node:
        """Adds the operator, and gives the node that stands for the last step."""

    @abstractmethod
    def describe(self) -> str:
        """For the log."""

    @abstractmethod
    def features(self) -> dict[str, Any]:
        """For the log, which names those that are true."""

    @property
    def sites(self) -> list[Node]:
        """The steps that tell which module it belongs to."""
        return [self.last]

    def obstacle(self) -> str | None:
        """Why the block must stay as it is, if it must."""
        checks = (
            self._unsuitable_tensors,
            self.other_readers,
            self._own_mutations,
            self.change_of_state,
            self.interruptions,
            self.own_obstacle,
        )
        return next(filter(None, (check() for check in checks)), None)

    def own_obstacle(self) -> str | None:
        return None

    def keeps_precision(self) -> bool:
        return True

    def interruptions(self) -> str | None:
        """The operator runs in the last node's place, so it reads the operands later."""
        writer = len(self.nodes) > 1 and first_writer(self.first, self.last, self.operands)
        return f"{writer} may change one of its operands" if writer else None

    def _unsuitable_tensors(self) -> str | None:
        tensors, result = tensors_of([*self.nodes, *self.operands]), value(self.last)
        if not all(map(is_plain, tensors)) or not is_supported(value(self.operands[0])):
            return "it has tensors other than plain, dense floating ones"
        if any(tensor.device != result.device for tensor in tensors):
            return "it spans several devices"
        if not self.keeps_precision():
            return "it changes its precision on the way"
        sizes = Sizes(self.first)
        if not all(sizes.knows(tensor.shape) for tensor in tensors_of(self.nodes)):
            return "its sizes depend on data"
        return None

    def _own_mutations(self) -> str | None:
        """An in-place step is like any other while nothing reads what it overwrote."""
        for node in sorted(self.nodes):
            if (call := call_of(node)).in_place:
                later = [reader for reader in self.nodes if reader > node]
                older = [each for reader in later for each in reader.all_input_nodes if each < node]
                if call.input not in self.nodes or may_alias([node], older):
                    return f"{node} overwrites a tensor that is still needed"
        return None


@dataclass(frozen=True)
class ProductBlock(Block):
    """A block of linear layers."""

    layers: list[Layer]
    nodes: set[Node]

    @property
    @abstractmethod
    def op(self) -> Any:
        """The operator that replaces it."""

    @abstractmethod
    def insert_arguments(self, sizes: Sizes) -> tuple[list[Node], dict[str, Any]]:
        """The operator's arguments, with the nodes that prepare them."""

    @property
    def _factors(self) -> list[Node]:
        return [self.layers[0].input, *(layer.matrix for layer in self.layers)]

    @property
    def sites(self) -> list[Node]:
        return [layer.product for layer in self.layers]

    def describe(self) -> str:
        return f"{self.op} " + ", ".join(str(list(value(each).shape)) for each in self._factors)

    def keeps_precision(self) -> bool:
        layer = self.layers[0]
        takes_all = all(layer.takes(node) for node in self.nodes if is_tensor(node))
        return takes_all and all(each.dtype == layer.dtype for each in self.layers)

    def interruptions(self) -> str | None:
        for node in self.strangers():
            call = call_of(node)
            only_reads = (call.name and not call.in_place) or node.target is getattr
            read = [
                each for layer in self.layers if layer.product < node for each in layer.operands
            ]
            if not only_reads and may_alias(node.all_input_nodes, set(read) - self.nodes):
                return f"{node} may change one of its operands"
        return None

    def insert(self, sizes: Sizes) -> Node:
        graph, dtype = self.last.graph, self.layers[0].dtype
        args, kwargs = self.insert_arguments(sizes)
        # The layers' types show how autocast stood for them, which it may no longer do here.
        casts = any(value(factor).dtype != dtype for factor in self._factors)
        autocast = (value(self.last).device.type, dtype if casts else None, casts)
        has_changed = any(node.target in AUTOCAST_SWITCHES for node in self.strangers())
        region = graph.call_function(_enter_autocast, (*autocast, None)) if has_changed else None
        with torch.autocast(*autocast, cache_enabled=False):
            result = insert(self.op, *args, **kwargs)
        result.meta[PRODUCT_DTYPE] = dtype
        if region:
            graph.call_function(_exit_autocast, (region,))
        return insert_cast(result, value(self.last).dtype)
