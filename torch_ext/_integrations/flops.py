"""Lets FlopCounterMode count the products that we run. It passes shapes for the tensors."""

import math
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from torch_ext._library import ops
from torch_ext._ops.products import expert_flops, grouped_flops, product_flops

Shape = tuple[int, ...]

register_flop_formula([ops._gemm, ops._gemm_out, ops._gemm_with_pre_activation])(
    lambda a, b, *_, **__: product_flops(a, b)
)
register_flop_formula(
    [ops._grouped_gemm, ops._grouped_gemm_out, ops._grouped_gemm_with_pre_activation]
)(lambda a, b, *_, **__: grouped_flops(a, b))


@register_flop_formula(
    [ops._scaled_gemm, ops._scaled_gemm_out, ops._scaled_gemm_with_pre_activation]
)
def _scaled(a: Shape, b: Shape, *rest: Any, **_: Any) -> int:
    """Quantised operands count with their padding."""
    offsets = rest[11]
    return product_flops(a, b) if offsets is None else grouped_flops(a, b)


def _layers(input: Shape, *weights: Shape | None) -> int:
    return 2 * math.prod(input[:-1]) * sum(math.prod(w) for w in weights if w is not None)


@register_flop_formula([ops.mlp, ops._mlp_forward])
def _mlp(
    input: Shape, up: Shape, down: Shape, gate: Shape | None = None, *_: Any, **__: Any
) -> int:
    return _layers(input, up, down, gate)


@register_flop_formula([ops.linear_cross_entropy, ops._mlp_hidden_backward])
def _one_layer(input: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return _layers(input, weight)


@register_flop_formula(ops._mlp_input_backward)
def _mlp_input_backward(grads: Shape, up: Shape, *_: Any, **__: Any) -> int:
    return _layers(grads, up)


@register_flop_formula(ops._linear_cross_entropy_forward)
def _loss_forward(input: Shape, weight: Shape, *rest: Any, **__: Any) -> int:
    wants_input_grad = rest[-1][0]
    return _layers(input, weight) * (2 if wants_input_grad else 1)


@register_flop_formula(ops._linear_cross_entropy_backward)
def _loss_backward(input: Shape, weight: Shape, *rest: Any, **__: Any) -> int:
    """All of the weight's product counts here, and no chunk that is computed again."""
    weight_dtype = rest[-2]
    return 0 if weight_dtype is None else _layers(input, weight)


@register_flop_formula([ops.moe, ops._moe_forward])
def _moe(
    input: Shape, ids: Shape, weights: Shape, up: Shape, down: Shape, *_: Any, **__: Any
) -> int:
    return expert_flops(ids, up, down)


@register_flop_formula(ops._moe_down_backward)
def _moe_down_backward(
    grad: Shape,
    pre_activations: Shape,
    ids: Shape,
    weights: Shape,
    down: Shape,
    *rest: Any,
    **_: Any,
) -> int:
    wants_pre_activations, wants_weights, down_dtype = rest[3:6]
    products: int = (wants_pre_activations or wants_weights) + (down_dtype is not None)
    return products * expert_flops(ids, down)


@register_flop_formula(ops._moe_up_backward)
def _moe_up_backward(grad: Shape, input: Shape, up: Shape, *rest: Any, **_: Any) -> int:
    input_dtype, up_dtype = rest[1:3]
    return ((input_dtype is not None) + (up_dtype is not None)) * expert_flops(grad[:1], up)
