"""Changes a module's class, which leaves its parameters, hooks and identity as they are."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext._fused_mlp import RECIPES

# Instances keep these bound: accelerate the first, and PyTorch Geometric's explainers the second.
_KEPT_METHODS = ("forward", "propagate")


def made_from(original: type, new: Callable[[type], Any]) -> dict[str, Any]:
    """For a class that pickle cannot find by its name, and so is told how to make again."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        state = getattr(self, "__getstate__", self.__dict__.copy)()
        # Recipes are found again on loading, so that their form is free to change.
        if RECIPES in vars(self):
            state = {name: value for name, value in state.items() if name != RECIPES}
        return new, (original,), state

    return {"_original": original, "__reduce_ex__": reduce}


def pickles_as_usual(cls: type) -> bool:
    """A class that pickles in its own way, as fx's do, would lose that to :func:`made_from`."""
    return all(getattr(cls, k) is getattr(object, k) for k in ("__reduce__", "__reduce_ex__"))


def namesake(original: type, *bases: type, **namespace: Any) -> type:
    """It passes for ``original`` with code that goes by names or source files."""
    titles = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, bases, titles | namespace)


def _holders(module: Module, method: str) -> list[str]:
    """The attributes that hold the class's method."""
    if not callable(function := getattr(type(module), method, None)):
        return []
    own = MethodType(function, module)
    return [k for k, value in vars(module).items() if type(value) is MethodType and value == own]


def has_foreign_forward(module: Module) -> bool:
    return "forward" in vars(module) and not _holders(module, "forward")


def _is_fsdp_class(cls: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and cls.__bases__[0] is fsdp.FSDPModule


def own_class(module: Module) -> Any:
    """The class below those that parametrisation and FSDP add."""
    cls = parametrize.type_before_parametrizations(module)
    return cls.__bases__[-1] if _is_fsdp_class(cls) else cls


def _rebased(cls: type, old: type, new: type) -> type:
    """The added classes must stay outermost, and other modules may share them."""
    if cls is old:
        return new
    *mixins, base = cls.__bases__
    return type(cls.__name__, (*mixins, _rebased(base, old, new)), dict(vars(cls)))


def swap_class(module: Module, new: type) -> None:
    if (old := own_class(module)) is new:
        return
    kept = {name: method for method in _KEPT_METHODS for name in _holders(module, method)}
    module.__class__ = _rebased(type(module), old, new)
    for name, method in kept.items():
        setattr(module, name, MethodType(getattr(type(module), method), module))
