"""grouped_gemm as our bare product, and an epilogue in PyTorch's own operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext._integrations.functorch.batching import one_by_one
from torch_ext._integrations.functorch.products import with_epilogue
from torch_ext._library import ops


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, b: Tensor, offsets: Tensor) -> Any:
        return ops._grouped_gemm(a, b, None, None, None, None, 1.0, 1.0, None, None, offsets)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, offsets = ctx.saved_tensors
        of_a = of_b = None
        if grad is not None and ctx.needs_input_grad[0]:
            cuts_rows = b.dim() == 3
            of_a = _product(grad, b.mT, offsets) if cuts_rows else _product(b, grad.mT, offsets).mT
        if grad is not None and ctx.needs_input_grad[1]:
            of_b = _product(a.mT, grad, offsets)
        return of_a, of_b, None

    @staticmethod
    def jvp(ctx: Any, of_a: Tensor | None, of_b: Tensor | None, _: None) -> Any:
        a, b, offsets = ctx.saved_tensors
        pairs = [(of_a, b), (a, of_b)]
        return sum(_product(x, y, offsets) for x, y in pairs if x is not None and y is not None)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        return one_by_one(_product, info.batch_size, in_dims, args)


def _product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    result: Tensor = _Product.apply(a, b, offsets)
    return result


def _biased(total: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Also keeps a gradient that is outside the groups from alpha and the bias."""
    if total.dim() == 3:
        is_inside = (offsets[1:] > offsets[:-1])[:, None, None]
        return torch.where(is_inside, total if bias is None else total + bias[:, None], 0)
    rows = total.shape[0]
    if bias is not None:
        total = total + ops._segment_expand(bias, offsets, None, rows, 0, False, None)
    row = torch.arange(rows, device=total.device)[:, None]
    return torch.where((offsets[0] <= row) & (row < offsets[-1]), total, 0)


def grouped_gemm_with_pre_activation(*arguments: Any) -> tuple[Tensor, Tensor]:
    *epilogue, offsets = arguments
    multiply, add_bias = partial(_product, offsets=offsets), partial(_biased, offsets=offsets)
    result, total = with_epilogue(multiply, add_bias, *epilogue)
    return result, total.to(result.dtype)


def grouped_gemm(*arguments: Any) -> Tensor:
    return grouped_gemm_with_pre_activation(*arguments)[0]
