"""One call of a converted block: through its rewritten graph, or else as it was written."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torch_ext._swap.obstacles import LISTENERS, Obstacle, report
from torch_ext._swap.structure import kind_of
from torch_ext._swap.survey import inner_modules
from torch_ext._swap.traces import INNER_BLOCKS, Call, Refusal, choose, never_traced

_USED_CACHE = Refusal(Obstacle("got a cache that is not an empty DynamicCache", INNER_BLOCKS))


def _cache_in(call: Call) -> Any:
    caches = sys.modules.get("transformers.cache_utils")
    if caches and (call.kwargs or len(call.args) > 1):
        for each in (*call.args, *call.kwargs.values()):
            if isinstance(each, caches.Cache):
                return each
    return None


def _swapped(values: Any, old: Any, new: Any) -> Any:
    if type(values) is dict:
        return {name: new if x is old else x for name, x in values.items()}
    return tuple(new if x is old else x for x in values) if type(values) is tuple else values


def _traced(call: Call, inner: list[Module]) -> Any:
    trace = choose(call, inner)
    return trace if isinstance(trace, Refusal) else trace.run(call)


def _with_cache(call: Call, inner: list[Module], cache: Any) -> Any:
    from torch_ext._swap import kv_cache

    if not kv_cache.can_defer(cache, [call.module, *inner]):
        return _USED_CACHE
    updates = kv_cache.Updates()
    args, kwargs = (_swapped(each, cache, updates) for each in (call.args, call.kwargs))
    result = _traced(Call(call.function, call.module, args, kwargs), inner)
    return _swapped(result, updates, cache) if kv_cache.apply(updates, cache) else _USED_CACHE


@never_traced
def _fused(call: Call) -> Any:
    inner, cache = inner_modules(call.module), _cache_in(call)
    return _traced(call, inner) if cache is None else _with_cache(call, inner, cache)


def call_block(
    module: Module,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """``forward`` is the module's own."""
    if torch.compiler.is_dynamo_compiling():
        from torch_ext._swap.questions import rewrite_when_traced

        rewrite_when_traced()
        return forward(module, *args, **kwargs)
    outcome = _fused(Call(forward, module, args, kwargs))
    if type(outcome) is not Refusal:
        return outcome
    if LISTENERS:
        report(module, kind_of(module), outcome.obstacle)
    result = forward(module, *args, **kwargs)
    outcome.remember()
    return result
