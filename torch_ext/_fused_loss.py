"""One call of a Transformers language model whose loss is to be fused.

The model's own ``forward`` runs, on a view of the model whose head defers its logits.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module

from torch_ext._blas import is_plain
from torch_ext._deferred_logits import DeferredLogits, HeadCall, made_real
from torch_ext._linear import Linear
from torch_ext._obstacles import (
    Obstacle,
    global_obstacle,
    has_hooks,
    layer_obstacle,
    operands_of,
    report,
    unusual_operands,
)
from torch_ext._precision import wants_fp8

#: The attribute of a model whose loss was asked for. It has the name of the head, or None.
HEAD = "_torch_ext_head"
_BY_HAND = "call tx.linear_cross_entropy there"
OWN_FORWARD = Obstacle(
    "has a forward that another tool replaced", "convert first, or drop the tool"
)


def language_models(model: Module) -> list[Module]:
    """The outermost Transformers models. One inside another may owe its logits to that."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(model, modeling.PreTrainedModel):
        return [model]
    return [found for child in model.children() for found in language_models(child)]


def find_head(model: Any, cls: type) -> str | Obstacle:
    """The name of the head, if the ``forward`` of ``cls`` can be trusted with a stand-in."""
    if language_models(model) != [model] or (head := model.get_output_embeddings()) is None:
        return Obstacle("is no language model of Transformers", _BY_HAND)
    author = next(base for base in cls.__mro__ if "forward" in vars(base))
    forward = inspect.unwrap(vars(author)["forward"])
    if forward.__module__ != author.__module__ or not inspect.isfunction(forward):
        return OWN_FORWARD
    code = forward.__code__
    # Other code may hand the logits to a kernel of its own, which takes only tensors.
    if "loss_function" not in code.co_names or {"super", "__class__", "apply"} & set(code.co_names):
        return Obstacle("has a forward that does not leave the loss to loss_function", _BY_HAND)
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
    if not model.training:
        return Obstacle("is in evaluation mode", "model.train()")
    if labels is None:
        return Obstacle("got no labels", "pass labels")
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
        return unusual_operands(name)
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
        report(model, "loss", obstacle)
        return forward(model, *args, **kwargs)
    head = _Head(getattr(model, name))
    view = type(model)._view(model, name, head)  # type: ignore[attr-defined]
    output = _without_stand_ins(forward(view, *args, **kwargs))
    head._is_open = False
    report(model, "loss", _outcome(name, head._calls))
    return output
