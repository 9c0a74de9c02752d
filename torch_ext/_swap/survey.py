"""Looks before each call for whatever a block's graph would leave out, since it calls no module."""

import functools
import sys
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from torch_ext._swap.obstacles import Obstacle, hook_obstacle, wrapper_obstacle


def inner_modules(module: Module) -> list[Module]:
    """As ``modules()`` without the module itself, in a fraction of the time."""
    found: list[Any] = [module]
    for each in found:
        if each._modules:
            found += [x for x in each._modules.values() if x is not None and x is not module]
        # A Hub kernel for a function sits in a module that is no child.
        if "_kernel_funcs" in each.__dict__:
            found += [x for name, x in each._kernel_funcs.items() if "rotary" in name]
    return found[1:]


@functools.cache
def _is_from_hub(function: Any) -> bool:
    kernels = sys.modules.get("kernels")
    packages = [each.module.__name__ for each in kernels.get_loaded_kernels()] if kernels else []
    return function.__module__.partition(".")[0] in packages


def _only_moves(hook: Any, device: torch.device) -> bool:
    """Whether it is accelerate's hook that sends inputs to the device, and does nothing else."""
    if type(hook).__name__ != "AlignDevicesHook" or hook.offload or hook.no_grad:
        return False
    return hook.execution_device is None or torch.device(hook.execution_device) == device


def _is_harmless(module: Module, device: torch.device) -> bool:
    """Whether the instance's ``forward`` computes what the class's does."""
    given = vars(module)
    forward = given["forward"]
    if "_hf_hook" in given and getattr(forward, "__wrapped__", None) is not None:
        is_accelerates = (
            getattr(getattr(forward, "func", None), "__module__", "") == "accelerate.hooks"
        )
        if not (is_accelerates and _only_moves(given["_hf_hook"], device)):
            return False
        forward = given["_old_forward"]
    if type(forward) is not MethodType or forward.__self__ is not module:
        return False
    if forward.__func__ is type(module).forward:
        return True
    # A Hub kernel for a norm, a rotation or an activation gives way to ours. A larger one stays.
    is_small = not module._modules and all(
        x is None or x.dim() < 2 for x in module._parameters.values()
    )
    return is_small and _is_from_hub(forward.__func__)


def inner_obstacle(block: Module, inner: list[Module], device: torch.device) -> Obstacle | None:
    for module in inner:
        if (
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
        ):
            return hook_obstacle(module, _name(block, module))
        if "forward" in module.__dict__ and not _is_harmless(module, device):
            return wrapper_obstacle(_name(block, module))
        if module._compiled_call_impl is not None:
            return Obstacle(f"{_name(block, module)} is compiled", "none: the compiler fuses it")
    return None


def _name(block: Module, module: Module) -> str:
    names = (str(name) for name, each in block.named_modules() if each is module)
    return next(names, "its rotation")
