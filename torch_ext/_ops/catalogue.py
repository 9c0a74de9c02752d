"""The operators that multiply matrices: what each is part of, and how many FLOPs it takes.

``coverage``, the FLOP counter and ``MATMUL_OPS`` all read this. A formula takes the arguments that
it needs by their names in the schema, with a shape for each tensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_ext._library import ops

Shape = Sequence[int]


@dataclass(frozen=True)
class Operator:
    op: Any
    kind: str
    formula: Callable[..., int]
    is_backward: bool = False
    #: A dispatch mode sees only the operators that it calls.
    is_composite: bool = False

    def flops(self, /, *args: Any, **kwargs: Any) -> int:
        names = (argument.name for argument in self.op._schema.arguments)
        return self.formula(**dict(zip(names, args, strict=False)), **kwargs)


def _gemm(a: Shape, b: Shape, **_: Any) -> int:
    """2 * M * N * K, as PyTorch counts, whatever the epilogue."""
    return 2 * math.prod((*torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:], b[-1]))


def _grouped_gemm(a: Shape, b: Shape, **_: Any) -> int:
    """As if the groups covered all of T, since only the device knows them."""
    return 2 * math.prod(a) * b[-1]


def _scaled_gemm(a: Shape, b: Shape, offsets: Shape | None, **_: Any) -> int:
    """Quantised operands count with their padding."""
    return _gemm(a, b) if offsets is None else _grouped_gemm(a, b)


def _linear(input: Shape, weight: Shape, **_: Any) -> int:
    return 2 * math.prod(input[:-1]) * math.prod(weight)


def _mlp(input: Shape, up: Shape, down: Shape, gate: Shape | None = None, **_: Any) -> int:
    return sum(_linear(input, weight) for weight in (up, down, gate) if weight is not None)


def _projections(input: Shape, weight0: Shape, weight1: Shape, weight2: Shape, **_: Any) -> int:
    return sum(_linear(input, x) for x in (weight0, weight1, weight2) if x is not None)


def _factors(given: dict[str, Any]) -> list[Shape]:
    """Each adapter's a and b."""
    return [x for name, x in given.items() if name.startswith(("lora_a", "lora_b")) and x]


def _thin_products(input: Shape, **given: Any) -> int:
    """Both products of each adapter count here, and none in its layer's."""
    return sum(_linear(input, factor) for factor in _factors(given))


def _thin_gradients(
    grads: Sequence[Shape], ranks: Shape, b_dtype: torch.dtype | None, wants_thin: bool, **_: Any
) -> int:
    each = sum(2 * math.prod(grad) * rank for grad, rank in zip(grads, ranks, strict=True))
    return ((b_dtype is not None) + wants_thin) * each


def _with_adapters(formula: Callable[..., int]) -> Callable[..., int]:
    return lambda **given: formula(**given) + _thin_products(**given)


def _sum_of_layers(grads: Sequence[Shape], weights: Sequence[Shape], **_: Any) -> int:
    return sum(map(_linear, grads, weights))


def _mlp_hidden_forward(input: Shape, up: Shape, gate: Shape | None, **_: Any) -> int:
    return _linear(input, up) * (1 if gate is None else 2)


def _mlp_hidden_backward(
    grad: Shape,
    down: Shape,
    term_weight: Shape | None = None,
    hidden_grad: Shape | None = None,
    **_: Any,
) -> int:
    return 0 if hidden_grad else sum(_linear(grad, each) for each in (down, term_weight) if each)


def _mlp_input_backward(grads: Shape, up: Shape, **_: Any) -> int:
    return _linear(grads, up)


def _loss_forward(input: Shape, weight: Shape, wanted: Sequence[bool] | None, **_: Any) -> int:
    """It also computes the input's gradient, if that is wanted. The profiler does not say."""
    return _linear(input, weight) * (2 if wanted and wanted[0] else 1)


def _loss_backward(input: Shape, weight: Shape, weight_dtype: torch.dtype | None, **_: Any) -> int:
    """All of the weight's product counts here, and no chunk that is computed again."""
    return 0 if weight_dtype is None else _linear(input, weight)


def _experts(slots: Shape, weight: Shape) -> int:
    """Of every slot through one layer of experts, another rank's slots included."""
    return 2 * math.prod(slots) * math.prod(weight[1:])


def _moe(expert_ids: Shape, up: Shape, down: Shape, **_: Any) -> int:
    return _experts(expert_ids, up) + _experts(expert_ids, down)


def _expert_adapters(expert_ids: Shape, **given: Any) -> int:
    return sum(_experts(expert_ids, factor) for factor in _factors(given))


def _lora_moe(**given: Any) -> int:
    return _moe(**given) + _expert_adapters(**given)


def _lora_moe_backward(input_dtype: torch.dtype | None, **given: Any) -> int:
    first = 0 if input_dtype else _experts(given["expert_ids"], given["up"])
    return _moe(**given) - first + 2 * _expert_adapters(**given)


def _moe_down_backward(
    expert_ids: Shape,
    down: Shape,
    wants_pre_activations: bool,
    wants_weights: bool,
    down_dtype: torch.dtype | None,
    **_: Any,
) -> int:
    products = (wants_pre_activations or wants_weights) + (down_dtype is not None)
    return products * _experts(expert_ids, down)


def _moe_up_backward(
    grad: Shape, up: Shape, input_dtype: torch.dtype | None, up_dtype: torch.dtype | None, **_: Any
) -> int:
    return ((input_dtype is not None) + (up_dtype is not None)) * _experts(grad[:1], up)


def _forms(kind: str, formula: Callable[..., int]) -> list[Operator]:
    names = (f"_{kind}{form}" for form in ("", "_out", "_with_pre_activation"))
    return [Operator(getattr(ops, name).default, kind, formula) for name in names]


# Compiled code calls a block's ``_forward`` operator directly.
OPERATORS = (
    *_forms("gemm", _gemm),
    *_forms("grouped_gemm", _grouped_gemm),
    *_forms("scaled_gemm", _scaled_gemm),
    Operator(ops._fp8_linear.default, "fp8_linear", _linear, is_composite=True),
    Operator(ops._shared_scales_gemm.default, "scaled_gemm", _scaled_gemm, is_backward=True),
    Operator(ops._fp8_hidden_layer.default, "scaled_gemm", _linear),
    Operator(ops._joined_projections.default, "projections", _projections),
    Operator(ops._sum_of_layers.default, "projections", _sum_of_layers, is_backward=True),
    # These may draw a mask, so a selective checkpoint must run them again.
    Operator(ops._lora_linear.default, "lora", _with_adapters(_linear)),
    Operator(ops._lora_mlp.default, "lora", _with_adapters(_mlp)),
    Operator(ops._thin_products.default, "lora", _thin_products),
    Operator(ops._thin_gradients.default, "lora", _thin_gradients, is_backward=True),
    Operator(ops._adapted_layer.default, "adapted", _linear),
    Operator(ops._mlp_hidden_forward.default, "adapted", _mlp_hidden_forward),
    Operator(ops.mlp.default, "mlp", _mlp),
    Operator(ops._normed_mlp.default, "normed_mlp", _mlp, is_composite=True),
    Operator(ops._mlp_forward.default, "mlp", _mlp),
    Operator(ops._mlp_hidden_backward.default, "mlp", _mlp_hidden_backward, is_backward=True),
    Operator(ops._mlp_input_backward.default, "mlp", _mlp_input_backward, is_backward=True),
    Operator(ops.moe.default, "moe", _moe),
    Operator(ops._moe_forward.default, "moe", _moe),
    Operator(ops._lora_moe.default, "moe", _lora_moe),
    Operator(ops._lora_moe_forward.default, "moe", _lora_moe),
    Operator(ops._lora_moe_backward.default, "moe", _lora_moe_backward, is_backward=True),
    Operator(ops._moe_down_backward.default, "moe", _moe_down_backward, is_backward=True),
    Operator(ops._moe_up_backward.default, "moe", _moe_up_backward, is_backward=True),
    Operator(ops.linear_cross_entropy.default, "loss", _linear),
    Operator(ops._linear_cross_entropy_forward.default, "loss", _loss_forward),
    Operator(ops._linear_cross_entropy_backward.default, "loss", _loss_backward, is_backward=True),
    Operator(ops.linear_logprobs.default, "loss", _linear),
    Operator(ops._linear_logprobs_forward.default, "loss", _loss_forward),
    Operator(ops._linear_logprobs_backward.default, "loss", _loss_backward, is_backward=True),
)
#: By the names that the profiler records.
FORWARD_OPERATORS = {each.op.name(): each for each in OPERATORS if not each.is_backward}


def _functional(*kinds: str) -> tuple[Any, ...]:
    forward = (each.op for each in FORWARD_OPERATORS.values() if each.kind in kinds)
    return tuple(op for op in forward if not op._schema.is_mutable)


GEMM_OPS = _functional("gemm")
GROUPED_OPS = _functional("grouped_gemm")
SCALED_OPS = _functional("scaled_gemm")
#: What a selective checkpointing policy sees in place of ``aten.mm`` and ``aten.addmm``.
MATMUL_OPS = (
    *GEMM_OPS,
    *GROUPED_OPS,
    *SCALED_OPS,
    *_functional("projections", "adapted", "mlp", "moe"),
)
