"""One call of a Transformers language model whose loss is to be fused.

The model's own ``forward`` runs, on a view of the model whose head defers its logits. Code
can tell those from a tensor in many ways, so only a ``forward`` of Transformers itself gets them.
The tests read each of those for what could tell.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module

from torch_ext._layers.linear import Linear
from torch_ext._layers.precision import wants_fp8
from torch_ext._layers.unmet import warn_once
from torch_ext._ops.blas import is_plain
from torch_ext._swap.classes import wrapped_by
from torch_ext._swap.deferred_logits import DeferredLogits, HeadCall, made_real
from torch_ext._swap.obstacles import (
    Obstacle,
    device_obstacle,
    global_obstacle,
    has_hooks,
    layer_obstacle,
    operands_of,
    report,
    unusual_operands,
)
from torch_ext._swap.recomputation import as_in_forward

#: The attribute of a model whose loss was asked for. It has the name of the head, or None.
HEAD = "_torch_ext_head"
_BY_HAND = "call tx.linear_cross_entropy there"
OWN_FORWARD = Obstacle(
    "has a forward that another tool replaced", "convert first, or drop the tool"
)
NO_LANGUAGE_MODEL = Obstacle("is no language model of Transformers", _BY_HAND)
# Calls that are meant to return logits.
_EVALUATES = Obstacle("is in evaluation mode", "model.train()")
_NO_LABELS = Obstacle("got no labels", "pass labels")


def warn_unfused(model: Module, obstacle: Obstacle) -> None:
    warn_once(
        model,
        f"fuse_loss=True is not honoured for {type(model).__name__}. "
        f"Reason: {obstacle.reason}. Cure: {obstacle.cure}.",
    )


def language_models(model: Module) -> list[Module]:
    """The outermost Transformers models. One inside another may owe its logits to that."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(model, modeling.PreTrainedModel):
        return [model]
    return [found for child in model.children() for found in language_models(child)]


def _is_from_transformers(function: Any) -> bool:
    """By the globals of each layer of wrapping, since a wrapper copies ``__module__``."""
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in wrapped_by(function)]
    return all(home.startswith("transformers.") for home in homes)


def distrust_of(cls: Any) -> Obstacle | None:
    """Why the ``forward`` of ``cls`` cannot be trusted with a stand-in, if it cannot."""
    author = next(base for base in cls.__mro__ if "forward" in vars(base))
    if not _is_from_transformers(cls.forward):
        if author.__module__.startswith("transformers."):
            return OWN_FORWARD
        return Obstacle("has a forward from outside Transformers", _BY_HAND)
    names = set(inspect.unwrap(cls.forward).__code__.co_names)
    # Other code may hand the logits to a kernel of its own, which takes only tensors.
    if "loss_function" not in names or {"super", "__class__", "apply"} & names:
        return Obstacle("has a forward that does not leave the loss to loss_function", _BY_HAND)
    for name in sorted(names - {"loss_function", *dir(Module)}):
        method = getattr(cls, name, None)
        if inspect.isfunction(method) and not _is_from_transformers(inspect.unwrap(method)):
            return Obstacle(f"has a {name} from outside Transformers", _BY_HAND)
    return None


def find_head(model: Any, cls: type) -> str | Obstacle:
    """The name of the head, if the ``forward`` of ``cls`` can be trusted with a stand-in."""
    if language_models(model) != [model] or (head := model.get_output_embeddings()) is None:
        return NO_LANGUAGE_MODEL
    if (obstacle := distrust_of(cls)) is not None:
        return obstacle
    names = [name for name, child in model.named_children() if child is head]
    return names[0] if names else Obstacle("has its head inside another module", _BY_HAND)


class _Head:
    """What ``forward`` finds in place of the head."""

    def __init__(self, head: Module) -> None:
        self._head, self._has_grad, self._is_open = head, torch.is_grad_enabled(), True
        self._calls: list[HeadCall] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, input: Any) -> Any:
        # A reentrant checkpoint needs tensors. It calls without gradients, and again in backward.
        if not (self._is_open and torch.is_grad_enabled() == self._has_grad and is_plain(input)):
            return self._head(input)
        self._calls.append(HeadCall(self._head, input))
        return self._calls[-1].logits()


class View:
    """What ``forward`` gets as ``self``. The model is untouched, so threads may share it."""

    def __init__(self, model: Module, name: str, head: _Head) -> None:
        object.__setattr__(self, "_viewed", (model, name, head))

    def __getattr__(self, name: str) -> Any:
        model, head_name, head = self._viewed
        return head if name == head_name else getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed[0], name, made_real(value, f"the attribute {name}"))


def _obstacle(model: Any, name: str, labels: Any) -> Obstacle | None:
    if not as_in_forward(model, "training", model.training):
        return _EVALUATES
    if labels is None:
        return _NO_LABELS
    # A pickle may ask for what convert would refuse.
    distrust: Obstacle | None = type(model)._distrust
    if distrust is not None:
        return distrust
    loss = model.loss_function
    is_causal = getattr(loss, "__name__", None) == "ForCausalLMLoss"
    if not (is_causal and loss.__module__ == "transformers.loss.loss_utils"):
        return Obstacle("has another loss_function than ForCausalLMLoss", _BY_HAND)
    if getattr(F.cross_entropy, "__module__", None) != "torch.nn.functional":
        return Obstacle("F.cross_entropy was replaced by another tool", "switch that patch off")
    head = getattr(model, name)
    if wants_fp8(head):
        return Obstacle(f"{name} is in FP8", "set its precision to None")
    obstacle = global_obstacle() or layer_obstacle(head, name, allow_fsdp=isinstance(head, Linear))
    # An FSDP unit shows its whole weight only while it is called.
    if obstacle is None and not has_hooks(head) and operands_of(head) is None:
        return device_obstacle(head.weight) or unusual_operands(name)
    return obstacle


def _without_stand_ins(value: Any) -> Any:
    """None for logits that only the loss needed. A tuple keeps its positions."""
    if isinstance(value, DeferredLogits):
        is_spared = value.call.is_fused and value.call.needed_by is None
        return None if is_spared else made_real(value, "the output")
    if type(value) in (tuple, list):
        return type(value)([_without_stand_ins(each) for each in value])
    if type(value) is dict:
        return {key: _without_stand_ins(each) for key, each in value.items()}
    if isinstance(value, dict) and hasattr(value, "to_tuple"):
        return type(value)(**{key: _without_stand_ins(each) for key, each in value.items()})
    return value


def _outcome(name: str, calls: list[HeadCall]) -> Obstacle | None:
    if not calls:
        return Obstacle(f"does not call {name} directly, on a plain tensor", _BY_HAND)
    for call in calls:
        if call.needed_by is not None:
            return Obstacle(f"needs its logits for {call.needed_by}", _BY_HAND)
    return None


def _report(model: Module, obstacle: Obstacle | None) -> None:
    report(model, "loss", obstacle)
    if obstacle is not None and obstacle is not _EVALUATES and obstacle is not _NO_LABELS:
        warn_unfused(model, obstacle)


def call_with_fused_loss(
    model: Module,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """``forward`` is the model's own, and ``names`` are those of its parameters."""
    name = getattr(model, HEAD, None)
    if name is None:
        return forward(model, *args, **kwargs)
    is_positional = "labels" in names[: len(args)]
    labels = args[names.index("labels")] if is_positional else kwargs.get("labels")
    if (obstacle := _obstacle(model, name, labels)) is not None:
        _report(model, obstacle)
        return forward(model, *args, **kwargs)
    head = _Head(getattr(model, name))
    view = type(model)._view(model, name, head)  # type: ignore[attr-defined]
    output = _without_stand_ins(forward(view, *args, **kwargs))
    head._is_open = False
    _report(model, _outcome(name, head._calls))
    return output
