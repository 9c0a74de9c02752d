"""What keeps one call of a block from being fused, since it could tell the difference.

The checks run at every call, and under ``torch.compile``.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as every_module

from torch_ext._layers.linear import Linear
from torch_ext._ops.blas import is_plain
from torch_ext._ops.devices import can
from torch_ext._swap.recomputation import as_in_forward


class Obstacle(NamedTuple):
    reason: str
    cure: str


UNUSUAL_TENSOR = Obstacle(
    "got a tensor that our kernels do not take", "pass plain, dense floating tensors"
)
_SHARD_AS_ONE = "shard the whole block as one"
_OLD_GPU = Obstacle("is on a GPU older than Ampere", "none: PyTorch's kernels run there")
_GLOBAL_HOOK = Obstacle("a global module hook is registered", "remove the hook")


class Listener(Protocol):
    def hear(self, module: Module, block: str, obstacle: Obstacle | None) -> None:
        """Is told of each block that runs, with its kind and the obstacle if any."""

    def scope(self, module: Module) -> AbstractContextManager[Any]:
        """Surrounds the steps of a module that a graph runs without calling it."""


LISTENERS: list[Listener] = []


def report(module: Module, block: str, obstacle: Obstacle | None) -> None:
    if not torch.compiler.is_compiling():
        for listener in LISTENERS:
            listener.hear(module, block, obstacle)


def _has_foreign(tables: Iterable[dict[int, Any]], package: str) -> bool:
    for table in tables:
        for hook in table.values():
            if not str(getattr(hook, "__module__", "")).startswith(package):
                return True
    return False


def global_hook_obstacle() -> Obstacle | None:
    tables = (
        every_module._global_forward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks,
        every_module._global_backward_hooks,
    )
    # Those of coverage only name the profiler's scopes.
    return _GLOBAL_HOOK if _has_foreign(tables, "torch_ext.") else None


def global_obstacle() -> Obstacle | None:
    return as_in_forward(None, "hooks", global_hook_obstacle)


def device_obstacle(tensor: Any) -> Obstacle | None:
    is_old = isinstance(tensor, Tensor) and tensor.is_cuda and not can(tensor.device, "run")
    return _OLD_GPU if is_old else None


def _has_hooks(module: Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_hooks(module: Module) -> bool:
    return as_in_forward(module, "hooks", _has_hooks, module)


def call_obstacle(module: Module, name: str, *, allow_fsdp: bool = False) -> Obstacle | None:
    """Whether calling the module does more than its class's ``forward``."""
    return as_in_forward(module, "call", _call_obstacle, module, name, allow_fsdp)


def hook_obstacle(module: Module, name: str) -> Obstacle:
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    if not _has_foreign(tables, "deepspeed."):
        return Obstacle(f"{name} is partitioned by DeepSpeed's ZeRO-3", "use ZeRO-2")
    if _has_foreign(tables, "torch.distributed.fsdp."):
        return Obstacle(f"{name} has a hook", "remove the hook")
    return Obstacle(f"{name} is an FSDP unit", _SHARD_AS_ONE)


def wrapper_obstacle(name: str) -> Obstacle:
    return Obstacle(f"{name} has a wrapped or replaced forward", "remove the wrapper")


def _call_obstacle(module: Module, name: str, allow_fsdp: bool) -> Obstacle | None:
    if _has_hooks(module):
        obstacle = hook_obstacle(module, name)
        if not (allow_fsdp and obstacle.cure == _SHARD_AS_ONE):
            return obstacle
    # A removed wrapper may leave the class's own method behind, as accelerate's does.
    if "forward" in module.__dict__ and not (
        isinstance(module.forward, MethodType) and module.forward.__func__ is type(module).forward
    ):
        return wrapper_obstacle(name)
    return None


def _not_ours(layer: Any, name: str) -> Obstacle:
    """Converting is the cure only for a layer that convert would take."""
    if hasattr(layer, "base_layer"):
        return Obstacle(f"{name} has an adapter", "merge and unload it, or adapt other layers")
    if hasattr(layer, "modules_to_save"):
        return Obstacle(
            f"{name} is in PEFT's modules_to_save", "leave it out, and unfreeze it yourself"
        )
    if hasattr(layer, "_fsdp_wrapped_module"):
        return Obstacle(f"{name} is an FSDP unit", _SHARD_AS_ONE)
    is_stock = type(layer).forward is torch.nn.Linear.forward or type(layer).__name__ == "Conv1D"
    cure = "let convert take it" if is_stock else "use a plain nn.Linear there"
    return Obstacle(f"{name} is not a converted layer", cure)


def layer_obstacle(layer: Any, name: str, *, allow_fsdp: bool = False) -> Obstacle | None:
    """Whether calling the layer does more than our product with its weight and bias."""
    cls: Any = type(layer)
    if not hasattr(cls, "_our_forward") or cls.forward is not cls._our_forward:
        return _not_ours(layer, name)
    obstacle = call_obstacle(layer, name, allow_fsdp=allow_fsdp)
    if obstacle is not None:
        return obstacle
    if "parametrizations" in layer._modules:
        return Obstacle(f"{name} is parametrised", "remove the parametrisation")
    if isinstance(layer, Linear) and (layer.split_k is not None or layer.fuse_wgrad_accumulation):
        return Obstacle(f"{name} has split_k or fuse_wgrad_accumulation", "drop the option")
    return None


def operands_of(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """A converted layer's weight as ``[out, in]``, and its bias, if the blocks take them."""
    weight = layer.weight
    if not isinstance(layer, Linear) and is_plain(weight):
        weight = weight.t()
    bias = layer.bias
    return (weight, bias) if are_operands(weight, bias) else None


def are_operands(weight: Tensor, bias: Tensor | None) -> bool:
    if not is_plain(weight) or weight.dim() != 2:
        return False
    return bias is None or (is_plain(bias) and bias.shape == weight.shape[:1])


def unusual_operands(name: str) -> Obstacle:
    return Obstacle(
        f"{name} has a weight or bias of a special type or shape", "use a plain matrix and vector"
    )
