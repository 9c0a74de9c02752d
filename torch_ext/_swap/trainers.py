"""``convert_trainer``: converts the models of a trainer of Transformers or TRL."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module

from torch_ext._layers.unmet import warn_once
from torch_ext._ops.products import Precision
from torch_ext._swap.convert import convert
from torch_ext._swap.fused_loss import HEAD, language_models
from torch_ext._swap.trl_head import asks_for_more, has_trl_head, keep_trl_head

_Trainer = TypeVar("_Trainer")
# Through these, a subclass gets to see the logits.
_READERS = ("compute_loss", "training_step")
_PRECOMPUTED = (
    "the trainer has computed the reference's log-probabilities already, so they are rounded "
    "otherwise than the converted policy's. Without precompute_ref_log_probs the two agree exactly."
)


def _models_of(trainer: Any) -> list[Module]:
    found = [getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")]
    found += getattr(trainer, "teacher_models", {}).values()
    return [*dict.fromkeys(each for each in found if isinstance(each, Module))]


def _needs_logits(trainer: Any, base: type) -> bool:
    methods = (getattr(getattr(trainer, name), "__func__", None) for name in _READERS)
    is_own = any(x is not getattr(base, name) for x, name in zip(methods, _READERS, strict=True))
    return is_own or trainer.label_smoother is not None or trainer.compute_loss_func is not None


def convert_trainer(
    trainer: _Trainer,
    filter: Callable[[str, Module], bool] | None = None,
    *,
    precision: Precision | None = None,
) -> _Trainer:
    """Converts a trainer's model, and any reference or teacher model alike, before training.

    TRL's head for log-probabilities becomes :func:`linear_logprobs`. With Transformers' own
    ``Trainer`` the loss is fused, unless the trainer reads the logits.

    Args:
        trainer: a ``transformers.Trainer``, as those of TRL are.
        filter: as in :func:`convert`.
        precision: as in :func:`convert`.
    """
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if base is None or not isinstance(trainer, base):
        raise TypeError(
            "convert_trainer: expected trainer to be a transformers.Trainer, "
            f"got {type(trainer).__name__}"
        )
    given: Any = trainer
    is_of_trl = any(cls.__module__.startswith("trl.") for cls in type(given).__mro__)
    models = _models_of(given)
    # A policy and its reference must round alike, so both keep TRL's head or neither.
    keeps_heads = any(asks_for_more(each) for model in models for each in model.modules())

    def convert_one(model: Module) -> Module:
        inner: list[Any] = language_models(model)
        speakers = [each for each in inner if each.get_output_embeddings() is not None]
        has_head = any(map(has_trl_head, model.modules()))
        needs_logits = _needs_logits(given, base)
        # An earlier trainer may have done without them.
        for each in speakers if needs_logits else ():
            vars(each).pop(HEAD, None)
        is_asked = has_head or bool(speakers and not needs_logits)
        convert(model, filter, fuse_loss=is_asked and not keeps_heads, precision=precision)
        if is_of_trl and speakers and not is_asked:
            keep_trl_head(speakers[0], "this trainer")
        return model

    for model in models:
        convert_one(model)
    if getattr(given, "precompute_ref_logps", False):
        warn_once(given.model, _PRECOMPUTED)
    if make := given.model_init:
        # Each call of train() builds the model anew.
        given.model_init = functools.wraps(make)(lambda *args: convert_one(make(*args)))
    return trainer
