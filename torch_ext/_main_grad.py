"""A linear layer whose weight gradient is added straight into ``weight.main_grad``."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._products import gemm, linear


def _main_grad_of(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape:
        found = f"shape {list(main_grad.shape)}" if isinstance(main_grad, Tensor) else main_grad
        raise RuntimeError(
            "fuse_wgrad_accumulation: expected weight.main_grad to be a tensor of shape "
            f"{list(weight.shape)}, got {found}"
        )
    return main_grad


class _AccumulateWeightGradient(torch.autograd.Function):
    """Passes the layer's output through, to see its gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        # Else the result would count as a view, which may not be changed in place.
        ctx.mark_dirty(output)
        ctx.save_for_backward(input)
        # Saved-tensor hooks would return another object, without the attributes.
        ctx.weight = weight
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (input,), weight = ctx.saved_tensors, ctx.weight
        main_grad = _main_grad_of(weight)
        rows = grad.shape[:-1].numel()
        with torch.no_grad():
            dy, x = grad.reshape(rows, grad.shape[-1]), input.reshape(rows, input.shape[-1])
            gemm(dy.T, x, main_grad, out=main_grad)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return grad, None, None
        # Megatron's hooks expect a gradient, and skip it when this flag is set.
        weight.grad_added_to_main_grad = True
        return grad, None, torch.zeros_like(weight)


def linear_into_main_grad(
    input: Tensor, weight: Tensor, bias: Tensor | None, split_k: int | None
) -> Tensor:
    device = input.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if autocasts and input.dtype != torch.float64:
        input = input.to(torch.get_autocast_dtype(device))
    output = linear(input, weight.detach(), bias, split_k=split_k)
    result: Tensor = _AccumulateWeightGradient.apply(output, input.detach(), weight)
    return result
