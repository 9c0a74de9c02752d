"""Keeps the traces, which all blocks of one build share, and decides when to stop tracing."""

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from torch_ext._swap.obstacles import Obstacle

if TYPE_CHECKING:
    from torch_ext._swap.trace import Trace

# For one model's blocks of one kind, in one mode. Sizes of 1 and a frozen input take some.
_MOST_TRACES = 6
# For all models whose blocks have the same classes.
_MOST_KEPT = 24
_TOO_MANY = Obstacle(
    f"would need more than {_MOST_TRACES} traces", "keep its attributes alike, and convert again"
)

_TRACES: dict[Hashable, list["Trace"]] = {}
# By fingerprint: how many traces were made, or why none can be. Thus a layer spares its siblings.
_EFFORTS: dict[Hashable, int | Obstacle] = {}
_GIVEN_UP: weakref.WeakKeyDictionary[Module, dict[Hashable, Obstacle]] = weakref.WeakKeyDictionary()


def try_again(module: Module) -> None:
    _EFFORTS.clear()
    _GIVEN_UP.pop(module, None)


def _fingerprint(key: Hashable, modules: Sequence[Module]) -> Hashable:
    """It leaves out numbers, which differ between the layers of one model."""
    shapes = [x.shape for each in modules for x in each._parameters.values() if x is not None]
    options = [
        id(x) if callable(x) else x
        for each in modules
        for name, x in vars(each).items()
        if not name.startswith("_")
        and name != "forward"
        and (callable(x) or type(x) in (bool, str))
    ]
    return key, *shapes, *options


def give_up(key: Hashable, module: Module, inner: Sequence[Module], obstacle: Obstacle) -> None:
    _EFFORTS[_fingerprint(key, [module, *inner])] = obstacle
    _GIVEN_UP.setdefault(module, {})[key] = obstacle


def why_given_up(key: Hashable, module: Module) -> Obstacle | None:
    return _GIVEN_UP[module].get(key) if _GIVEN_UP and module in _GIVEN_UP else None


def trace_of(key: Hashable, inner: Sequence[Module], call: tuple[Any, ...]) -> "Trace | Obstacle":
    """``call`` is the function, the block, and their arguments. A key of None keeps nothing."""
    kept = _TRACES.get(key, [])
    for trace in kept:
        if trace.holds(call[0], inner, *call[1:]):
            if trace is not kept[0]:
                _TRACES[key] = [trace, *(each for each in kept if each is not trace)]
            return trace
    # Late, since it imports Dynamo.
    from torch_ext._swap.trace import Trace
    from torch_ext._swap.tracer import UntraceableError

    fingerprint = _fingerprint(key, [call[1], *inner])
    effort = 0 if key is None else _EFFORTS.get(fingerprint, 0)
    if isinstance(effort, Obstacle):
        return effort
    if effort == _MOST_TRACES:
        return _TOO_MANY
    try:
        trace = Trace(call[0], inner, *call[1:])
    except UntraceableError as error:
        return Obstacle(str(error), "none: the blocks inside it are fused on their own")
    if key is not None:
        _EFFORTS[fingerprint], _TRACES[key] = effort + 1, [trace, *kept][:_MOST_KEPT]
    return trace
