"""Selects our implementation of Transformers' experts, and remembers the one before it.

The choice is a name in a config, which may also belong to experts that were not converted. Nothing
else can be kept there, since ``save_pretrained`` would write it.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from torch_ext._ops.devices import can

NAME = "torch_ext"
#: The attribute of converted experts, with the name that their config had. Pickles hold it.
PREVIOUS = "_torch_ext_previous"
# The same by the config's id, since a config has no hash.
_PREVIOUS_OF_CONFIG: dict[int, str | None] = {}
_CONVERTED: weakref.WeakSet[Any] = weakref.WeakSet()


def dispatcher_of(experts: Module) -> Any:
    """The ``forward`` that ``use_experts_implementation`` gave the class, or None."""
    for cls in type(experts).__mro__:
        forward = cls.__dict__.get("forward")
        if inspect.isfunction(forward) and "experts_interface" in forward.__code__.co_freevars:
            return forward
    return None


def is_experts(module: Module) -> bool:
    return hasattr(module, "is_transposed") and dispatcher_of(module) is not None


def can_select(model: Module, experts: Module) -> bool:
    """FP8 experts look the config's name up in a table of their own, and would not find ours."""
    return all(
        NAME in inspect.getclosurevars(dispatcher_of(module)).nonlocals["experts_interface"]
        for module in model.modules()
        if is_experts(module) and module.config is experts.config
    )


def previous_of(experts: Any) -> str | None:
    """Our own name, if the user chose it."""
    return _PREVIOUS_OF_CONFIG.get(id(experts.config), getattr(experts, PREVIOUS, NAME))


def yields_on(experts: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the previous implementation may be faster, since the GPU lacks our grouped products.

    Not if the user chose ours by name. fp64 is such a loop in either, so it goes by the GPU.
    """
    dtype = torch.bfloat16 if dtype == torch.float64 else dtype
    return not can(device, "multiply", dtype) and previous_of(experts) != NAME


@functools.cache
def _keep_the_switch_for_decoding(mixin: Any) -> None:
    """Some versions of ``generate`` decode on batched products if a config names grouped ones.

    They have no hook for that. So experts that yield show their previous name for that time.
    """
    stock = getattr(mixin, "_optimize_model_for_decode", None)
    if stock is None:
        return

    @contextlib.contextmanager
    @functools.wraps(stock)
    def optimize(model: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for experts in (module for module in model.modules() if PREVIOUS in vars(module)):
                config = experts.config
                is_selected = config._experts_implementation == NAME
                if is_selected and yields_on(experts, model.device, model.dtype):
                    config._experts_implementation = {"": previous_of(experts)}
                    stack.callback(setattr, config, "_experts_implementation", {"": NAME})
            with stock(model, *args, **kwargs):
                yield

    mixin._optimize_model_for_decode = optimize


def remember(experts: Any, previous: str | None) -> None:
    key = id(experts.config)
    if key not in _PREVIOUS_OF_CONFIG:
        weakref.finalize(experts.config, _PREVIOUS_OF_CONFIG.pop, key, None)
    vars(experts)[PREVIOUS] = _PREVIOUS_OF_CONFIG[key] = previous
    _CONVERTED.add(experts)
    if generation := sys.modules.get("transformers.generation.utils"):
        _keep_the_switch_for_decoding(generation.GenerationMixin)


def _set(model: Module, config: Any, name: str | None) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    owners: list[Any] = [
        module
        for module in model.modules()
        if modeling and isinstance(module, modeling.PreTrainedModel) and module.config is config
    ]
    if owners and name is not None and not config.sub_configs:
        owners[-1].set_experts_implementation(name)
    # A submodule has no such method, which also passes over a class without a source file, and
    # would reach the sub-configs.
    if config._experts_implementation != name:
        config._experts_implementation = {"": name}


def select(model: Module, experts: Any) -> None:
    current = experts.config._experts_implementation
    previous = previous_of(experts) if current == NAME else current
    _set(model, experts.config, NAME)
    remember(experts, previous)


def unselect(model: Module, experts: Any) -> None:
    """The last converted experts of a config restore it, unless the user has chosen again."""
    config, previous = experts.config, previous_of(experts)
    del vars(experts)[PREVIOUS]
    _CONVERTED.discard(experts)
    if not any(other.config is config for other in _CONVERTED):
        _PREVIOUS_OF_CONFIG.pop(id(config), None)
        if config._experts_implementation == NAME:
            _set(model, config, previous)
