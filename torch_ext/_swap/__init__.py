"""Makes the class that each layer or block becomes, and knows the way back.

Pickled models name ``_new_layer``, ``_new_mlp``, ``_new_experts`` and ``_new_language_model``.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from torch_ext._layers import precision
from torch_ext._layers.linear import Linear
from torch_ext._swap.classes import (
    class_named_like,
    has_foreign_forward,
    is_undecorated,
    made_from,
    own_class,
    swap_class,
)
from torch_ext._swap.experts_choice import PREVIOUS, remember
from torch_ext._swap.fused_block import call_block
from torch_ext._swap.fused_loss import (
    HEAD,
    OWN_FORWARD,
    call_with_fused_loss,
    prepare_cut,
    warn_unfused,
)
from torch_ext._swap.structure import IS_BLOCK


class LayerStatus(enum.Enum):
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
    bitsandbytes = sys.modules.get("bitsandbytes.nn")
    # Its older releases have no operators.
    if bitsandbytes and hasattr(torch.ops.bitsandbytes, "dequantize_4bit"):
        from torch_ext._linear4bit import Linear4bit

        classes[bitsandbytes.Linear4bit] = Linear4bit
    return classes


#: The stock class and ours, of the other layers. Each ``LayerConverter`` adds its pair.
OTHER_LAYERS: dict[type, type] = {}


def _replacements() -> dict[type, type]:
    return _linear_layers() | OTHER_LAYERS


def _new_layer(original: type) -> Any:
    return object.__new__(converted_class(original))


def _new_mlp(original: Any) -> Any:
    """Any traced block."""
    return object.__new__(block_class(original, original.forward, call_block))


def _new_experts(original: type) -> Any:
    return object.__new__(experts_class(original))


def _new_language_model(original: Any) -> Any:
    return object.__new__(block_class(original, original.forward, call_with_fused_loss))


@functools.cache
def block_class(original: Any, stock_forward: Any, call: Callable[..., Any]) -> type:
    """It passes for ``original`` with code that goes by names, signatures or source files."""
    parameters = inspect.signature(stock_forward).parameters.values()
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)[1:]

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if original.forward is not stock_forward:  # Another tool has patched the class since.
            if getattr(self, HEAD, None) is not None:
                warn_unfused(self, OWN_FORWARD)
            return original.forward(self, *args, **kwargs)
        return call(self, stock_forward, names, args, kwargs)

    # torch.compile counts recompilations and varying shapes for each code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    functools.update_wrapper(forward, stock_forward)

    def load(self: Module, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        prepare_cut(self)

    def assign(self: Module, name: str, value: Any) -> None:
        if name == "forward" and is_undecorated(self, value):
            value = MethodType(forward, self)
        elif name == vars(self).get(HEAD):
            _convert_new_head(self._modules.get(name), value)
        original.__setattr__(self, name, value)
        if name == "forward" and vars(self).get(HEAD) and has_foreign_forward(self):
            warn_unfused(self, OWN_FORWARD)

    if call is call_block:
        own = made_from(original, _new_mlp) | {IS_BLOCK: True}
    else:
        own = made_from(original, _new_language_model) | {"_cuts": {}, "__setstate__": load}
    return class_named_like(original, original, forward=forward, __setattr__=assign, **own)


@functools.cache
def experts_class(original: Any) -> type:
    """Transformers' own ``forward`` calls ours, so this class only sees to loading and copying."""

    def load(self: Module, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        remember(self, state[PREVIOUS])

    return class_named_like(
        original, original, __setstate__=load, **made_from(original, _new_experts)
    )


@functools.cache
def _mixed(subclass: type, stock: type, ours: type) -> type:
    namespace = made_from(subclass, _new_layer)
    if getattr(subclass, "cls_to_become", None) is stock:
        namespace["cls_to_become"] = ours
    return type(subclass.__name__, (subclass, ours), namespace)


def converted_class(cls: Any) -> type:
    for stock, ours in _replacements().items():
        if issubclass(cls, stock) and cls.forward is stock.forward:  # type: ignore[attr-defined]
            return ours if cls is stock else _mixed(cls, stock, ours)
    return cls  # type: ignore[no-any-return]


def reverted_class(cls: type) -> Any:
    stock = {ours: stock for stock, ours in _replacements().items()}
    return stock.get(cls) or vars(cls).get("_original", cls)


def status_of(module: Module) -> LayerStatus:
    replacements = _replacements()
    if not isinstance(module, tuple(replacements)):
        return LayerStatus.NO_LAYER
    cls = own_class(module)
    if has_foreign_forward(module):
        return LayerStatus.OWN_FORWARD
    if any(cls.forward is ours.forward for ours in replacements.values()):  # type: ignore[attr-defined]
        return LayerStatus.OURS
    return LayerStatus.OWN_FORWARD if converted_class(cls) is cls else LayerStatus.CONVERTIBLE


def is_linear(module: Module | None) -> bool:
    return isinstance(module, tuple(_linear_layers()))


def _convert_new_head(old: Module | None, new: object) -> None:
    """``resize_token_embeddings`` replaces an untied head with a stock layer."""
    if old is None or status_of(old) is not LayerStatus.OURS or not isinstance(new, Module):
        return
    if is_linear(new) and status_of(new) is LayerStatus.CONVERTIBLE:
        swap_class(new, converted_class(own_class(new)))
        if precision.VERDICT in vars(old):
            precision.decide(new, precision.OUTPUT_LAYER)
