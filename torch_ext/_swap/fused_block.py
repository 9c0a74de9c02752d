"""One call of a converted block: through its rewritten graph, or else as it was written."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from torch_ext._ops.devices import can
from torch_ext._swap import traces
from torch_ext._swap.obstacles import (
    LISTENERS,
    UNUSUAL_TENSOR,
    Obstacle,
    device_obstacle,
    global_hook_obstacle,
    report,
)
from torch_ext._swap.recomputation import as_in_forward
from torch_ext._swap.structure import kind_of
from torch_ext._swap.survey import inner_modules, inner_obstacle

if TYPE_CHECKING:
    from torch_ext._swap.trace import Trace

_NONE_NEEDED = "none: the blocks inside it are fused on their own"
_USED_CACHE = Obstacle("got a cache that is not an empty DynamicCache", _NONE_NEEDED)
_TRANSFORMED = Obstacle("runs under another tracer, transform or mode", "call it plainly")
_NO_TENSOR = Obstacle("got no tensor as an argument", "pass its input directly")
_PLAIN = (Tensor, torch.nn.Parameter)


class _Unfused(NamedTuple):
    obstacle: Obstacle
    #: If it would stop later calls too: their key, and the inner modules.
    lasts: tuple[Hashable, list[Module]] | None = None


def _is_transformed() -> bool:
    if torch._C._len_torch_function_stack() and not torch.compiler.is_exporting():
        modes = torch.overrides._get_current_function_mode_stack()
        if any(type(mode) is not DeviceContext for mode in modes):
            return True
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


@contextmanager
def _as_outside_export() -> Iterator[None]:
    """As ``torch.cond`` does. The export then records the graph as it runs."""
    with ExitStack() as stack:
        stack.enter_context(torch._higher_order_ops.utils.setup_compilation_env())
        stack.enter_context(_disable_current_modes())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def _without_modes() -> AbstractContextManager[Any]:
    """They see the graph run, and play no part in choosing it."""
    if torch.compiler.is_exporting():
        return _as_outside_export()
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def _choose(call: tuple[Any, ...], inner: list[Module], given: list[Any]) -> "Trace | _Unfused":
    module, is_exporting = call[1], torch.compiler.is_exporting()
    tensors = [x for x in given if isinstance(x, Tensor)]
    if not tensors:
        return _Unfused(_NO_TENSOR)
    if _is_transformed():
        return _Unfused(_TRANSFORMED)
    first, device = tensors[0], tensors[0].device
    if not ((type(first) in _PLAIN or is_exporting) and can(device, "run")) or first.is_nested:
        return _Unfused(device_obstacle(first) or UNUSUAL_TENSOR)
    if obstacle := global_hook_obstacle() or inner_obstacle(module, inner, device):
        return _Unfused(obstacle)
    # Addresses, since a parametrised module's class would keep the module alive.
    classes = tuple(map(id, map(type, (module, *inner, *given))))
    modes = module.training, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
    key = None if is_exporting else (classes, modes, first.dtype, device)
    if obstacle := traces.why_given_up(key, module):
        return _Unfused(obstacle)
    with _without_modes():
        trace = traces.trace_of(key, inner, call)
    if isinstance(trace, Obstacle):
        return _Unfused(trace, None if is_exporting else (key, inner))
    return trace


def _cache_among(given: list[Any]) -> Any:
    caches = sys.modules.get("transformers.cache_utils")
    if caches and len(given) > 1:
        for each in given:
            if isinstance(each, caches.Cache):
                return each
    return None


def _swapped(values: Any, old: Any, new: Any) -> Any:
    if type(values) is dict:
        return {name: new if x is old else x for name, x in values.items()}
    return tuple(new if x is old else x for x in values) if type(values) is tuple else values


# A user's torch.compile that has given up on the block's frame would trace all of this.
@torch._disable_dynamo
def _fused(module: Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given, inner = [*args, *kwargs.values()], inner_modules(module)
    if (cache := _cache_among(given)) is not None:
        from torch_ext._swap import kv_cache

        if not kv_cache.can_defer(cache, [module, *inner]):
            return _Unfused(_USED_CACHE)
        updates = kv_cache.Updates()
        args, kwargs = _swapped(args, cache, updates), _swapped(kwargs, cache, updates)
    call = (forward, module, args, kwargs)
    trace = as_in_forward(module, "trace", _choose(call, inner, given))
    if isinstance(trace, _Unfused):
        return trace
    result = trace.run(*call)
    if cache is None:
        return result
    if not kv_cache.apply(updates, cache):
        return _Unfused(_USED_CACHE)
    return _swapped(result, updates, cache)


def call_block(
    module: Module,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """``forward`` is the module's own."""
    if torch.compiler.is_dynamo_compiling():
        from torch_ext._swap.tracer import rewrite_when_traced

        rewrite_when_traced()
        return forward(module, *args, **kwargs)
    outcome = _fused(module, forward, args, kwargs)
    if type(outcome) is not _Unfused:
        return outcome
    if LISTENERS:
        report(module, kind_of(module), outcome.obstacle)
    result = forward(module, *args, **kwargs)
    # Only now, since a call that is simply wrong stops the tracer too.
    if outcome.lasts is not None:
        key, inner = outcome.lasts
        traces.give_up(key, module, inner, outcome.obstacle)
    return result
