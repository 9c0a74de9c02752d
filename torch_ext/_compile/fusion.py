"""Grows a product into one call of our operator, by taking in the nodes that follow it."""

from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch._inductor import config
from torch.fx import Node

from torch_ext._compile.memory import RESHAPES, is_in_memory, is_opaque, readers
from torch_ext._match.activations import find_activation
from torch_ext._match.graph import (
    CAST,
    arithmetic,
    aten,
    is_dense,
    is_tensor,
    other_operand,
    same_shape,
    value,
)
from torch_ext._ops.blas import is_supported
from torch_ext._ops.catalogue import GEMM_OPS
from torch_ext._ops.devices import can


@dataclass(frozen=True)
class TensorFactor:
    """A one-element tensor, and the number that our operator takes beside it."""

    node: Node
    # 0 asks for a plain multiplication. Otherwise a tensor of 0 leaves its term out, NaN included.
    number: float = 0


Factor = float | TensorFactor


@dataclass(frozen=True)
class Fusion:
    """``last`` is ``activation(alpha * a @ b + beta * c + bias)``, perhaps reshaped and cast."""

    product: Node
    last: Node
    a: Node
    b: Node
    c: Node | None = None
    bias: Node | None = None
    alpha: Factor = 1
    beta: Factor = 1
    split_k: int | None = None
    activation: str | None = None
    # If other nodes read it too.
    pre_activation: Node | None = None
    # The sizes given to the one reshape on the way, and whether c has that shape.
    reshape_to: Any = None
    reshapes_c: bool = False

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether the result or an addend may have this type without losing precision."""
        operands = value(self.a).dtype
        return dtype == operands or (dtype == torch.float32 and operands.itemsize == 2)


def _may_drop_roundings(fusion: Fusion) -> bool:
    """On the cuBLAS path a longer epilogue would take an fp32 copy of a 16-bit result."""
    a = value(fusion.a)
    is_slow = a.dtype.itemsize == 2 and not can(a.device, "multiply", a.dtype)
    return not (is_slow or config.emulate_precision_casts)


def _is_safe_factor(factor: Any, fusion: Fusion) -> TypeGuard[float]:
    """At a factor of 0 our operator leaves a NaN out, which a multiplication keeps. So a number
    must be normal in the kernel's arithmetic."""
    limits = torch.finfo(arithmetic(fusion.a))
    return isinstance(factor, int | float) and limits.tiny <= abs(factor) <= limits.max


def _as_factor(argument: Any, fusion: Fusion) -> Factor | None:
    if not is_tensor(argument):
        return argument if _is_safe_factor(argument, fusion) else None
    tensor = value(argument)
    is_scalar = tensor.dim() <= 1 and same_shape([tensor.numel()], [1])
    usable = is_scalar and fusion.takes(tensor.dtype) and tensor.device == value(fusion.a).device
    return TensorFactor(argument) if usable else None


def _scale(fusion: Fusion, node: Node) -> Fusion | None:
    factor = _as_factor(other_operand(node, fusion.last), fusion)
    if factor is None or fusion.c or fusion.bias or fusion.alpha != 1:
        return None
    if node.target is aten.mul.Tensor:
        return replace(fusion, alpha=factor)
    if isinstance(factor, TensorFactor) or node.args[0] is not fusion.last:
        return None
    return replace(fusion, alpha=1 / factor) if _is_safe_factor(1 / factor, fusion) else None


def _uncast(bias: Node, fusion: Fusion) -> Node:
    """The kernel reads an fp32 bias as it is, which spares autocast's launch for it."""
    source: Any = bias.args[0] if bias.target is CAST else bias
    return source if _may_drop_roundings(fusion) and fusion.takes(value(source).dtype) else bias


def _add(fusion: Fusion, addend: Any, beta: Factor) -> Fusion | None:
    if not is_tensor(addend) or not fusion.takes(value(addend).dtype):
        return None
    tensor = value(addend)
    if tensor.device != value(fusion.a).device:
        return None
    if beta == 1 and not fusion.bias and same_shape(tensor.shape, value(fusion.b).shape[-1:]):
        return replace(fusion, bias=_uncast(addend, fusion))
    return None if fusion.c else replace(fusion, c=addend, beta=beta)


def _add_node(fusion: Fusion, node: Node) -> Fusion | None:
    addend = other_operand(node, fusion.last)
    beta: Any = node.kwargs.get("alpha", 1)
    if not _is_safe_factor(beta, fusion):
        return None
    if node.target is aten.sub.Tensor:
        beta = -beta
    if beta != 1 and node.args[0] is not fusion.last:
        return None
    if beta == 1 and is_tensor(addend) and addend.target is aten.mul.Tensor:
        for term, factor in (addend.args, addend.args[::-1]):
            if (scale := _as_factor(factor, fusion)) and is_tensor(term):
                addend, beta = term, scale
                break
    grown = _add(fusion, addend, beta)
    if grown is None or grown.c is fusion.c:
        return grown
    # c must be in memory anyway, and must map onto the product's own shape without a copy.
    shape = value(fusion.last).shape
    reshapes = not same_shape(shape, value(fusion.product).shape)
    fits = not reshapes or (same_shape(shape, value(addend).shape) and is_dense(addend))
    return replace(grown, reshapes_c=reshapes) if fits and is_in_memory(addend) else None


def _activate(fusion: Fusion) -> Fusion | None:
    found = None if fusion.activation else find_activation(fusion.last)
    if found is None:
        return None
    name, last, nodes = found
    if any(user not in nodes for node in nodes - {last} for user in node.users):
        return None
    # The backward pass may read the pre-activation, before or after its reshape.
    aliases = _reshaped_from(fusion.last)
    shared = [node for node in aliases if set(node.users) - nodes - set(aliases)]
    return replace(
        fusion, last=last, activation=name, pre_activation=shared[-1] if shared else None
    )


def _reshaped_from(node: Node) -> list[Node]:
    """The node, and those of which it is a reshape."""
    source: Any = node.args[0]
    return [node, *(_reshaped_from(source) if node.target in RESHAPES else [])]


def _reshape(fusion: Fusion, node: Node) -> Fusion | None:
    keeps_rows = same_shape(value(node).shape[-1:], value(fusion.b).shape[-1:])
    if not keeps_rows or fusion.activation or fusion.reshape_to:
        return None
    return replace(fusion, reshape_to=node.args[1])


def _step(fusion: Fusion, node: Node) -> Fusion | None:
    if node.target in RESHAPES:
        return _reshape(fusion, node)
    if any(len(alias.users) > 1 for alias in _reshaped_from(fusion.last)):
        return None
    if not is_tensor(node) or not same_shape(value(node).shape, value(fusion.last).shape):
        return None
    if node.target is CAST:
        return fusion
    if fusion.activation:
        return None
    if node.target in (aten.mul.Tensor, aten.div.Tensor):
        return _scale(fusion, node)
    return _add_node(fusion, node) if node.target in (aten.add.Tensor, aten.sub.Tensor) else None


def _narrows(fusion: Fusion) -> bool:
    """Whether it ends in a rounding that the model asks for, and that later steps must see."""
    dtype = value(fusion.last).dtype
    source: Any = fusion.last.args[0]
    is_cast_down = fusion.last.target is CAST and dtype.itemsize < value(source).dtype.itemsize
    return is_cast_down or not fusion.takes(dtype)


def _grow(fusion: Fusion) -> Fusion | None:
    if _narrows(fusion):
        return None
    steps = ((_step(fusion, user), user) for user in fusion.last.users)
    grown = _activate(fusion) or next((replace(f, last=user) for f, user in steps if f), None)
    if grown is None or not grown.takes(value(grown.last).dtype) or not is_dense(grown.last):
        return None
    # Inductor numbers the stretches between mutations, and a product must not move across one.
    regions = {node.meta.get("mutation_region_id") for node in (grown.product, grown.last)}
    # Nor may it move to another stream, which is among the annotations.
    is_alike = grown.product.meta.get("custom") == grown.last.meta.get("custom")
    return grown if len(regions) == 1 and is_alike else None


def _pays(fusion: Fusion, best: Fusion) -> bool:
    """Scaling and bias are free. The rest pays only by sparing a kernel, and Inductor would put
    it into the kernel of any reader that it can fuse."""
    dtype = value(fusion.last).dtype
    if fusion.last.target in RESHAPES or (
        fusion.pre_activation and value(fusion.pre_activation).dtype != dtype
    ):
        return False
    is_free = fusion.c is best.c and not fusion.activation and dtype == value(best.last).dtype
    return is_free or all(map(is_opaque, readers(fusion.last)))


def _keeps_bits(fusion: Fusion) -> bool:
    """What is folded depends on shapes, so split_k's promise allows only ReLU, which is exact."""
    is_relu = fusion.last.target is aten.relu.default
    return is_relu and fusion.product in _reshaped_from(fusion.last.all_input_nodes[0])


def _of_aten(product: Node) -> Fusion | None:
    arguments: Any = product.args
    *addend, a, b = arguments
    if not is_supported(value(product)) or value(product).dtype != value(a).dtype:
        return None
    fusion = Fusion(product, product, a, b)
    if not addend:
        return fusion
    factors: Any = {"alpha": 1, "beta": 1, **product.kwargs}
    alpha, beta = factors["alpha"], factors["beta"]
    # ATen too leaves the addend out at a beta of 0.
    drops_addend = isinstance(beta, int | float) and beta == 0
    if _is_safe_factor(alpha, fusion) and (drops_addend or _is_safe_factor(beta, fusion)):
        return _add(replace(fusion, alpha=alpha), addend[0], beta)
    return None


def _of_ours(product: Node) -> Fusion:
    arguments: Any = product.args
    a, b, c, bias, alpha_tensor, beta_tensor, alpha, beta, _, split_k, activation = arguments
    alpha = TensorFactor(alpha_tensor, alpha) if alpha_tensor else alpha
    beta = TensorFactor(beta_tensor, beta) if beta_tensor else beta
    return Fusion(product, product, a, b, c, bias, alpha, beta, split_k, activation)


def fuse(product: Node) -> Fusion | None:
    """None for a product that our operator does not take."""
    start = _of_ours(product) if product.target in GEMM_OPS else _of_aten(product)
    # A product that keeps its pre-activation is complete, and gives a pair.
    if start is None or not is_tensor(product) or not _may_drop_roundings(start):
        return start
    best = fusion = start
    while grown := _grow(fusion):
        fusion = grown
        if _pays(fusion, best) and (fusion.split_k is None or _keeps_bits(fusion)):
            best = fusion
    return best
