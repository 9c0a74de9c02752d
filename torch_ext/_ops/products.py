"""Matrix products and the split-K reduction."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._library import ops

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "relu2"]
Precision = Literal["fp8"]
#: The matchers work out from these what to look for.
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu2": lambda x: x.relu().square(),
}

_NUMBERS = (int, float)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# The private operators take each factor as a tensor and a number, which spares overload resolution.
_gemm, _linear, _splitk_reduce = (
    ops._gemm_autocast.default,
    ops._linear.default,
    ops._splitk_reduce.default,
)


def check_precision(function: str, precision: object) -> None:
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise ValueError(f"{function}: expected precision to be None or 'fp8', got {precision!r}")


def _check_lora(lora: object) -> None:
    is_sequence = isinstance(lora, tuple | list)
    given = [*lora] if isinstance(lora, tuple | list) else [lora]
    kinds: Any = (Tensor, Tensor, (*_NUMBERS, torch.SymFloat))
    if len(given) != len(kinds) or not all(
        isinstance(*each) for each in zip(given, kinds, strict=True)
    ):
        names = ", ".join(type(each).__name__ for each in given)
        raise TypeError(
            "linear: expected lora to be (a, b, scale), two tensors and a number, got "
            + (f"({names})" if is_sequence else names)
        )


def _means_fp8(a: Tensor, a_scale: Tensor | None, b_scale: Tensor | None) -> bool:
    return getattr(a, "dtype", None) in _FP8 or a_scale is not None or b_scale is not None


def _scaled_gemm(*arguments: object, out: Tensor | None) -> Tensor:
    """Takes the arguments of ``_gemm``, then the scales and the offsets."""
    if out is None:
        result: Tensor = ops._scaled_gemm.default(*arguments, False)
        return result
    ops._scaled_gemm_into.default(*arguments, False, out)
    return out


def _factors(
    alpha: float | Tensor, beta: float | Tensor
) -> tuple[Tensor | None, Tensor | None, float, float]:
    # Asking for Tensor goes through its metaclass, which costs the host more.
    if isinstance(alpha, _NUMBERS) and isinstance(beta, _NUMBERS):
        return None, None, alpha, beta
    alpha_tensor, alpha = (alpha, 1.0) if isinstance(alpha, Tensor) else (None, alpha)
    beta_tensor, beta = (beta, 1.0) if isinstance(beta, Tensor) else (None, beta)
    return alpha_tensor, beta_tensor, alpha, beta


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float | Tensor = 1,
    beta: float | Tensor = 1,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes ``activation(alpha * a @ b + beta * c + bias)``.

    The arithmetic is fp32 (fp64 for fp64), and the result is rounded once.

    Args:
        a: ``[..., M, K]``, with any strides. Batch dimensions broadcast.
        b: ``[..., K, N]``, of the dtype of ``a``.
        c: broadcasts to the result. It is not read when ``beta`` is 0.
        alpha: a number or a one-element tensor, which the kernel reads without synchronising.
            At 0 the product is left out.
        beta: like ``alpha``.
        bias: ``[N]``.
        activation: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"silu"``, ``"quick_gelu"`` for
            ``x * sigmoid(1.702 * x)``, or ``"relu2"`` for the square of ReLU.
        out_dtype: the operands' dtype or ``torch.float32``, as for ``c`` and ``bias``.
        split_k: how many slices K is cut into; ``None`` lets the planner choose. With a number,
            a row of the result does not depend on M or on the other rows, bit for bit.
        a_scale: multiplies an ``a`` of ``float8_e4m3fn`` or ``float8_e5m2``. It is fp32, with one
            element, one for each row, ``[..., M, 1]``, or one for 128 values of a row,
            ``[..., M, ceil(K / 128)]``. ``b`` is then of either FP8 type too. The result is bf16 by
            default, and it, ``c`` and ``bias`` may each be fp16, bf16 or fp32.
        b_scale: likewise: one element, ``[..., 1, N]``, or ``[..., ceil(K / 128), ceil(N / 128)]``.
        out: receives the result. It may be ``c``, and must not overlap another input.
    """
    arguments = (a, b, c, bias, *_factors(alpha, beta), out_dtype, split_k, activation)
    if _means_fp8(a, a_scale, b_scale):
        return _scaled_gemm(*arguments, a_scale, b_scale, None, out=out)
    if out is None:
        result: Tensor = _gemm(*arguments)
        return result
    ops._gemm_into.default(*arguments, out)
    return out


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    alpha: float | Tensor = 1,
    beta: float | Tensor = 1,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    precision: Precision | None = None,
    lora: tuple[Tensor, Tensor, float] | None = None,
) -> Tensor:
    """Computes ``activation(alpha * input @ weight.T + beta * residual + bias)``.

    ``input`` is ``[..., K]`` and ``weight`` is ``[N, K]``. The rest is as in :func:`gemm`, with
    ``residual`` for ``c``. As in PyTorch, a ``weight`` of ``[K]`` gives ``[...]``, and ``bias``
    broadcasts to the result; beside a residual, it may vary only along N.

    With ``precision="fp8"``, this product and the two of the backward pass run in FP8. Their
    operands are quantised from their current values, and no type changes.

    ``lora`` is ``(a, b, scale)``, and adds ``scale * input @ a.T @ b.T`` before the activation.
    ``a`` is ``[r, K]`` and ``b`` is ``[N, r]``, in the operands' dtype or ``torch.float32``.
    """
    if precision is not None:
        check_precision("linear", precision)
    layer = (input, weight, residual, bias, *_factors(alpha, beta), out_dtype, split_k, activation)
    if lora is not None:
        _check_lora(lora)
        adapted: Tensor = ops._lora_linear.default(*layer, *lora, precision=precision)
        return adapted
    result: Tensor = (_linear if precision is None else ops._fp8_linear.default)(*layer)
    return result


def plain_linear(input: Tensor, weight: Tensor, bias: Tensor | None, split_k: int | None) -> Tensor:
    """:func:`linear` without the host's time for the other arguments."""
    result: Tensor = _linear(input, weight, None, bias, None, None, 1.0, 1.0, None, split_k, None)
    return result


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    offsets: Tensor,
    alpha: float | Tensor = 1,
    beta: float | Tensor = 1,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes :func:`gemm` for each of G groups, which cut an axis of length T.

    With ``a`` ``[T, K]`` and ``b`` ``[G, K, N]``, the groups cut the rows, and the result is
    ``[T, N]``. With ``a`` ``[M, T]`` and ``b`` ``[T, N]``, they cut the sum, as in a weight's
    gradient, and the result is ``[G, M, N]``.

    ``offsets`` has G + 1 entries, int32 or int64, that do not decrease and lie from 0 to T. Group
    g runs from ``offsets[g]`` to ``offsets[g + 1]``. ``bias`` is ``[G, N]``. A row in no group,
    and an empty group, count as a product of 0 without bias. The rest is as in :func:`gemm`.

    In fp64, and on GPUs other than Hopper, the host reads ``offsets``, which synchronises.
    """
    leading = (a, b, c, bias, *_factors(alpha, beta), out_dtype)
    if _means_fp8(a, a_scale, b_scale):
        if not isinstance(offsets, Tensor):
            raise TypeError(f"grouped_gemm: expected offsets to be a tensor, got {offsets!r}")
        return _scaled_gemm(*leading, None, activation, a_scale, b_scale, offsets, out=out)
    arguments = (*leading, activation, offsets)
    if out is None:
        result: Tensor = ops._grouped_gemm_autocast.default(*arguments)
        return result
    ops._grouped_gemm_into.default(*arguments, out)
    return out


def splitk_reduce(
    partials: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float | Tensor = 1,
    beta: float | Tensor = 1,
    dim: int = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes ``alpha * partials.sum(dim) + beta * c`` in a fixed order, rounding once.

    ``partials``, ``c`` and the result may each have any floating dtype. The rest is as in
    :func:`gemm`.
    """
    arguments = (partials, c, *_factors(alpha, beta), dim, out_dtype)
    if out is None:
        result: Tensor = _splitk_reduce(*arguments)
        return result
    ops._splitk_reduce_into.default(*arguments, out)
    return out
