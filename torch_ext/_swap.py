"""Swaps the class of a layer, which leaves its parameters, hooks and identity as they are.

Pickled models name ``_new_layer``.
"""

import enum
import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext._linear import Linear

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


@functools.cache
def _mixed(subclass: type, stock: type, ours: type) -> type:
    """A class that pickle cannot find by its name, and so is told how to make again."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (subclass,), getattr(self, "__getstate__", self.__dict__.copy)()

    namespace = {"_original": subclass, "__reduce_ex__": reduce}
    if getattr(subclass, "cls_to_become", None) is stock:
        namespace["cls_to_become"] = ours
    return type(subclass.__name__, (subclass, ours), namespace)


def _converted(cls: Any) -> type:
    for stock, ours in _replacements().items():
        if issubclass(cls, stock) and cls.forward is stock.forward:  # type: ignore[attr-defined]
            return ours if cls is stock else _mixed(cls, stock, ours)
    return cls  # type: ignore[no-any-return]


def _reverted(cls: type) -> type:
    stock = {ours: stock for stock, ours in _replacements().items()}
    return stock.get(cls) or vars(cls).get("_original", cls)


def _kept_forwards(layer: Module) -> list[str]:
    """The attributes that hold the class's ``forward``, as accelerate's hooks leave them."""
    own = MethodType(type(layer).forward, layer)
    return [k for k, value in vars(layer).items() if type(value) is MethodType and value == own]


def standing_of(module: Module) -> Standing:
    replacements = _replacements()
    if not isinstance(module, tuple(replacements)):
        return Standing.NO_LAYER
    cls: Any = parametrize.type_before_parametrizations(module)
    if "forward" in vars(module) and not _kept_forwards(module):
        return Standing.OWN_FORWARD
    if any(cls.forward is ours.forward for ours in replacements.values()):  # type: ignore[attr-defined]
        return Standing.OURS
    return Standing.OWN_FORWARD if _converted(cls) is cls else Standing.CONVERTIBLE


def _swap_class(layer: Module, *, to_ours: bool) -> None:
    cls = parametrize.type_before_parametrizations(layer)
    swapped = _converted(cls) if to_ours else _reverted(cls)
    if swapped is cls:
        return
    if parametrize.is_parametrized(layer):
        # Parametrisation adds a class that must stay outermost, and that copies of the layer share.
        swapped = type(type(layer).__name__, (swapped,), dict(vars(type(layer))))
    kept = _kept_forwards(layer)
    layer.__class__ = swapped
    for name in kept:
        setattr(layer, name, MethodType(type(layer).forward, layer))


def check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )


def convert(model: _Model, filter: Callable[[str, Module], bool] | None = None) -> _Model:
    """Moves ``torch.nn.Linear`` and Hugging Face ``Conv1D`` layers onto our kernels, in place.

    Only the layers' classes change. A layer with a ``forward`` of its own is left alone, and so is
    one for which ``filter(name, layer)`` is false.
    """
    check_model("convert", model)
    for name, layer in model.named_modules():
        if standing_of(layer) is Standing.CONVERTIBLE and (filter is None or filter(name, layer)):
            _swap_class(layer, to_ours=True)
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert`, in place. Layers that were built as :class:`Linear` stay."""
    check_model("revert", model)
    for layer in model.modules():
        if not getattr(layer, "_built_as_ours", False):
            _swap_class(layer, to_ours=False)
    return model
