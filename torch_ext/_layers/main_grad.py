"""A linear layer whose weight gradient is added straight into ``weight.main_grad``."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.products import gemm, plain_linear


def _main_grad_of(weight: Tensor) -> Tensor:
    # Megatron's FSDP allocates the buffer only when it is asked for, and then reads the attribute.
    if hasattr(weight, "get_main_grad"):
        weight.main_grad = weight.get_main_grad()  # type: ignore[attr-defined]
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape:
        found = f"shape {list(main_grad.shape)}" if isinstance(main_grad, Tensor) else main_grad
        raise RuntimeError(
            "fuse_wgrad_accumulation: expected weight.main_grad to be a tensor of shape "
            f"{list(weight.shape)}, got {found}"
        )
    return main_grad


class _Accumulate(torch.autograd.Function):
    """Stands in for the layer's output, to get its gradient. As a node that leads to the weight
    alone, it does not run when only other gradients are asked for."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        # Saved-tensor hooks would return another object, without the attributes.
        ctx.weight = weight
        return input.new_empty(()).expand(*input.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (input,), weight = ctx.saved_tensors, ctx.weight
        main_grad = _main_grad_of(weight)
        rows = grad.shape[:-1].numel()
        dy, x = grad.reshape(rows, grad.shape[-1]), input.reshape(rows, input.shape[-1])
        overwrites = getattr(weight, "overwrite_main_grad", False)
        gemm(dy.T, x, None if overwrites else main_grad, out=main_grad)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None, None
        # Megatron's hooks expect a gradient, and skip it when this flag is set.
        weight.grad_added_to_main_grad = True
        return None, torch.zeros_like(weight)


class _ShareGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, stand_in: Tensor) -> Tensor:
        # Else the result would count as a view, which may not be changed in place.
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():
            raise RuntimeError("fuse_wgrad_accumulation does not support create_graph=True")
        return grad, grad


def linear_into_main_grad(
    input: Tensor, weight: Tensor, bias: Tensor | None, split_k: int | None
) -> Tensor:
    device = input.device.type
    autocasts = not input.is_meta and torch.is_autocast_enabled(device)
    if autocasts and input.dtype != torch.float64:
        input = input.to(torch.get_autocast_dtype(device))
    output = plain_linear(input, weight.detach(), bias, split_k)
    result: Tensor = _ShareGradient.apply(output, _Accumulate.apply(input.detach(), weight))
    return result
