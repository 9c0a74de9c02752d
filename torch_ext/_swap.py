"""Swaps the class of a layer or block, which leaves its parameters, hooks and identity as they are.

Pickled models name ``_new_layer``, ``_new_mlp`` and ``_new_language_model``.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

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

_Model = TypeVar("_Model", bound=Module)


class Standing(enum.Enum):
    """What :func:`convert` makes of a module."""

    OURS = enum.auto()
    CONVERTIBLE = enum.auto()
    OWN_FORWARD = enum.auto()
    NO_LAYER = enum.auto()


def _replacements() -> dict[type, type]:
    classes: dict[type, type] = {torch.nn.Linear: Linear}
    # A model can hold a Conv1D only if that module is loaded.
    if hugging_face := sys.modules.get("transformers.pytorch_utils"):
        from torch_ext._conv1d import Conv1D

        classes[hugging_face.Conv1D] = Conv1D
    return classes


def _new_layer(original: type) -> Any:
    return object.__new__(_converted(original))


def _new_mlp(original: Any) -> Any:
    return object.__new__(_block_class(original, original.forward, call_mlp))


def _new_language_model(original: Any) -> Any:
    return object.__new__(_block_class(original, original.forward, call_with_fused_loss))


def _made_from(original: type, new: Callable[[type], Any]) -> dict[str, Any]:
    """For a class that pickle cannot find by its name, and so is told how to make again."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        state = getattr(self, "__getstate__", self.__dict__.copy)()
        # Recipes are found again on loading, so that their form is free to change.
        if RECIPES in vars(self):
            state = {name: value for name, value in state.items() if name != RECIPES}
        return new, (original,), state

    return {"_original": original, "__reduce_ex__": reduce}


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

    def namesake(base: type, **namespace: Any) -> type:
        titles = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
        return type(original.__name__, (base,), titles | namespace)

    if call is call_mlp:
        own = _made_from(original, _new_mlp) | {"__setstate__": load_mlp}
    else:
        # Transformers' decorators look up the name of the class of self.
        own = _made_from(original, _new_language_model) | {"_view": namesake(View)}
    return namesake(original, forward=forward, **own)


@functools.cache
def _mixed(subclass: type, stock: type, ours: type) -> type:
    namespace = _made_from(subclass, _new_layer)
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


def _kept_forwards(layer: Module) -> list[str]:
    """The attributes that hold the class's ``forward``, as accelerate's hooks leave them."""
    own = MethodType(type(layer).forward, layer)
    return [k for k, value in vars(layer).items() if type(value) is MethodType and value == own]


def _has_foreign_forward(module: Module) -> bool:
    return "forward" in vars(module) and not _kept_forwards(module)


def standing_of(module: Module) -> Standing:
    replacements = _replacements()
    if not isinstance(module, tuple(replacements)):
        return Standing.NO_LAYER
    cls = _own_class(module)
    if _has_foreign_forward(module):
        return Standing.OWN_FORWARD
    if any(cls.forward is ours.forward for ours in replacements.values()):  # type: ignore[attr-defined]
        return Standing.OURS
    return Standing.OWN_FORWARD if _converted(cls) is cls else Standing.CONVERTIBLE


def _is_fsdp_class(cls: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and cls.__bases__[0] is fsdp.FSDPModule


def _own_class(module: Module) -> Any:
    """The class below those that parametrisation and FSDP add."""
    cls = parametrize.type_before_parametrizations(module)
    return cls.__bases__[-1] if _is_fsdp_class(cls) else cls


def _rebased(cls: type, old: type, new: type) -> type:
    """The added classes must stay outermost, and other modules may share them."""
    if cls is old:
        return new
    *mixins, base = cls.__bases__
    return type(cls.__name__, (*mixins, _rebased(base, old, new)), dict(vars(cls)))


def _swap_class(module: Module, new: type) -> None:
    if (old := _own_class(module)) is new:
        return
    kept = _kept_forwards(module)
    module.__class__ = _rebased(type(module), old, new)
    for name in kept:
        setattr(module, name, MethodType(type(module).forward, module))


def _is_layer(module: Module) -> bool:
    """An adapter counts as its layer, since the block is an MLP again once that is merged."""
    return isinstance(module._modules.get("base_layer", module), tuple(_replacements()))


def _find_recipes(module: Module, original: Any) -> bool:
    recipes = tuple(recipe_of(module, original.forward, mode, _is_layer) for mode in (False, True))
    vars(module).pop(RECIPES, None)
    if any(recipes):
        vars(module)[RECIPES] = recipes
    return any(recipes)


def _convert_mlp(module: Module) -> None:
    if not any(standing_of(inner) is Standing.OURS for inner in module.modules()):
        return
    original = _reverted(_own_class(module))
    # A class that pickles in its own way, as fx's do, would lose that.
    pickles_as_usual = all(
        getattr(original, name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
    )
    if _has_foreign_forward(module) or not pickles_as_usual or _is_layer(module):
        return
    if _find_recipes(module, original):
        _swap_class(module, _block_class(original, original.forward, call_mlp))


def head_of(model: Module) -> str | Obstacle:
    """The name of the head whose loss can be fused."""
    head = find_head(model, _reverted(_own_class(model)))
    return OWN_FORWARD if isinstance(head, str) and _has_foreign_forward(model) else head


def _convert_loss(model: Module) -> None:
    head = head_of(model)
    # Set even without a head, so that coverage knows to explain.
    vars(model)[HEAD] = head if isinstance(head, str) else None
    if isinstance(head, str):
        original = _reverted(_own_class(model))
        _swap_class(model, _block_class(original, original.forward, call_with_fused_loss))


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
) -> _Model:
    """Moves ``torch.nn.Linear`` and Hugging Face ``Conv1D`` layers onto our kernels, in place.

    Only classes change. A layer with a ``forward`` of its own is left alone.

    Args:
        model: any module.
        filter: is asked ``filter(name, layer)`` about each layer, which stays if it is false.
        blocks: runs each module that computes an MLP as one :func:`mlp`, in the calls where nothing
            can tell the difference.
        fuse_loss: runs the head and the loss of a Transformers causal language model as one
            :func:`linear_cross_entropy`. In training mode, a call with ``labels`` then returns no
            logits. Where that cannot be done the model runs as before; :func:`coverage` says why.
    """
    check_model("convert", model)
    if not (filter is None or callable(filter)):
        raise TypeError(f"convert: expected filter to be callable or None, got {filter!r}")
    for option, value in [("blocks", blocks), ("fuse_loss", fuse_loss)]:
        if not isinstance(value, bool):
            raise TypeError(f"convert: expected {option} to be True or False, got {value!r}")
    for name, layer in model.named_modules():
        if standing_of(layer) is Standing.CONVERTIBLE and (filter is None or filter(name, layer)):
            _swap_class(layer, _converted(_own_class(layer)))
    if blocks:
        # Children first: a module that only calls an MLP is then no second one.
        for module in reversed(list(model.modules())):
            _convert_mlp(module)
    if fuse_loss:
        for module in language_models(model) or [model]:
            _convert_loss(module)
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert`, in place. Layers that were built as :class:`Linear` stay."""
    check_model("revert", model)
    for module in model.modules():
        for name in (RECIPES, HEAD):
            vars(module).pop(name, None)
        if not getattr(module, "_built_as_ours", False):
            _swap_class(module, _reverted(_own_class(module)))
    return model
