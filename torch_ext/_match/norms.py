"""Finds RMSNorm and LayerNorm in Dynamo's graph, and the residual sum before them."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torch_ext._library import ops
from torch_ext._match import graph as graphs
from torch_ext._match.calls import call_of, constant, only_reader, plus_number, value_readers
from torch_ext._match.effects import first_writer, is_outside_too, written_by
from torch_ext._match.graph import (
    insert,
    insert_cast,
    insert_permuted,
    is_dense,
    is_tensor,
    is_widening,
    memory_order,
    other_operand,
    same_shape,
    value,
)
from torch_ext._match.layers import product_dtype_of, widenings
from torch_ext._match.mlp import MLP_OPS
from torch_ext._match.rows import RowBlock, before_casts, is_from_double, next_cast
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import hand_over, nodes_between


@dataclass(frozen=True)
class Norm(RowBlock):
    kind = "norm"

    eps: float
    centers: bool
    weight: Node | None = None
    offset: float = 0.0
    bias: Node | None = None
    #: The input is a sum, which the operator forms and also gives to its other readers.
    adds: bool = False
    #: The steps that it replaces save the input itself for the backward pass, and not a copy.
    was_saved: bool = False
    #: Later residual sums of the input. They read it from the operator, so that their
    #: gradient is added in its backward kernel.
    skips: tuple[Node, ...] = ()

    @property
    def operands(self) -> list[Node]:
        terms = self.input.all_input_nodes if self.adds else [self.input]
        return [*terms, *filter(None, (self.weight, self.bias))]

    def readers_of(self, node: Node) -> list[Node]:
        return [] if node is self.input else value_readers(node)

    @property
    def needs_copy(self) -> bool:
        """The program may change a tensor that nothing saved, as in ``x += layer(norm(x))``."""
        if not value(self.last).requires_grad:
            return False
        is_written = first_writer(self.last, self.last.graph.output_node(), [self.input])
        return bool(is_written) or (not self.was_saved and is_outside_too(self.input))

    @property
    def dtype(self) -> torch.dtype:
        return value(self.last).dtype

    def features(self) -> dict[str, Any]:
        given = {"weight": self.weight, "offset": self.offset, "bias": self.bias}
        return {"mean": self.centers, **given, "residual": self.adds, "skip": self.skips}

    @property
    def result_dtype(self) -> torch.dtype:
        """Under autocast, the layers that read it would round it at once."""
        dtypes = {product_dtype_of(reader, self.last) for reader in value_readers(self.last)}
        return (dtypes.pop() if len(dtypes) == 1 else None) or self.dtype

    def insert(self, sizes: Sizes) -> Node:
        # Rows in the order of memory are not copied, and keep the strides that a later view needs.
        order = _order_of_rows(self.last)
        if self.adds:
            rows, residual = self.input.all_input_nodes
        else:
            rows, residual = insert_permuted(self.input, order), None
            # Only there does the result's type decide the arithmetic.
            rows = insert_cast(rows, self.dtype) if self.dtype == torch.float64 else rows
        second = bool(self.skips), not self.adds and self.needs_copy
        options = (self.eps, self.offset, self.centers, *second, self.result_dtype)
        outputs = insert(ops._norm.default, rows, self.weight, self.bias, residual, *options)
        result = insert(operator.getitem, outputs, 0)
        if self.adds or self.skips:
            total = insert(operator.getitem, outputs, 1)
            if self.adds:
                hand_over(self.input, total)
            for reader in self.skips:
                reader.replace_input_with(self.input, total)
        return insert_permuted(result, order, back=True)


def _order_of_rows(node: Node) -> list[int]:
    last = value(node).dim() - 1
    return [*(dim for dim in memory_order(node) if dim != last), last]


def _operand(node: Any, name: str) -> Any:
    """The tensor that the node takes, if it is such a call."""
    call = call_of(node) if is_tensor(node) else None
    return call.input if call and call.name == name and is_tensor(call.input) else None


def _reduced(node: Any, name: str) -> Any:
    """Likewise, for a mean or a variance of each row."""
    if (rows := _operand(node, name)) is None or value(rows).dim() == 0:
        return None
    given = call_of(node).arguments
    dims = given["dim"] if isinstance(given.get("dim"), list | tuple) else [given.get("dim")]
    is_of_rows = [*map(constant, dims)] in ([-1], [value(rows).dim() - 1])
    is_biased = name == "mean" or given.get("unbiased") is False
    return rows if is_of_rows and is_biased and given.get("keepdim") is True else None


def _power(node: Any, exponent: float) -> Any:
    base = _operand(node, "pow")
    return base if base and constant(call_of(node).arguments["other"]) == exponent else None


def _squared(node: Any) -> Any:
    factor = _operand(node, "mul")
    is_square = factor and call_of(node).arguments["other"] is factor
    return factor if is_square else _operand(node, "square") or _power(node, 2)


def _rows_of(node: Node) -> tuple[Node, bool, set[Node]]:
    """The tensor that it is, whether less its mean, and the nodes that subtract that."""
    if rows := _operand(node, "sub"):
        mean = call_of(node).arguments["other"]
        if _reduced(mean, "mean") is rows:
            return rows, True, {node, mean}
    return node, False, set()


def _scaled(last: Node, rows: Any, scale: Any) -> Norm | None:
    """``rows * rsqrt(variance + eps)``, or ``rows / sqrt(variance + eps)``."""
    if call_of(last).name == "div":
        radicand = _operand(scale, "sqrt") or _power(scale, 0.5)
    else:
        radicand = _operand(scale, "rsqrt") or _power(scale, -0.5)
    if not is_tensor(rows) or (parts := plus_number(radicand)) is None:
        return None
    variance, eps = parts
    input, centers, nodes = _rows_of(rows)
    nodes |= {last, scale, radicand, variance}
    if (measured := _reduced(variance, "var")) is not None:
        is_centered = True
    elif (squared := _squared(squares := _reduced(variance, "mean"))) is not None:
        measured, is_centered, steps = _rows_of(squared)
        nodes |= {squares, *steps}
    else:
        return None
    if is_centered != centers or input not in (casts := widenings(measured)):
        return None
    return Norm(nodes | set(casts[: casts.index(input)]), input, eps, centers)


def _written_out(last: Node) -> Norm | None:
    name = call_of(last).name
    if name not in ("mul", "div") or len(last.args) != 2:
        return None
    orders = [last.args, last.args[::-1]] if name == "mul" else [last.args]
    return next(filter(None, (_scaled(last, *operands) for operands in orders)), None)


def _pytorchs_own(node: Node) -> Norm | None:
    call = call_of(node)
    if call.name not in ("layer_norm", "rms_norm") or not is_tensor(call.input):
        return None
    given, centers = call.arguments, call.name == "layer_norm"
    shape, eps = (
        given.get("normalized_shape"),
        constant(given.get("eps", 1e-5 if centers else None)),
    )
    if not (isinstance(shape, list | tuple) and len(shape) == 1) or eps is None:
        return None
    return Norm({node}, call.input, eps, centers, given.get("weight"), bias=given.get("bias"))


def _vector(norm: Norm, name: str) -> tuple[Node, Node] | None:
    """The next step and its operand, if that multiplies or adds a value for each channel."""
    reader = only_reader(norm.last)
    if reader is None or call_of(reader).name != name:
        return None
    vector = other_operand(reader, norm.last)
    fits = is_tensor(vector) and same_shape(value(vector).shape, value(norm.input).shape[-1:])
    return (reader, vector) if fits and value(vector).is_floating_point() else None


def _with_weight(norm: Norm, product: Node, weight: Node) -> Norm:
    nodes, offset = norm.nodes | {product}, 0.0
    if (parts := plus_number(weight)) and only_reader(weight) is product:
        nodes, (weight, offset) = nodes | {weight}, parts
    weight, casts = before_casts(weight, nodes)
    if not value(weight).is_floating_point():
        return replace(norm, nodes=norm.nodes | {product}, weight=other_operand(product, norm.last))
    return replace(norm, nodes=nodes | casts, weight=weight, offset=offset)


def _grown(norm: Norm) -> Norm:
    """With the casts, the weight and the bias that follow."""
    if cast := next_cast(norm.last, norm.input):
        return _grown(replace(norm, nodes=norm.nodes | {cast}))
    if not (norm.weight or norm.bias) and (step := _vector(norm, "mul")):
        return _grown(_with_weight(norm, *step))
    if norm.centers and not norm.bias and (step := _vector(norm, "add")):
        bias, casts = before_casts(step[1], {step[0]})
        return _grown(replace(norm, nodes=norm.nodes | {step[0], *casts}, bias=bias))
    return norm


def _with_residual(norm: Norm) -> Norm | None:
    """The sum moves to the norm's place, so nothing may read it or write anything before that."""
    total, call = norm.input, call_of(norm.input)
    terms = total.all_input_nodes
    if call.name != "add" or call.in_place or len(terms) != 2 or norm.needs_copy:
        return None
    if not all(is_tensor(each) and value(each).is_floating_point() for each in terms):
        return None
    if not all(same_shape(value(each).shape, value(total).shape) for each in terms):
        return None
    if value(total).dtype != norm.dtype or not (is_dense(total) and is_dense(norm.last)):
        return None
    # The caller could ask for the gradient of a sum that it gets, which the norm's would bypass.
    if is_outside_too(total):
        return None
    is_read = any(each < norm.last and each not in norm.nodes for each in value_readers(total))
    if is_read or any(map(written_by, nodes_between(total, norm.last))):
        return None
    return replace(norm, nodes=norm.nodes | {total}, adds=True)


def _with_skips(norm: Norm) -> Norm:
    x, last = norm.input, norm.last
    fits = (
        value(x).requires_grad and value(x).dtype == norm.dtype and is_dense(x) and is_dense(last)
    )
    if not fits or first_writer(last, last.graph.output_node(), [x]):
        return norm
    later = [reader for reader in value_readers(x) if reader > last]
    sums = [each for each in later if call_of(each).name == "add" and not call_of(each).in_place]
    mlps = [each for each in later if each.target in MLP_OPS and x not in each.args]
    return replace(norm, skips=(*sums, *(each for each in mlps if each.kwargs["residual"] is x)))


def find_norms(node: Node) -> Iterator[Norm]:
    """The norm that divides by its deviation in this node."""
    own = _pytorchs_own(node)
    norm = own or _written_out(node)
    if norm is None or not 0 <= norm.eps < math.inf:
        return
    measured = norm.input
    input, casts = before_casts(measured, norm.nodes)
    norm = _grown(replace(norm, nodes=norm.nodes | casts, input=input))
    storage = value(input).untyped_storage()
    # A formula saves the rows only for their own gradient, and if it centers, only the difference.
    saves_rows = value(measured).requires_grad and not norm.centers
    if own:
        # Autocast may have given it a wider copy.
        saves_rows = value(measured).dtype == value(node).dtype
    is_saved = saves_rows and value(measured).untyped_storage() is storage
    norm = replace(norm, was_saved=bool(is_saved))
    if is_from_double(input) or not is_widening(value(input).dtype, norm.dtype):
        return
    if constant(value(norm.last).stride(-1)) != 1:
        return
    with_residual = _with_residual(norm)
    saves_pass = with_residual or any(value(x).dtype != norm.result_dtype for x in norm.nodes)
    # PyTorch's own norms are one kernel already. Its RMSNorm may yet join the pass over heads.
    if not own or ((saves_pass or not norm.centers) and graphs.is_on_gpu(input)):
        yield with_residual or _with_skips(norm)
