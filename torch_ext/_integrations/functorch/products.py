"""gemm and splitk_reduce in PyTorch's own operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext._integrations.functorch.batching import one_by_one
from torch_ext._library import ops
from torch_ext._ops.products import ACTIVATIONS, Activation


def _scaled(x: Tensor, tensor: Tensor | None, number: float) -> Tensor:
    if tensor is None:
        return x if number == 1 else x * number if number != 0 else torch.zeros_like(x)
    factor = tensor.reshape(()).to(x.dtype)
    # At 0 a NaN is left out, and the factor still gets its gradient from the rest.
    return factor * torch.where((factor == 0) & ~x.isfinite(), 0, x)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _activated(x: Tensor, activation: Activation | None) -> Tensor:
    if activation not in ("gelu", "gelu_tanh", "silu"):
        return ACTIVATIONS[activation](x) if activation else x
    # Far from 0 each is ReLU, and PyTorch's own derivatives of them would overflow.
    is_far = x.abs() > 1000
    return torch.where(is_far, x * (x > 0), ACTIVATIONS[activation](torch.where(is_far, 0, x)))


def autocast(op: Any, a: Tensor, b: Tensor, c: Any, bias: Any, *rest: Any) -> Any:
    """A transform comes before autocast, and would skip it."""
    device = a.device.type
    if not a.is_meta and torch.is_autocast_enabled(device):

        def cast(x: Any, *kept: torch.dtype) -> Any:
            stays = x is None or not x.is_floating_point() or x.dtype in (torch.float64, *kept)
            return x if stays else x.to(torch.get_autocast_dtype(device))

        a, b, c, bias = cast(a), cast(b), cast(c, torch.float32), cast(bias, torch.float32)
    return op.decompose(a, b, c, bias, *rest)


class _KernelBits(torch.autograd.Function):
    """The kernel's result, with the derivatives of the formula for it."""

    @staticmethod
    def forward(formula: Tensor, *arguments: Any) -> Any:
        return ops._gemm.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.arguments = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.arguments

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor | None) -> Tensor:
        return tangent

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        formula, a, b, *rest = args
        if None in in_dims[:2] or any(dim is not None for dim in in_dims[2:]) or a.dim() <= b.dim():
            return one_by_one(_KernelBits.apply, info.batch_size, in_dims, args)
        formula, a = formula.movedim(in_dims[0], 0), a.movedim(in_dims[1], 0)
        return _KernelBits.apply(formula, a, b, *rest), 0


def with_epilogue(
    multiply: Callable[[Tensor, Tensor], Tensor],
    add_bias: Callable[[Tensor, Tensor | None], Tensor],
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    activation: Activation | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activation, which is not yet rounded."""
    # A 16-bit product could overflow before it is scaled or activated, and is too coarse for fp32.
    widens = out_dtype == torch.float32 or alpha_tensor is not None or alpha != 1 or activation
    total = multiply(_wide(a), _wide(b)) if widens else _wide(multiply(a, b))
    total = add_bias(_scaled(total, alpha_tensor, alpha), bias)
    if c is not None:
        total = total + _scaled(_wide(c), beta_tensor, beta)
    return _activated(total, activation).to(out_dtype or a.dtype), total


def _biased(total: Tensor, bias: Tensor | None) -> Tensor:
    return total if bias is None else total + bias


def _gemm_and_pre_activation(*arguments: Any) -> tuple[Tensor, Tensor]:
    *leading, split_k, activation = arguments
    without_split_k = [*leading, activation]
    result, total = with_epilogue(torch.matmul, _biased, *without_split_k)
    if split_k is not None:
        result = _KernelBits.apply(result, *arguments)
    return result, total


def gemm(*arguments: Any) -> Tensor:
    return _gemm_and_pre_activation(*arguments)[0]


def gemm_with_pre_activation(*arguments: Any) -> tuple[Tensor, Tensor]:
    result, pre_activation = _gemm_and_pre_activation(*arguments)
    return result, pre_activation.to(result.dtype)


def splitk_reduce(
    partials: Tensor,
    c: Tensor | None,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    dim: int,
    out_dtype: torch.dtype | None,
) -> Tensor:
    result = _scaled(_wide(partials).sum(dim), alpha_tensor, alpha)
    if c is not None:
        result = result + _scaled(_wide(c), beta_tensor, beta)
    return result.to(out_dtype or partials.dtype)
