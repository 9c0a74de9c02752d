"""Chooses the trace for a call. Blocks of one build share their traces, whose number is limited."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from torch_ext._ops.devices import can
from torch_ext._swap.obstacles import (
    UNUSUAL_TENSOR,
    Obstacle,
    device_obstacle,
    global_hook_obstacle,
)
from torch_ext._swap.recomputation import as_in_forward
from torch_ext._swap.survey import inner_obstacle

if TYPE_CHECKING:
    from torch_ext._swap.trace import Trace

_Function = TypeVar("_Function")
INNER_BLOCKS = "none: the blocks inside it are fused on their own"
# For one model's blocks of one kind, in one mode. Sizes of 1 and a frozen input take some.
_MOST_TRACES = 6
# The steps that may be traced after a convert, for all blocks with the same classes in one mode.
# That takes some ten seconds: a dozen decoder layers of different widths, or sixty MLPs.
_MOST_STEPS, _LEAST_STEPS, _STEPS_OF_FAILURE = 1500, 25, 100
# So that no trace drives out another that is still in use.
_MOST_KEPT = 2 * _MOST_STEPS // _LEAST_STEPS
_TOO_MANY = Obstacle("would need too many traces", "keep its attributes alike, and convert again")
_TRANSFORMED = Obstacle("runs under another tracer, transform or mode", "call it plainly")
_NO_TENSOR = Obstacle("got no tensor as an argument", "pass its input directly")

_TRACES: dict[Hashable, list["Trace"]] = {}
# By fingerprint: how many traces were made, or why none can be. Thus a layer spares its siblings.
_EFFORTS: dict[Hashable, int | Obstacle] = {}
_STEPS: Counter[Hashable] = Counter()
# By block and key: the last obstacle, and the calls that it has stopped.
_REFUSED: weakref.WeakKeyDictionary[Module, dict[Hashable, tuple[Obstacle, int]]]
_REFUSED = weakref.WeakKeyDictionary()
#: A user's ``torch.compile`` that has given up on a block's frame would trace what chooses a trace.
never_traced: Callable[[_Function], _Function] = torch._disable_dynamo  # type: ignore[attr-defined, assignment]


class Call(NamedTuple):
    """``function(module, *args, **kwargs)``."""

    function: Any
    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Refusal(NamedTuple):
    obstacle: Obstacle
    #: If tracing has just failed.
    fingerprint: Hashable = None

    def remember(self) -> None:
        """Once the call has run as written, since a call that is simply wrong is refused too."""
        if self.fingerprint is not None:
            _EFFORTS[self.fingerprint] = self.obstacle


def try_again(module: Module) -> None:
    _EFFORTS.clear()
    _STEPS.clear()
    _REFUSED.pop(module, None)


def _fingerprint(key: Hashable, call: Call, inner: Sequence[Module]) -> Hashable:
    """Numbers differ between the layers of one model, so it only tells which rates are 0."""
    modules, values = (call.module, *inner), [*call.args, *call.kwargs.values()]
    shapes = [x.shape for each in modules for x in each._parameters.values() if x is not None]
    for each in modules:
        values += [x for name, x in vars(each).items() if name[0] != "_" and name != "forward"]
    options = [x if type(x) is str else bool(x) for x in values if type(x) in (bool, str, float)]
    return key, *shapes, *options, *(id(x.__code__) for x in values if type(x) is FunctionType)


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


def without_modes() -> AbstractContextManager[Any]:
    """They see the graph run, and play no part in choosing it."""
    if torch.compiler.is_exporting():
        return _as_outside_export()
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def _new_trace(call: Call, inner: Sequence[Module]) -> "Trace | Obstacle":
    # Late, since it imports Dynamo.
    from torch_ext._swap.refusals import UntraceableError
    from torch_ext._swap.trace import Trace

    try:
        return Trace(call, inner)
    except UntraceableError as error:
        return Obstacle(str(error), INNER_BLOCKS)


def _kept_or_new(key: Hashable, call: Call, inner: list[Module]) -> "Trace | Refusal":
    kept = _TRACES.get(key, [])
    for trace in kept:
        if trace.guards.hold(call, inner):
            if trace is not kept[0]:
                _TRACES[key] = [trace, *(each for each in kept if each is not trace)]
            return trace
    obstacle, calls = _REFUSED.get(call.module, {}).get(key, (None, 0))
    # A fingerprint takes long, so a block that is refused looks for a change less and less often.
    if obstacle is None or calls.bit_count() == 1:
        fingerprint = _fingerprint(key, call, inner)
        effort = _EFFORTS.get(fingerprint, 0)
        if isinstance(effort, int) and effort < _MOST_TRACES and _STEPS[key] < _MOST_STEPS:
            if isinstance(new := _new_trace(call, inner), Obstacle):
                _STEPS[key] += _STEPS_OF_FAILURE
                return Refusal(new, fingerprint)
            _STEPS[key] += max(new.steps, _LEAST_STEPS)
            _EFFORTS[fingerprint], _TRACES[key] = effort + 1, [new, *kept][:_MOST_KEPT]
            return new
        obstacle = effort if isinstance(effort, Obstacle) else _TOO_MANY
    _REFUSED.setdefault(call.module, {})[key] = obstacle, calls + 1
    return Refusal(obstacle)


def _choose(call: Call, inner: list[Module]) -> "Trace | Refusal":
    module, given = call.module, (*call.args, *call.kwargs.values())
    first = next((x for x in given if isinstance(x, Tensor)), None)
    if first is None:
        return Refusal(_NO_TENSOR)
    if _is_transformed():
        return Refusal(_TRANSFORMED)
    device, is_exporting = first.device, torch.compiler.is_exporting()
    is_usual = type(first) in (Tensor, torch.nn.Parameter) or is_exporting
    if not (is_usual and can(device, "run")) or first.is_nested:
        return Refusal(device_obstacle(first) or UNUSUAL_TENSOR)
    if obstacle := global_hook_obstacle() or inner_obstacle(module, inner, device):
        return Refusal(obstacle)
    if is_exporting:
        with without_modes():
            new = _new_trace(call, inner)
        return Refusal(new) if isinstance(new, Obstacle) else new
    # Addresses, since a parametrised module's class would keep the module alive.
    classes = tuple(map(id, map(type, (module, *inner, *given))))
    modes = module.training, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
    with without_modes():
        return _kept_or_new((classes, modes, first.dtype, device), call, inner)


def choose(call: Call, inner: list[Module]) -> "Trace | Refusal":
    """``inner`` are the modules that the call may run. A recomputation gets the same answer."""
    return as_in_forward(call.module, "trace", _choose, call, inner)
