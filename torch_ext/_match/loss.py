"""Finds an output layer with its loss in Dynamo's graph, from the loss backwards.

What the program does to the rows of the logits is done to the rows of the layer's input instead.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match.block import ProductBlock
from torch_ext._match.calls import call_of, constant
from torch_ext._match.graph import insert, is_tensor, other_operand, steps_from, value
from torch_ext._match.layers import keeps_rows, keeps_values, layer_ending_in
from torch_ext._match.sizes import Sizes
from torch_ext._ops.blocks import input_takes_scale

_STEPS = {"cast", "clone", "dropout", "reshape", "permute", "getitem"}
_STEPS |= {"mul", "div", "tanh", "log_softmax"}
_LARGEST_CAP = 256
# In the meta of the product of a head whose loss convert was asked to fuse.
_IS_ASKED = "torch_ext_is_asked"


@dataclass(frozen=True)
class Loss(ProductBlock):
    """The logits are ``scale * z``, or ``cap * tanh(scale * z)``, of the layer's result z."""

    op, kind = ops.linear_cross_entropy.default, "loss"

    class_dim: int
    # The reshapes, permutations and slices on the way.
    moves: tuple[Node, ...] = ()
    scale: float = 1
    cap: float | None = None
    is_normalised: bool = False
    # The first step that the operator cannot take.
    stray: Node | None = None

    @property
    def target(self) -> Node:
        node: Node = call_of(self.last).arguments["target"]
        return node

    @property
    def operands(self) -> list[Node]:
        return [*self.layers[0].operands, self.target]

    @property
    def input_scale(self) -> float:
        scale = self.scale * (1 if self.cap is None else self.cap)
        # z / s, then times s, need not give exactly 1.
        return 1 if math.isclose(scale, 1, rel_tol=4 * math.ulp(1)) else scale

    @property
    def options(self) -> dict[str, Any]:
        given = call_of(self.last).arguments
        return {
            "reduction": given.get("reduction", "mean"),
            "ignore_index": constant(given.get("ignore_index", -100)),
            "label_smoothing": constant(given.get("label_smoothing", 0.0)),
        }

    def keeps_precision(self) -> bool:
        # Transformers takes even an fp64 model's loss in fp32, which nobody who asks will miss.
        is_double = self.layers[0].dtype == torch.float64
        if is_double and _IS_ASKED in self.layers[0].product.meta:
            return all(value(node).dtype.itemsize >= 4 for node in self.nodes if is_tensor(node))
        return super().keeps_precision()

    def own_obstacle(self) -> str | None:
        call, options = call_of(self.last), self.options
        if self.stray:
            return f"the operator has no step like {self.stray}"
        if self.layers[0].precision:
            return "its layer is in FP8"
        if self.class_dim != 1 or (call.name == "nll_loss" and not self.is_normalised):
            return "it is no cross entropy over the layer's outputs"
        if value(self.target).dtype != torch.int64:
            return "its targets are not class indices of int64"
        for name in ("weight", "size_average", "reduce"):
            if call.arguments.get(name) is not None:
                return f"the operator takes no {name}"
        is_constant = None not in options.values() and 0 <= options["label_smoothing"] <= 1
        if not is_constant or options["reduction"] not in ("mean", "sum", "none"):
            return "its options are not constants that the operator takes"
        if self.cap is not None and not 1 / _LARGEST_CAP <= self.cap <= _LARGEST_CAP:
            return "its softcap is out of range"
        if not input_takes_scale(self.input_scale, self.layers[0].dtype):
            return "its scale could take the input or its gradient out of range"
        return None

    def insert_arguments(self, sizes: Sizes) -> tuple[list[Node], dict[str, Any]]:
        (layer,) = self.layers
        rows, bias = layer.input, layer.bias
        for move in self.moves:
            if (name := call_of(move).name) == "reshape":
                rows = sizes.insert_rows_like(rows, move)
            elif name == "permute":
                rows = insert(torch.permute, rows, _permutation(move))
            else:
                rows = insert(operator.getitem, rows, move.args[1])
        if value(rows).dim() > 2:
            rows = insert(torch.movedim, rows, 1, -1)
        if self.input_scale != 1:
            rows = insert(torch.mul, rows, self.input_scale)
            bias = insert(torch.mul, bias, self.input_scale) if bias else None
        options = {"bias": bias, **self.options, "softcap": self.cap}
        return [rows, layer.insert_weight(), self.target], options

    def features(self) -> dict[str, Any]:
        return {
            "bias": self.layers[0].bias,
            "scale": self.input_scale != 1,
            "softcap": self.cap,
            "label_smoothing": self.options["label_smoothing"],
            self.options["reduction"]: True,
        }


def _permutation(node: Node) -> list[int]:
    """Read off the shape that it gives to a tensor whose sizes all differ."""
    source = call_of(node).input
    probe = torch.empty([*range(2, value(source).dim() + 2)], device="meta")
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda _: probe)
    target: Any = node.target
    function = getattr(torch.Tensor, target) if node.op == "call_method" else target
    return [size - 2 for size in function(*args, **kwargs).shape]


def _picks_rows(index: Any, rank: int) -> bool:
    """Whether it is made of numbers and slices, and leaves the last dimension whole."""
    items = index if isinstance(index, tuple) else (index,)
    if any(is_tensor(item) or isinstance(item, bool | list | tuple) for item in items):
        return False
    dims = sum(item is not None and item is not Ellipsis for item in items)
    return (dims < rank and Ellipsis not in items[:-1]) or items[-1] == slice(None)


def _moved(loss: Loss, node: Node, source: Node) -> Loss | None:
    name, rank = call_of(node).name, value(source).dim()
    moved = replace(loss, moves=(*loss.moves, node))
    if name == "permute":
        is_constant = node.all_input_nodes == [source] and rank > 0
        class_dim = _permutation(node).index(loss.class_dim) if is_constant else None
        return None if class_dim is None else replace(moved, class_dim=class_dim)
    is_of_rows = keeps_rows(node) if name == "reshape" else _picks_rows(node.args[1], rank)
    if is_of_rows and loss.class_dim == rank - 1:
        return replace(moved, class_dim=value(node).dim() - 1)
    return None


def _scaled(loss: Loss, node: Node, source: Node) -> Loss | None:
    factor = constant(other_operand(node, source))
    if not factor or loss.is_normalised:
        return None
    if call_of(node).name == "div":
        if node.args[0] is not source:
            return None
        factor = 1 / factor
    if loss.cap is None:
        return replace(loss, scale=loss.scale * factor)
    return replace(loss, cap=loss.cap * factor)


def _step(loss: Loss, node: Node, source: Node) -> Loss | None:
    call = call_of(node)
    if call.name in ("reshape", "permute", "getitem"):
        return _moved(loss, node, source)
    if call.name in ("mul", "div"):
        return _scaled(loss, node, source)
    if call.name == "tanh":
        return replace(loss, cap=1.0) if loss.cap is None and not loss.is_normalised else None
    if call.name == "log_softmax":
        over_classes = (loss.class_dim, loss.class_dim - value(source).dim())
        is_over_classes = constant(call.arguments.get("dim")) in over_classes
        return replace(loss, is_normalised=True) if is_over_classes else None
    return loss if keeps_values(node) else None


def _source(node: Node) -> Node | None:
    """The operand that may lead back to the logits: of a product, the one with more dimensions."""
    call = call_of(node)
    if call.name not in _STEPS:
        return None
    operands = node.args if call.name in ("mul", "div") else [call.input]
    tensors: list[Any] = [operand for operand in operands if is_tensor(operand)]
    return max(tensors, key=lambda operand: value(operand).dim(), default=None)


def find_losses(last: Node) -> Iterator[Loss]:
    """The loss that ends in this node, if its logits come from a linear layer."""
    call = call_of(last)
    if call.name not in ("cross_entropy", "nll_loss") or "target" not in call.arguments:
        return
    path = [call.input]
    while (layer := layer_ending_in(path[0])) is None:
        if (source := _source(path[0])) is None:
            return
        path.insert(0, source)
    if layer.adapter:
        return
    loss = Loss([layer], {*layer.nodes, *path, last}, value(layer.last).dim() - 1)
    for source, node in pairwise(path):
        if (stepped := _step(loss, node, source)) is None:
            loss = replace(loss, stray=node)
            break
        loss = stepped
    yield loss


def find_asked_losses(last: Node) -> Iterator[Loss]:
    return (loss for loss in find_losses(last) if _IS_ASKED in loss.layers[0].product.meta)


def _loss_of(product: Node) -> Loss | None:
    losses = (loss for node in sorted(steps_from(product)) for loss in find_losses(node))
    return next((loss for loss in losses if loss.layers[0].product is product), None)


def are_logits(product: Node, tensor: Node) -> bool:
    """Whether it lies on the way from a head to its loss."""
    loss = _loss_of(product)
    return loss is not None and tensor in loss.nodes - {loss.last}


def ask_for_loss(product: Node) -> str | None:
    """Marks a head's product while it is still being traced, or says why its loss cannot fuse."""
    product.meta[_IS_ASKED] = True
    loss = _loss_of(product)
    reason = "takes no cross entropy of its logits" if loss is None else loss.obstacle()
    if reason:
        del product.meta[_IS_ASKED]
    return reason
