"""``torch.nn.functional.linear_cross_entropy`` of later versions of PyTorch."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops import blocks
from torch_ext._ops.devices import product_dtype
from torch_ext._ops.products import linear

_NAME = "linear_cross_entropy"


def _check(input: Tensor, linear_weight: Tensor, bias: Tensor | None, options: Any) -> None:
    if options is not None:
        raise ValueError(f"{_NAME}: expected options to be None, got {options!r}")
    if input.dim() not in (1, 2):
        raise RuntimeError(
            f"{_NAME}: expected input of shape [N, in_features] or [in_features], "
            f"got {list(input.shape)}"
        )
    if linear_weight.dim() < 2 or (linear_weight.dim() > 2 and input.dim() == 1):
        raise RuntimeError(
            f"{_NAME}: expected linear_weight of shape [C, in_features], or with more dimensions "
            f"beside a batch, got {list(linear_weight.shape)}"
        )
    if bias is not None and bias.shape != linear_weight.shape[:-1]:
        raise RuntimeError(
            f"{_NAME}: expected linear_bias of shape {list(linear_weight.shape[:-1])}, "
            f"got {list(bias.shape)}"
        )


def _weighted(
    input: Tensor,
    matrix: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """Each token's loss under the class weights, and the weight of its target."""
    if weight.shape != matrix.shape[:1] or (weight.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{_NAME}: expected weight of shape [{len(matrix)}] without a gradient, "
            f"got {list(weight.shape)} with requires_grad={weight.requires_grad}"
        )
    losses = blocks.linear_cross_entropy(
        input, matrix, target, bias, reduction="none", ignore_index=ignore_index
    )
    is_ignored, weight = target == ignore_index, weight.to(losses.dtype)
    classes = target.masked_fill(is_ignored, 0)
    own = weight[classes].masked_fill(is_ignored, 0)
    if smoothing == 0:
        return own * losses, own
    # Another class's loss is the target's plus the difference of their logits, which is linear.
    wide, share = losses.dtype, weight / len(weight)
    narrow = product_dtype(matrix)
    with torch.autocast(input.device.type, enabled=False):
        rows = input.to(narrow).to(wide).masked_fill(is_ignored.unsqueeze(-1), 0)
        vectors = F.embedding(classes, matrix).to(narrow).to(wide) * share.sum()
        # A power of two brings the weights into the range of fp16, and rounds none.
        unit = weight.abs().amax().clamp_min(torch.finfo(wide).tiny).log2().ceil().exp2()
        mean = linear((weight / unit).to(narrow), matrix.to(narrow).T, out_dtype=wide)
        mean = mean * (unit / len(weight))
        gaps = (rows * (vectors - mean)).sum(-1)
        if bias is not None:
            gaps = gaps + bias[classes] * share.sum() - (share * bias).sum()
    smooth = (losses * share.sum() + gaps).masked_fill(is_ignored, 0)
    return (1 - smoothing) * own * losses + smoothing * smooth, own


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: None = None,
) -> Tensor:
    """``F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, weight, ...)``.

    ``weight`` has the class weights. Class indices take the fused loss. Targets that are
    probabilities, and a ``linear_weight`` of more than two dimensions, take that formula.
    """
    _check(input, linear_weight, linear_bias, options)
    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    if target.is_floating_point() and ignore_index is not None:
        raise RuntimeError(
            f"{_NAME}: expected no ignore_index beside probabilities, got {ignore_index}"
        )
    ignored = -100 if ignore_index is None else ignore_index
    shared: dict[str, Any] = {"reduction": reduction, "ignore_index": ignored}
    if target.is_floating_point() or linear_weight.dim() > 2:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = linear(input, linear_weight.flatten(0, -2), bias).view(shape)
        return F.cross_entropy(logits, target, weight, **shared, label_smoothing=label_smoothing)
    target = target.long() if target.dtype == torch.uint8 else target
    if weight is None:
        loss = blocks.linear_cross_entropy(
            input, linear_weight, target, linear_bias, **shared, label_smoothing=label_smoothing
        )
    else:
        if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
            raise RuntimeError(
                f"{_NAME}: expected reduction to be 'mean', 'sum' or 'none' and label_smoothing "
                f"from 0 to 1, got {reduction!r} and {label_smoothing}"
            )
        loss, weights = _weighted(
            input, linear_weight, target, linear_bias, weight, ignored, label_smoothing
        )
        loss = loss if reduction == "none" else loss.sum()
        loss = loss / weights.sum() if reduction == "mean" else loss
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)
