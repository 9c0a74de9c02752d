"""Transformers' experts with any gate and layout, as two grouped products over sorted slots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._library import ops
from torch_ext._ops.products import grouped_gemm
from torch_ext._ops.reductions import segment_reduce


class Weights(NamedTuple):
    """As the module stores them."""

    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None


def weights_of(experts: Any, read: Callable[[Any, str], Tensor] = getattr) -> Weights:
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    biases = (
        (getattr(experts, up + "_bias"), experts.down_proj_bias)
        if experts.has_bias
        else (None, None)
    )
    return Weights(read(experts, up), read(experts, "down_proj"), *biases)


def sorted_experts(
    experts: Any, weights: Weights, input: Tensor, ids: Tensor, scores: Tensor, dtype: torch.dtype
) -> Tensor:
    """``input`` is ``[T, H]``, and ``ids`` and ``scores`` are ``[T, k]``."""
    count, (tokens, k), device = weights.up.shape[0], ids.shape, ids.device
    # The slots that another rank serves sort past the last group.
    is_foreign = (ids < 0) | (ids >= count)
    sorted_ids, slots = ids.masked_fill(is_foreign, count).flatten().int().sort(stable=True)
    bounds = torch.arange(count + 1, dtype=torch.int32, device=device)
    offsets = torch.searchsorted(sorted_ids, bounds)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight if experts.is_transposed else weight.mT
        return grouped_gemm(rows, weight, offsets=offsets, bias=bias)

    # Unlike index_select, its gradient takes no atomics.
    rows = project(ops._take_rows.default(input, slots // k, 0), weights.up, weights.up_bias)
    hidden = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    # A gate may compute in fp32.
    rows = project(hidden.to(rows.dtype), weights.down, weights.down_bias)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, sorted_ids.clamp(max=count - 1).long())
    scores = scores.to(torch.promote_types(rows.dtype, torch.float32)).masked_fill(is_foreign, 0)
    return segment_reduce(
        rows,
        offsets=torch.arange(tokens + 1, device=device) * k,
        index=slots.argsort(),
        weights=scores.flatten(),
        out_dtype=dtype,
    )
