"""One call of a Transformers language model whose loss is to be fused."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_ext._layers.linear import Linear
from torch_ext._layers.precision import wants_fp8
from torch_ext._layers.unmet import warn_once
from torch_ext._swap.classes import wrapped_by
from torch_ext._swap.continuation import Cut, cut_at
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
from torch_ext._swap.traced_loss import BY_HAND, run_head, without_spared

#: The attribute of a model whose loss was asked for. It has the name of the head, or None.
HEAD = "_torch_ext_head"
OWN_FORWARD = Obstacle(
    "has a forward that another tool replaced",
    "convert first, or drop the tool; with TRL, call convert_trainer",
)
NO_LANGUAGE_MODEL = Obstacle("is no language model of Transformers", BY_HAND)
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


def _finish(model: Any, hidden: Any, *others: Any) -> Any:
    name = getattr(model, HEAD)
    called = type(model)._cuts[name].called
    output, obstacle = run_head(model, getattr(model, name), called, hidden, others)
    _report(model, obstacle)
    return output


@functools.cache
def cut_of(cls: Any, forward: Any, head: str) -> Cut | Obstacle:
    """A decorator sees the output without its logits, which only those of Transformers allow."""
    *decorators, _ = wrapped_by(forward)
    # By their globals, since a wrapper copies ``__module__``.
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in decorators]
    if not all(home.startswith("transformers.") for home in homes):
        return Obstacle("has a forward with a decorator from outside Transformers", BY_HAND)
    cut = cut_at(forward, head, _finish)
    if isinstance(cut, Cut):
        return cut
    author = next(base for base in cls.__mro__ if "forward" in vars(base))
    return Obstacle(cut, BY_HAND) if forward.__module__ == author.__module__ else OWN_FORWARD


def find_head(model: Any, cls: Any) -> str | Obstacle:
    """The name of the head, if the ``forward`` of ``cls`` can be cut there."""
    if language_models(model) != [model] or (head := model.get_output_embeddings()) is None:
        return NO_LANGUAGE_MODEL
    names = [name for name, child in model.named_children() if child is head]
    if not names:
        return Obstacle("has its head inside another module", BY_HAND)
    cut = cut_of(cls, cls.forward, names[0])
    return cut if isinstance(cut, Obstacle) else names[0]


def prepare_cut(model: Any) -> None:
    """Ahead of the first call, which the user's ``torch.compile`` may trace."""
    if name := vars(model).get(HEAD):
        original = type(model)._original
        type(model)._cuts[name] = cut_of(original, original.forward, name)


def _obstacle(model: Any, name: str, labels: Any) -> Obstacle | None:
    if not as_in_forward(model, "training", bool, model.training):
        return _EVALUATES
    if labels is None:
        return _NO_LABELS
    # A pickle may ask for what convert would refuse.
    if isinstance(cut := type(model)._cuts[name], Obstacle):
        return cut
    head = getattr(model, name)
    if wants_fp8(head):
        return Obstacle(f"{name} is in FP8", "set its precision to None")
    obstacle = global_obstacle() or layer_obstacle(head, name, allow_fsdp=isinstance(head, Linear))
    # An FSDP unit shows its whole weight only while it is called.
    if obstacle is None and not has_hooks(head) and operands_of(head) is None:
        return device_obstacle(head.weight) or unusual_operands(name)
    return obstacle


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
    output = type(model)._cuts[name].forward(model, *args, **kwargs)  # type: ignore[attr-defined]
    return without_spared(output)
