"""One call of Transformers' experts: as one ``moe`` if nothing could tell, or else step by step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._layers.precision import OFF_HOPPER, SPECIAL, takes_fp8, wants_fp8, warn_not_fp8
from torch_ext._library import ops
from torch_ext._ops.blas import is_plain
from torch_ext._ops.blocks import moe
from torch_ext._ops.devices import can, product_dtype
from torch_ext._swap.expert_adapters import adapters_of, without_adapter
from torch_ext._swap.experts_choice import (
    NAME,
    PREVIOUS,
    can_select,
    dispatcher_of,
    previous_of,
    yields_on,
)
from torch_ext._swap.gate import GROUPED, Gate, gate_of
from torch_ext._swap.obstacles import UNUSUAL_TENSOR, Obstacle, report
from torch_ext._swap.sorted_experts import sorted_experts, weights_of

_CONVERT = "tx.nn.convert(model)"


def _gate_of(experts: Any, up_shape: Sequence[int], device: torch.device) -> Gate | Obstacle:
    if not experts.has_gate:
        return Obstacle("has no gate", GROUPED)
    if getattr(experts, "has_post_expert_norm", False):
        return Obstacle("has a norm after each expert", GROUPED)
    return gate_of(experts, up_shape[2 if experts.is_transposed else 1], device)


def runs_as_moe(experts: Module, up_shape: Sequence[int], device: torch.device) -> bool:
    return not isinstance(_gate_of(experts, up_shape, device), Obstacle)


def _yields(experts: Any, device: torch.device) -> bool:
    """Without our grouped products, ``moe`` runs on PyTorch's, and still gains by its passes.

    Transformers has better ways for a few tokens, and for a capture. A bias makes ours a loop.
    """
    up = weights_of(experts, without_adapter).up
    if not yields_on(experts, device, product_dtype(up)):
        return False
    return (
        not (can(device, "run") and torch.is_grad_enabled())
        or torch.compiler.is_compiling()
        or previous_of(experts) not in (None, "eager", "grouped_mm", "auto")
        or experts.has_bias
        or not runs_as_moe(experts, up.shape, device)
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    )


def only_shares_config(experts: Module) -> bool:
    """Whether they are unconverted, and their config names us for the sake of other experts."""
    return not hasattr(experts, PREVIOUS) and previous_of(experts) != NAME


def _miss_fp8(experts: Module, input: Tensor, reason: str = SPECIAL) -> None:
    if wants_fp8(experts):
        warn_not_fp8(experts, reason if can(input.device, "fp8") else OFF_HOPPER)


def call_experts(experts: Any, input: Tensor, ids: Tensor, scores: Tensor) -> Tensor | None:
    """None if the call is Transformers' to run."""
    if only_shares_config(experts):
        return None
    adapters = {} if torch.compiler.is_compiling() or wants_fp8(experts) else adapters_of(experts)
    weights = weights_of(experts, without_adapter if adapters else getattr)
    are_plain = all(x is None or is_plain(x) for x in (input, scores, *weights))
    if not are_plain or _yields(experts, input.device):
        _miss_fp8(experts, input)
        return None
    dtype = input.dtype
    # As in Transformers, where a norm may leave fp32 beside 16-bit weights.
    if dtype != weights.up.dtype and not torch._C._is_any_autocast_enabled():
        input = input.to(weights.up.dtype)
    gate = _gate_of(experts, weights.up.shape, input.device)
    if isinstance(gate, Obstacle):
        report(experts, "experts", gate)
        _miss_fp8(experts, input, f"does not run as one moe ({gate.reason})")
        return sorted_experts(experts, weights_of(experts), input, ids, scores, dtype)
    up, down, up_bias, down_bias = weights
    if experts.is_transposed:
        up, down = up.mT, down.mT
    result: Tensor = (ops._lora_moe.default if adapters else moe)(
        input,
        ids,
        scores,
        up,
        down,
        activation=gate.activation,
        up_bias=up_bias,
        down_bias=down_bias,
        precision="fp8" if takes_fp8(experts, up, ids.numel() // max(up.shape[0], 1)) else None,
        limit=gate.limit,
        up_offset=gate.up_offset,
        interleaved=gate.is_interleaved,
        **adapters,
    )
    report(experts, "experts", None)
    return result.to(dtype)


def why_not_ours(model: Module, experts: Any, device: torch.device) -> Obstacle:
    """For experts whose products PyTorch ran, on that device."""
    if not can_select(model, experts):
        return Obstacle("is quantised, or shares a config with such experts", "dequantise them")
    name = experts.config._experts_implementation
    if not hasattr(experts, PREVIOUS) and (name != NAME or only_shares_config(experts)):
        return Obstacle("is not converted", _CONVERT)
    if name != NAME:
        return Obstacle(f"has the experts implementation {name!r}", _CONVERT)
    if _yields(experts, device):
        return Obstacle(
            OFF_HOPPER, "none needed: Transformers' own experts are as fast for such a call"
        )
    is_wrapped = "forward" in vars(experts) or type(experts).forward is not dispatcher_of(experts)
    if is_wrapped and all(x is None or is_plain(x) for x in weights_of(experts)):
        return Obstacle("has a forward of its own", "switch that patch off")
    return UNUSUAL_TENSOR
