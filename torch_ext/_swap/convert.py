"""``convert`` and ``revert``: walks a model, and gives its modules their classes."""

from collections.abc import Callable
from types import MethodType
from typing import TypeVar

from torch.nn import Module

from torch_ext._layers import precision as _precision
from torch_ext._layers.unmet import forget_warnings
from torch_ext._ops.products import Precision, check_precision
from torch_ext._swap import (
    Standing,
    block_class,
    converted_class,
    experts_class,
    find_recipes,
    graph_layers,
    is_layer,
    is_linear,
    reverted_class,
    standing_of,
)
from torch_ext._swap.classes import (
    bypass_of,
    has_foreign_forward,
    is_undecorated,
    own_class,
    pickles_as_usual,
    swap_class,
)
from torch_ext._swap.experts_choice import can_select, is_experts, select, unselect
from torch_ext._swap.fp8_choice import choose_fp8
from torch_ext._swap.fused_experts import gate_recipes
from torch_ext._swap.fused_loss import (
    HEAD,
    NO_LANGUAGE_MODEL,
    OWN_FORWARD,
    call_with_fused_loss,
    find_head,
    language_models,
    warn_unfused,
)
from torch_ext._swap.fused_mlp import RECIPES, call_mlp
from torch_ext._swap.obstacles import Obstacle

_Model = TypeVar("_Model", bound=Module)


def _convert_unfiltered(module: Module) -> None:
    """The layers that ``filter`` is not asked about, since it may read a Linear's attributes."""
    if standing_of(module) is Standing.CONVERTIBLE:
        swap_class(module, converted_class(own_class(module)))
    elif graphs := graph_layers():
        swap_class(module, graphs.converted_class(own_class(module)))


def _convert_mlp(module: Module) -> None:
    if not any(standing_of(inner) is Standing.OURS for inner in module.modules()):
        return
    original = reverted_class(own_class(module))
    if has_foreign_forward(module) or not pickles_as_usual(original) or is_layer(module):
        return
    if find_recipes(module, original):
        swap_class(module, block_class(original, original.forward, call_mlp))


def _convert_experts(model: Module, experts: Module) -> None:
    original = reverted_class(own_class(experts))
    if pickles_as_usual(original) and can_select(model, experts):
        select(model, experts)
        vars(experts)[RECIPES] = gate_recipes(experts)
        swap_class(experts, experts_class(original))


def head_of(model: Module) -> str | Obstacle:
    """The name of the head whose loss can be fused."""
    head = find_head(model, reverted_class(own_class(model)))
    if isinstance(head, Obstacle):
        return head
    if has_foreign_forward(model) and not is_undecorated(model, model.forward):
        return OWN_FORWARD
    return head


def _convert_loss(model: Module) -> Obstacle | None:
    head = head_of(model)
    # Set even without a head, so that coverage knows to explain.
    vars(model)[HEAD] = head if isinstance(head, str) else None
    if isinstance(head, Obstacle):
        return head
    original = reverted_class(own_class(model))
    swap_class(model, block_class(original, original.forward, call_with_fused_loss))
    if is_undecorated(model, vars(model).get("forward")):
        model.forward = MethodType(type(model).forward, model)
    return bypass_of(model)


def _convert_losses(model: Module) -> None:
    outcomes = [(module, _convert_loss(module)) for module in language_models(model) or [model]]
    # An encoder beside a language model was not meant.
    meant = [each for each in outcomes if each[1] is not NO_LANGUAGE_MODEL] or outcomes
    for module, obstacle in meant:
        if obstacle is not None:
            warn_unfused(module, obstacle)


def check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )


def convert(
    model: _Model,
    filter: Callable[[str, Module], bool] | None = None,
    *,
    blocks: bool = True,
    fuse_loss: bool = False,
    precision: Precision | None = None,
) -> _Model:
    """Moves ``torch.nn.Linear`` and Hugging Face ``Conv1D`` layers onto our kernels, in place.

    Only classes change, and the experts implementation in a Transformers config. A layer with a
    ``forward`` of its own is left alone.

    Args:
        model: any module.
        filter: is asked ``filter(name, layer)`` about each of those, which stays if it is false.
        blocks: runs each module that computes an MLP as one :func:`mlp`, in the calls where nothing
            can tell the difference. Also moves ``torch.nn.EmbeddingBag``, the experts of
            Transformers, and the layers and aggregations of PyTorch Geometric.
        fuse_loss: runs the head and the loss of a Transformers causal language model as one
            :func:`linear_cross_entropy`. In training mode, a call with ``labels`` then returns no
            logits. Where that cannot be done the model runs as before, and warns once.
        precision: ``"fp8"`` runs those layers and experts in FP8, but for the output layer, routers
            and layers too small to gain; :func:`coverage` lists them. On GPUs other than Hopper
            they keep their type, and warn once.
    """
    check_model("convert", model)
    check_precision("convert", precision)
    if not (filter is None or callable(filter)):
        raise TypeError(f"convert: expected filter to be callable or None, got {filter!r}")
    for option, value in [("blocks", blocks), ("fuse_loss", fuse_loss)]:
        if not isinstance(value, bool):
            raise TypeError(f"convert: expected {option} to be True or False, got {value!r}")
    # Those that are ours already have something to change only with a precision.
    asked = (Standing.CONVERTIBLE, Standing.OURS) if precision else (Standing.CONVERTIBLE,)
    chosen = {}
    for name, layer in model.named_modules():
        if not is_linear(layer):
            if blocks:
                _convert_unfiltered(layer)
        elif standing_of(layer) in asked and (filter is None or filter(name, layer)):
            swap_class(layer, converted_class(own_class(layer)))
            chosen[name] = layer
    if blocks:
        # Children first: a module that only calls an MLP is then no second one.
        for module in reversed(list(model.modules())):
            if is_experts(module):
                _convert_experts(model, module)
            else:
                _convert_mlp(module)
    if precision:
        layers = {name: layer for name, layer in model.named_modules() if is_linear(layer)}
        choose_fp8(model, layers, chosen)
    if fuse_loss:
        _convert_losses(model)
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert`, in place. Layers that were built as :class:`Linear` stay."""
    check_model("revert", model)
    for module in model.modules():
        unselect(model, module)
        _precision.undecide(module)
        forget_warnings(module)
        for name in (RECIPES, HEAD):
            vars(module).pop(name, None)
        if not getattr(module, "_built_as_ours", False):
            swap_class(module, reverted_class(own_class(module)))
    return model
