"""Runs a language model's head, and the rest of its ``forward``, through one rewritten graph."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ext._ops.blas import is_plain
from torch_ext._ops.products import plain_linear
from torch_ext._swap import traces
from torch_ext._swap.obstacles import (
    UNUSUAL_TENSOR,
    Obstacle,
    are_operands,
    has_hooks,
    operands_of,
)

BY_HAND = "call tx.linear_cross_entropy there"
#: Holds the place of logits that only the loss needed, while an output may still become a tuple.
SPARED = ...
_OWN_OUTPUT = "returns no tuple, dict or ModelOutput"
_Operands = tuple[Tensor, Tensor | None]


class Outcome(NamedTuple):
    output: Any
    obstacle: Obstacle | None


def _fields(output: Any) -> dict[Any, Any] | None:
    """None for a container that we do not know. A key of a tuple is a position."""
    if isinstance(output, Tensor):
        return {"loss": output}
    if type(output) in (tuple, list):
        return dict(enumerate(output))
    is_known = type(output) is dict or (isinstance(output, dict) and hasattr(output, "to_tuple"))
    return dict(output.items()) if is_known else None


def with_fields(output: Any, changed: dict[Any, Any]) -> Any:
    """With other values under those keys. A dict is changed in place."""
    if not changed:
        return output
    if isinstance(output, Tensor):
        return changed["loss"]
    if not isinstance(output, dict):
        return type(output)([changed.get(index, each) for index, each in enumerate(output)])
    for key, value in changed.items():
        output[key] = value
    return output


def without_spared(output: Any) -> Any:
    """A ``ModelOutput`` has no key for a field that is None."""
    spared = [key for key, value in (_fields(output) or {}).items() if value is SPARED]
    output = with_fields(output, dict.fromkeys(spared))
    if spared and hasattr(output, "to_tuple"):
        OrderedDict.__delitem__(output, "logits")
    return output


def _head_and_rest(
    model: Module, hidden: Tensor, operands: _Operands, rest: Any, *variables: Any
) -> tuple[Any, str | None]:
    """Only Dynamo runs this. It gives the output, and why that still has its logits."""
    from torch_ext._match.loss import are_logits, ask_for_loss
    from torch_ext._swap.questions import ask

    logits = plain_linear(hidden, operands[0], operands[1], None)
    output = rest(logits, *variables)
    if (fields := _fields(output)) is None:
        return output, _OWN_OUTPUT
    key = "logits" if isinstance(output, dict) else 1
    has_logits = isinstance(fields.get(key), Tensor) and ask(are_logits, logits, fields[key])
    reason = ask(ask_for_loss, logits)
    if reason or not has_logits:
        return output, reason
    if not hasattr(output, "to_tuple"):
        return with_fields(output, {key: SPARED}), None
    # A new one, since Dynamo would hand the old one's constructor its arguments again.
    given = {name: x for name, x in fields.items() if name in output.__dataclass_fields__}
    new = type(output)(**{**given, key: SPARED})
    return with_fields(new, {name: x for name, x in fields.items() if name not in given}), None


@traces.never_traced
def _fused(model: Module, called: tuple[str, ...], arguments: tuple[Any, ...]) -> Any:
    """The output, or else a refusal with nothing run."""
    children = [x for name in called if (x := model._modules.get(name)) is not None]
    children += [x for x in arguments if isinstance(x, Module) and x is not model]
    call = traces.Call(_head_and_rest, model, arguments, {})
    trace = traces.choose(call, [x for child in children for x in child.modules()])
    if isinstance(trace, traces.Refusal):
        return trace
    if not trace.has_fused("loss"):
        reason = trace.answer or trace.why_unfused("loss") or _OWN_OUTPUT
        return traces.Refusal(Obstacle(reason, BY_HAND))
    return trace.run(call)[0]


class _InsideUnit(NamedTuple):
    """An FSDP unit shows its whole weight only while it is called, so it is called on this.

    It finds ``hidden`` as in any tuple of inputs, and ``F.linear`` hands over the weight.
    """

    hidden: Tensor
    run: Callable[[Tensor, _Operands], Any]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        call, weight, bias = args
        return call.run(call.hidden, (weight, bias))


def _learns(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


@traces.never_traced
def _through_fsdp(
    model: Module, head: Module, called: tuple[str, ...], hidden: Tensor, others: tuple[Any, ...]
) -> tuple[Any, Tensor | None]:
    """As :func:`_fused`. A refusal comes with the logits."""
    output: Any = traces.Refusal(UNUSUAL_TENSOR)

    def run(hidden: Tensor, operands: _Operands) -> Any:
        nonlocal output
        if not are_operands(*operands):
            return F.linear(hidden, *operands)
        output = _fused(model, called, (hidden, operands, *others))
        if isinstance(output, traces.Refusal):
            return plain_linear(hidden, operands[0], operands[1], None)
        # The unit must see what will get a gradient. It would round that, were it not complex.
        learning = filter(_learns, (_fields(output) or {}).values())
        return [x.to(torch.promote_types(x.dtype, torch.complex64)) for x in learning]

    results = head(_InsideUnit(hidden, run))
    if isinstance(output, traces.Refusal):
        return output, results
    learning = {key: x for key, x in (_fields(output) or {}).items() if _learns(x)}
    pairs = zip(learning.items(), results, strict=True)
    return with_fields(output, {key: y.real.to(x.dtype, copy=True) for (key, x), y in pairs}), None


def run_head(
    model: Module, head: Module, called: tuple[str, ...], hidden: Any, others: tuple[Any, ...]
) -> Outcome:
    """``others`` are the rest of ``forward`` and its variables, which call those modules."""
    output, logits = traces.Refusal(UNUSUAL_TENSOR), None
    if is_plain(hidden) and has_hooks(head):
        output, logits = _through_fsdp(model, head, called, hidden, others)
    elif is_plain(hidden):
        operands: Any = operands_of(head)
        if torch.compiler.is_dynamo_compiling():
            result, reason = _head_and_rest(model, hidden, operands, *others)
            return Outcome(result, Obstacle(reason, BY_HAND) if reason else None)
        output = _fused(model, called, (hidden, operands, *others))
    if not isinstance(output, traces.Refusal):
        return Outcome(output, None)
    result = others[0](head(hidden) if logits is None else logits, *others[1:])
    output.remember()
    is_ours = output.obstacle.cure == traces.INNER_BLOCKS
    return Outcome(
        result, Obstacle(output.obstacle.reason, BY_HAND) if is_ours else output.obstacle
    )
