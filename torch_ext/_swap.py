"""Chooses the class that each layer or block becomes, and the way back.

Pickled models name ``_new_layer``, ``_new_mlp``, ``_new_experts`` and ``_new_language_model``.
"""

import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_ext import _precision
from torch_ext._classes import (
    has_foreign_forward,
    made_from,
    namesake,
    own_class,
    pickles_as_usual,
    swap_class,
)
from torch_ext._embedding_bag import EmbeddingBag, why_not
from torch_ext._experts_choice import PREVIOUS, can_select, is_experts, remember, select, unselect
from torch_ext._fused_experts import gate_recipes, runs_as_moe
from torch_ext._fused_loss import (
    HEAD,
    OWN_FORWARD,
    View,
    call_with_fused_loss,
    find_head,
    language_models,
)
from torch_ext._fused_mlp import RECIPES, call_mlp
from torch_ext._linear import Linear
from torch_ext._mlp_recipe import recipe_of
from torch_ext._obstacles import Obstacle
from torch_ext._products import Precision, check_precision
from torch_ext._sorted_experts import weights_of

_Model = TypeVar("_Model", bound=Module)


class Standing(enum.Enum):
    """What :func:`convert` makes of a module."""

    OURS = enum.auto()
    CONVERTIBLE = enum.auto()
    OWN_FORWARD = enum.auto()
    NO_LAYER = enum.auto()


def _linear_layers() -> dict[type, type]:
    """Those that ``filter`` is asked about, and that blocks are made of."""
    classes: dict[type, type] = {torch.nn.Linear: Linear}
    # A model can hold a Conv1D only if that module is loaded.
    if hugging_face := sys.modules.get("transformers.pytorch_utils"):
        from torch_ext._conv1d import Conv1D

        classes[hugging_face.Conv1D] = Conv1D
    return classes


def _graph_layers() -> Any:
    """None unless the program has imported PyTorch Geometric."""
    if sys.modules.get("torch_geometric.nn") is None:
        return None
    return importlib.import_module("torch_ext._graph_layers")


def _replacements() -> dict[type, type]:
    classes = _linear_layers() | {torch.nn.EmbeddingBag: EmbeddingBag}
    if graphs := _graph_layers():
        classes[graphs.Linear.__base__] = graphs.Linear
    return classes


def _new_layer(original: type) -> Any:
    return object.__new__(_converted(original))


def _new_mlp(original: Any) -> Any:
    return object.__new__(_block_class(original, original.forward, call_mlp))


def _new_experts(original: type) -> Any:
    return object.__new__(_experts_class(original))


def _new_language_model(original: Any) -> Any:
    return object.__new__(_block_class(original, original.forward, call_with_fused_loss))


@functools.cache
def _block_class(original: Any, stock_forward: Any, call: Callable[..., Any]) -> type:
    """It passes for ``original`` with code that goes by names, signatures or source files."""
    parameters = inspect.signature(stock_forward).parameters.values()
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)[1:]

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if original.forward is not stock_forward:  # Another tool has patched the class since.
            return original.forward(self, *args, **kwargs)
        return call(self, stock_forward, names, args, kwargs)

    # torch.compile counts recompilations and varying shapes for each code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    functools.update_wrapper(forward, stock_forward)

    def load_mlp(self: Module, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        _find_recipes(self, original)

    if call is call_mlp:
        own = made_from(original, _new_mlp) | {"__setstate__": load_mlp}
    else:
        # Transformers' decorators look up the name of the class of self.
        own = made_from(original, _new_language_model) | {"_view": namesake(original, View)}
    return namesake(original, original, forward=forward, **own)


@functools.cache
def _experts_class(original: Any) -> type:
    """Transformers' own ``forward`` calls ours, so this class only sees to loading and copying."""

    def load(self: Module, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        vars(self)[RECIPES] = gate_recipes(self)
        remember(self, state[PREVIOUS])

    return namesake(original, original, __setstate__=load, **made_from(original, _new_experts))


@functools.cache
def _mixed(subclass: type, stock: type, ours: type) -> type:
    namespace = made_from(subclass, _new_layer)
    if getattr(subclass, "cls_to_become", None) is stock:
        namespace["cls_to_become"] = ours
    return type(subclass.__name__, (subclass, ours), namespace)


def _converted(cls: Any) -> type:
    for stock, ours in _replacements().items():
        if issubclass(cls, stock) and cls.forward is stock.forward:  # type: ignore[attr-defined]
            return ours if cls is stock else _mixed(cls, stock, ours)
    return cls  # type: ignore[no-any-return]


def _reverted(cls: type) -> Any:
    stock = {ours: stock for stock, ours in _replacements().items()}
    return stock.get(cls) or vars(cls).get("_original", cls)


def standing_of(module: Module) -> Standing:
    replacements = _replacements()
    if not isinstance(module, tuple(replacements)):
        return Standing.NO_LAYER
    cls = own_class(module)
    if has_foreign_forward(module):
        return Standing.OWN_FORWARD
    if any(cls.forward is ours.forward for ours in replacements.values()):  # type: ignore[attr-defined]
        return Standing.OURS
    return Standing.OWN_FORWARD if _converted(cls) is cls else Standing.CONVERTIBLE


def _is_linear(module: Module | None) -> bool:
    return isinstance(module, tuple(_linear_layers()))


def _is_layer(module: Module) -> bool:
    """An adapter counts as its layer, since the block is an MLP again once that is merged."""
    return _is_linear(module._modules.get("base_layer", module))


def _find_recipes(module: Module, original: Any) -> bool:
    recipes = tuple(recipe_of(module, original.forward, mode, _is_layer) for mode in (False, True))
    vars(module).pop(RECIPES, None)
    if any(recipes):
        vars(module)[RECIPES] = recipes
    return any(recipes)


def _convert_unfiltered(module: Module) -> None:
    """The layers that ``filter`` is not asked about, since it may read a Linear's attributes."""
    if isinstance(module, torch.nn.EmbeddingBag) and why_not(module) is not None:
        return
    if standing_of(module) is Standing.CONVERTIBLE:
        swap_class(module, _converted(own_class(module)))
    elif graphs := _graph_layers():
        swap_class(module, graphs.converted_class(own_class(module)))


def _convert_mlp(module: Module) -> None:
    if not any(standing_of(inner) is Standing.OURS for inner in module.modules()):
        return
    original = _reverted(own_class(module))
    if has_foreign_forward(module) or not pickles_as_usual(original) or _is_layer(module):
        return
    if _find_recipes(module, original):
        swap_class(module, _block_class(original, original.forward, call_mlp))


def _convert_experts(model: Module, experts: Module) -> None:
    original = _reverted(own_class(experts))
    if pickles_as_usual(original) and can_select(model, experts):
        select(model, experts)
        vars(experts)[RECIPES] = gate_recipes(experts)
        swap_class(experts, _experts_class(original))


def head_of(model: Module) -> str | Obstacle:
    """The name of the head whose loss can be fused."""
    head = find_head(model, _reverted(own_class(model)))
    return OWN_FORWARD if isinstance(head, str) and has_foreign_forward(model) else head


def _convert_loss(model: Module) -> None:
    head = head_of(model)
    # Set even without a head, so that coverage knows to explain.
    vars(model)[HEAD] = head if isinstance(head, str) else None
    if isinstance(head, str):
        original = _reverted(own_class(model))
        swap_class(model, _block_class(original, original.forward, call_with_fused_loss))


def _choose_fp8(model: Module, chosen: dict[str, Any]) -> None:
    """Of these layers, and of the converted experts."""
    mlps = [module for module in model.modules() if RECIPES in vars(module)]
    in_mlps = {id(inner) for mlp in mlps for inner in mlp.modules()}
    layers = {name: layer for name, layer in model.named_modules() if _is_linear(layer)}
    outputs = {id(layer) for layer in _precision.output_layers(model, layers, in_mlps)}
    for name, layer in chosen.items():
        if id(layer) in outputs:
            why_not: str | None = _precision.OUTPUT_LAYER
        elif _precision.is_router(model, name):
            why_not = _precision.ROUTER
        elif getattr(layer, "fuse_wgrad_accumulation", False) or is_lazy(layer.weight):
            why_not = _precision.SPECIAL
        else:
            why_not = _precision.why_not_weights(layer.weight)
        _precision.decide(layer, why_not)
    for experts in (module for module in mlps if is_experts(module)):
        why_not = _precision.why_not_weights(*weights_of(experts)[:2])
        _precision.decide(experts, why_not if runs_as_moe(experts) else _precision.SPECIAL)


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
            logits. Where that cannot be done the model runs as before; :func:`coverage` says why.
        precision: ``"fp8"`` runs those layers and experts in FP8, but for the output layer, routers
            and layers too small to gain; :func:`coverage` lists them.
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
        if not _is_linear(layer):
            if blocks:
                _convert_unfiltered(layer)
        elif standing_of(layer) in asked and (filter is None or filter(name, layer)):
            swap_class(layer, _converted(own_class(layer)))
            chosen[name] = layer
    if blocks:
        # Children first: a module that only calls an MLP is then no second one.
        for module in reversed(list(model.modules())):
            if is_experts(module):
                _convert_experts(model, module)
            else:
                _convert_mlp(module)
    if precision:
        _choose_fp8(model, chosen)
    if fuse_loss:
        for module in language_models(model) or [model]:
            _convert_loss(module)
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert`, in place. Layers that were built as :class:`Linear` stay."""
    check_model("revert", model)
    for module in model.modules():
        unselect(model, module)
        _precision.undecide(module)
        for name in (RECIPES, HEAD):
            vars(module).pop(name, None)
        if not getattr(module, "_built_as_ours", False):
            swap_class(module, _reverted(own_class(module)))
    return model
