"""One call of Transformers' experts: as one ``moe`` if nothing could tell, or else step by step."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._layers.precision import OFF_HOPPER, SPECIAL, takes_fp8, wants_fp8, warn_not_fp8
from torch_ext._ops.blas import is_plain
from torch_ext._ops.blocks import moe
from torch_ext._ops.devices import is_off_hopper, product_dtype
from torch_ext._ops.products import Activation
from torch_ext._swap.experts_choice import (
    NAME,
    PREVIOUS,
    can_select,
    dispatcher_of,
    previous_of,
    yields_on,
)
from torch_ext._swap.fused_mlp import RECIPES, values_read
from torch_ext._swap.mlp_recipe import GateRecipe, gate_recipe_of
from torch_ext._swap.obstacles import UNUSUAL_TENSOR, Obstacle, global_obstacle, report
from torch_ext._swap.sorted_experts import sorted_experts, weights_of

_Recipes = tuple[GateRecipe | None, ...]
# Of experts that the user chose by name. Nothing stays on them, in case that choice changes.
_UNCONVERTED: weakref.WeakKeyDictionary[Module, _Recipes] = weakref.WeakKeyDictionary()
_CONVERT = "tx.nn.convert(model)"
_GROUPED = "none needed: it runs on grouped_gemm"
_OWN_GATE = Obstacle("has a gate or an activation that moe lacks", _GROUPED)


def gate_recipes(experts: Module) -> _Recipes:
    """For evaluation and for training."""
    return tuple(gate_recipe_of(experts, mode) for mode in (False, True))


def _activation(experts: Any, width: int) -> Activation | Obstacle:
    """``width`` is that of the gate and the values together."""
    if not experts.has_gate:
        return Obstacle("has no gate", _GROUPED)
    if experts.is_transposed:
        return Obstacle("has transposed weights", _GROUPED)
    if getattr(experts, "has_post_expert_norm", False):
        return Obstacle("has a norm after each expert", _GROUPED)
    recipes = getattr(experts, RECIPES, None)
    if recipes is None:
        if torch.compiler.is_compiling():
            return Obstacle("has a gate that cannot be examined while compiling", _CONVERT)
        if experts not in _UNCONVERTED:
            _UNCONVERTED[experts] = gate_recipes(experts)
        recipes = _UNCONVERTED[experts]
    recipe: GateRecipe | None = recipes[1 if experts.training else 0]
    if recipe is None or not (recipe.width is None or 2 * recipe.width == width):
        return _OWN_GATE
    values = values_read(experts, recipe)
    return values if isinstance(values, Obstacle) else global_obstacle() or recipe.activation


def runs_as_moe(experts: Module, width: int) -> bool:
    return not isinstance(_activation(experts, width), Obstacle)


def only_shares_config(experts: Module) -> bool:
    """Whether they are unconverted, and their config names us for the sake of other experts."""
    return not hasattr(experts, PREVIOUS) and previous_of(experts) != NAME


def _miss_fp8(experts: Module, input: Tensor, reason: str = SPECIAL) -> None:
    if wants_fp8(experts):
        warn_not_fp8(experts, OFF_HOPPER if is_off_hopper(input.device) else reason)


def call_experts(experts: Any, input: Tensor, ids: Tensor, scores: Tensor) -> Tensor | None:
    """None if the call is Transformers' to run."""
    if only_shares_config(experts):
        return None
    weights = weights_of(experts)
    are_plain = all(x is None or is_plain(x) for x in (input, scores, *weights))
    if not are_plain or yields_on(experts, input.device, product_dtype(weights.up)):
        _miss_fp8(experts, input)
        return None
    dtype = input.dtype
    # As in Transformers, where a norm may leave fp32 beside 16-bit weights.
    if dtype != weights.up.dtype and not torch._C._is_any_autocast_enabled():
        input = input.to(weights.up.dtype)
    activation = _activation(experts, weights.up.shape[1])
    if isinstance(activation, Obstacle):
        report(experts, "experts", activation)
        _miss_fp8(experts, input, f"does not run as one moe ({activation.reason})")
        return sorted_experts(experts, weights, input, ids, scores, dtype)
    up, down, up_bias, down_bias = weights
    result = moe(
        input,
        ids,
        scores,
        up,
        down,
        activation=activation,
        up_bias=up_bias,
        down_bias=down_bias,
        precision="fp8" if takes_fp8(experts, up) else None,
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
    if yields_on(experts, device, product_dtype(weights_of(experts).up)):
        return Obstacle(OFF_HOPPER, "none needed: Transformers' own experts are faster there")
    is_wrapped = "forward" in vars(experts) or type(experts).forward is not dispatcher_of(experts)
    if is_wrapped and all(x is None or is_plain(x) for x in weights_of(experts)):
        return Obstacle("has a forward of its own", "switch that patch off")
    return UNUSUAL_TENSOR
