"""Linear layers in Dynamo's graph, and the nodes that only hand their rows on."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_ext._match.calls import Call, call_of, constant, only_reader
from torch_ext._match.graph import (
    arithmetic,
    insert,
    is_tensor,
    is_widening,
    other_operand,
    same_shape,
    value,
)

#: In the meta of the call of a block.
PRODUCT_DTYPE = "torch_ext_product_dtype"
#: In the meta of a product under an adapter that cannot join it. A fusion would round otherwise
#: while that is disabled, and DPO compares the two passes.
STAYS_APART = "torch_ext_stays_apart"
_LINEARS = ("_linear", "_fp8_linear", "_lora_linear")
_OURS = (*_LINEARS, "_gemm_autocast")
# What those take when they are a plain layer. beta counts only beside c.
_NOT_OF_A_LAYER = ("c", "alpha_tensor", "out_dtype", "split_k", "activation")


class Adapter(NamedTuple):
    """As our operators take it."""

    a: Node | None = None
    b: Node | None = None
    scale: float = 1.0
    dropout: float = 0.0


def adapter_arguments(adapters: list[Adapter | None]) -> dict[str, Any]:
    """Of an operator with several layers."""
    return {
        f"lora_{name}{index}": each
        for index, adapter in enumerate(adapters)
        for name, each in (adapter._asdict().items() if adapter else ())
    }


@dataclass(frozen=True)
class Layer:
    """``last`` is ``input @ matrix + bias``, where ``product`` is the node that multiplies."""

    product: Node
    last: Node
    input: Node
    # [out, in] as in nn.Linear, or else [in, out].
    matrix: Node
    is_like_linear: bool
    bias: Node | None
    #: What the product adds too.
    adapter: Adapter | None = None

    @property
    def nodes(self) -> set[Node]:
        return {self.product, self.last}

    @property
    def operands(self) -> list[Node]:
        return [self.input, *self.parameters]

    @property
    def parameters(self) -> list[Node]:
        factors = (self.adapter.a, self.adapter.b) if self.adapter else ()
        return [node for node in (self.matrix, self.bias, *factors) if node]

    @property
    def is_ours(self) -> bool:
        return call_of(self.product).name in _OURS

    @property
    def stays_apart(self) -> bool:
        return STAYS_APART in self.product.meta

    @property
    def precision(self) -> str | None:
        return "fp8" if call_of(self.product).name == "_fp8_linear" else None

    @property
    def dtype(self) -> torch.dtype:
        """The type in which it multiplies. Under autocast its operands may have others."""
        return value(self.product).dtype

    def takes(self, node: Node) -> bool:
        """Whether the node's type is the layer's own, or that of its arithmetic."""
        return value(node).dtype in (self.dtype, arithmetic(self.product))

    def insert_weight(self) -> Node:
        return self.matrix if self.is_like_linear else insert(torch.t, self.matrix)


def _is_bias(bias: Any, layer: Layer) -> bool:
    width = value(layer.product).shape[-1:]
    return is_tensor(bias) and same_shape(value(bias).shape, width) and layer.takes(bias)


def _with_late_bias(layer: Layer) -> Layer:
    reader = None if layer.bias else only_reader(layer.product)
    if reader and call_of(reader).name == "add":
        bias = other_operand(reader, layer.product)
        if _is_bias(bias, layer):
            return replace(layer, last=reader, bias=bias)
    return layer


def is_linear_of_ours(node: Node) -> bool:
    """A Conv1D does not count with an adapter, since it does not without one."""
    call = call_of(node)
    return call.name in _LINEARS and call.arguments["weight"].target is not torch.t


def layer_at(product: Node) -> Layer | None:
    """The layer whose product this is, with the bias that the next node may add."""
    call = call_of(product)
    if call.name not in ("linear", "matmul", "addmm", *_OURS) or call.in_place:
        return None
    given = call.arguments
    if any(given.get(name) is not None for name in _NOT_OF_A_LAYER) or given.get("alpha", 1) != 1:
        return None
    matrix: Any = given.get("weight", given.get("other"))
    bias = given.get("bias")
    if not all(map(is_tensor, (product, call.input, matrix))) or value(matrix).dim() != 2:
        return None
    layer = Layer(product, product, call.input, matrix, "weight" in given, bias)
    if call.name == "_lora_linear":
        adapter = Adapter(*(each for name, each in given.items() if name.startswith("lora_")))
        layer = replace(layer, adapter=adapter)
    return _with_late_bias(layer) if bias is None or _is_bias(bias, layer) else None


def product_dtype_of(reader: Node, input: Node) -> torch.dtype | None:
    """The type in which one of our layers or blocks multiplies the node, if it does only that."""
    if reader.args[:1] != (input,) or input in (*reader.args[1:], *reader.kwargs.values()):
        return None
    layer = layer_at(reader)
    return layer.dtype if layer and layer.is_ours else reader.meta.get(PRODUCT_DTYPE)


def layer_ending_in(last: Node) -> Layer | None:
    layers = map(layer_at, [last, *last.all_input_nodes])
    return next((layer for layer in layers if layer and layer.last is last), None)


def _is_inactive_dropout(call: Call) -> bool:
    is_off = call.arguments.get("training") is False or constant(call.arguments.get("p")) == 0
    return call.name == "dropout" and is_off


def keeps_values(node: Node) -> bool:
    """Whether each element stays where it is, and is at most rounded."""
    call = call_of(node)
    is_copy = (
        call.name == "mul" and is_tensor(call.input) and constant(call.arguments.get("other")) == 1
    )
    is_known = call.name in ("cast", "clone") or is_copy or _is_inactive_dropout(call)
    return is_known and is_tensor(node) and value(node).device == value(call.input).device


def widens(node: Node) -> bool:
    """Whether it is its input's values exactly."""
    if not keeps_values(node):
        return False
    before, after = value(call_of(node).input).dtype, value(node).dtype
    return before == after or is_widening(before, after)


def widenings(end: Node) -> list[Node]:
    """The node, then each one whose exact values it was handed."""
    return [end, *(widenings(call_of(end).input) if widens(end) else [])]


def keeps_rows(node: Node) -> bool:
    """Whether the last dimension stays whole and its rows in order, whatever the other ones do."""
    call = call_of(node)
    if call.name != "reshape":
        return keeps_values(node)
    before, after = value(call.input), value(node)
    return before.dtype == after.dtype and same_shape(before.shape[-1:], after.shape[-1:])


def onwards(start: Node) -> list[Node]:
    """The node, then each only reader that hands its rows on."""
    reader = only_reader(start)
    goes_on = reader and keeps_rows(reader) and call_of(reader).input is start
    return [start, *(onwards(reader) if reader and goes_on else [])]


def backwards(end: Node) -> list[Node]:
    """The node, then each one whose rows it was handed."""
    return [end, *(backwards(call_of(end).input) if keeps_rows(end) else [])]
