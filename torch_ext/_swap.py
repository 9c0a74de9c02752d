"""Swaps the class of a layer, which leaves its parameters, hooks and identity as they are.

Pickled models name ``_new_layer``.
"""

import functools
import sys
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import parametrize


def _replacements() -> dict[type, type]:
    from torch_ext.nn import Linear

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


def is_convertible(layer: Module) -> bool:
    cls = parametrize.type_before_parametrizations(layer)
    return _converted(cls) is not cls


def swap_class(layer: Module, *, to_ours: bool) -> None:
    cls = parametrize.type_before_parametrizations(layer)
    swapped = _converted(cls) if to_ours else _reverted(cls)
    if swapped is cls:
        return
    if parametrize.is_parametrized(layer):
        # Parametrisation adds a class that must stay outermost, and that copies of the layer share.
        swapped = type(type(layer).__name__, (swapped,), dict(vars(type(layer))))
    layer.__class__ = swapped
