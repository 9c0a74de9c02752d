"""Whole blocks of a model: the output layer with its loss, the MLP, and the mixture of experts."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from torch_ext._library import ops
from torch_ext._ops.products import Activation, Precision, check_precision


def input_takes_scale(scale: float, dtype: torch.dtype) -> bool:
    """Whether a scale of the logits may move to the loss's input.

    A far one could overflow or flush what the logits do not. In fp16 any could: even one below 1
    flushes small inputs, and their gradient is rounded before it shrinks.
    """
    return scale == 1 if dtype == torch.float16 else 1 / 256 <= abs(scale) <= 256


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Computes ``F.cross_entropy(F.linear(input, weight, bias).float(), target)``.

    The loss is fp32 (fp64 for fp64). Logits take at most 2 GiB, however many tokens there are.

    Args:
        input: ``[..., H]``.
        weight: ``[V, H]``, of the dtype of ``input``.
        target: ``[...]``, class indices of int64 or int32.
        bias: ``[V]``, of that dtype or ``torch.float32``.
        reduction: ``"none"`` gives a loss of the shape of ``target``.
        ignore_index: a target that adds nothing to the loss, and does not count for the mean.
        label_smoothing: from 0 to 1, as in PyTorch.
        softcap: first replaces a logit z by ``softcap * tanh(z / softcap)``.
    """
    loss: Tensor = ops.linear_cross_entropy.default(
        input,
        weight,
        target,
        bias,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
    )
    return loss


class Logprobs(NamedTuple):
    """What :func:`linear_logprobs` gives. Each tensor has the target's shape."""

    logprobs: Tensor
    entropy: Tensor | None = None
    is_top1: Tensor | None = None
    mean_logit: Tensor | None = None


# So that torch.export can save a program that returns one.
_register_namedtuple(Logprobs, serialized_type_name="torch_ext.Logprobs")


def linear_logprobs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    statistics: bool = False,
) -> Logprobs:
    """The log-probability of each target under ``softmax(F.linear(input, weight, bias))``.

    The other arguments and the types are those of :func:`linear_cross_entropy`. An ignored token
    gives 0 or False, and its row of ``input`` may hold anything.

    Args:
        temperature: divides the logits, after their cap.
        statistics: also gives the entropy, whether the target is the ``argmax``, and the mean of
            the logits. Of those, only the entropy is differentiable.
    """
    results = ops.linear_logprobs.default(
        input,
        weight,
        target,
        bias,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        statistics=statistics,
    )
    return Logprobs(*results)


def mlp(
    input: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    gate: Tensor | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "silu",
    residual: Tensor | None = None,
    precision: Precision | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """Computes ``down(activation(gate(input)) * up(input)) + residual``.

    Without ``gate`` it is ``down(activation(up(input))) + residual``. For the backward pass it
    keeps the pre-activations, and the input if ``up`` or ``gate`` learns.

    Args:
        input: ``[..., H]``.
        up: ``[I, H]``, as in ``nn.Linear``, of the dtype of ``input``.
        down: ``[N, I]``.
        gate: like ``up``.
        up_bias: ``[I]``, of that dtype or ``torch.float32``.
        gate_bias: like ``up_bias``.
        down_bias: ``[N]``.
        activation: any of those of :func:`gemm`.
        residual: broadcasts to ``[..., N]``. If it is fp32, so is the result.
        precision: ``"fp8"`` runs every product in FP8, as in :func:`linear`.
        limit: first clamps the gate's values to at most this, and those of ``up`` to within it.
        up_offset: is then added to the values of ``up``.
    """
    check_precision("mlp", precision)
    result: Tensor = ops.mlp.default(
        input,
        up,
        down,
        gate=gate,
        up_bias=up_bias,
        gate_bias=gate_bias,
        down_bias=down_bias,
        activation=activation,
        residual=residual,
        precision=precision,
        limit=limit,
        up_offset=up_offset,
    )
    return result


def moe(
    input: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: Activation = "silu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    precision: Precision | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """Computes, for each token, the weighted sum of the gated MLPs of its experts.

    No token is dropped. For the backward pass it keeps the routing, the pre-activations, and the
    input if ``up`` learns.

    Args:
        input: ``[..., H]``.
        expert_ids: ``[..., k]``, of int64 or int32. An id below 0, or of E and above, marks a slot
            that another rank serves: it adds nothing, and gets zero gradient.
        expert_weights: ``[..., k]``, of any floating dtype; fp64 only beside fp64.
        up: ``[E, 2 * I, H]``, the gate's half first, of the dtype of ``input``.
        down: ``[E, H, I]``.
        activation: any of those of :func:`gemm`.
        up_bias: ``[E, 2 * I]``, of that dtype or ``torch.float32``.
        down_bias: ``[E, H]``.
        precision: ``"fp8"`` runs every product in FP8, as in :func:`linear`.
        limit: as in :func:`mlp`.
        up_offset: as in :func:`mlp`.
        interleaved: the gate has the even rows of ``up`` and ``up_bias``, and not the first half.
    """
    check_precision("moe", precision)
    result: Tensor = ops.moe.default(
        input,
        expert_ids,
        expert_weights,
        up,
        down,
        activation=activation,
        up_bias=up_bias,
        down_bias=down_bias,
        precision=precision,
        limit=limit,
        up_offset=up_offset,
        interleaved=interleaved,
    )
    return result
