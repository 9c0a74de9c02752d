"""Runs the head that TRL's trainers give their models as ``linear_logprobs``.

TRL has no registry for it. The model's ``forward`` is TRL's function, so a copy of that gets ours
behind the name of TRL's kernel. Other models keep TRL's.
"""

import inspect
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._layers.unmet import warn_once
from torch_ext._ops.blas import is_plain
from torch_ext._ops.blocks import linear_logprobs
from torch_ext._swap.classes import replace_forward, with_globals, wrapped_by

_KERNEL, _STOCK = "_ChunkedLogProbFunction", "_torch_ext_stock"
_OFFERED = {"log_probs", "entropy", "mean_logits", "is_top1"}


def _logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...] | None:
    """It has the parameters and the results of TRL's kernel. None if only that can do the call."""
    is_offered = set(outputs) <= _OFFERED and support_ids is None and score_ids is None
    # TRL gathers a weight of ZeRO-3 again in its own backward pass.
    is_whole = is_plain(hidden) and is_plain(weight) and not hasattr(weight, "ds_id")
    if not (is_offered and is_whole and logit_scale > 0):
        return None
    if vocab_size is not None:
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    if not torch.is_autocast_enabled(hidden.device.type):
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    # TRL scales the logits before their cap.
    found = linear_logprobs(
        hidden,
        weight,
        targets,
        bias,
        temperature=temperature / logit_scale,
        softcap=final_logit_softcapping and final_logit_softcapping / logit_scale,
        statistics=set(outputs) != {"log_probs"},
    )
    statistics = {"entropy": found.entropy, "log_sum_sq_probs": None}
    statistics |= {"mean_logits": found.mean_logit, "is_top1": found.is_top1}
    return found.logprobs, *(x if name in outputs else None for name, x in statistics.items()), None


def _head_of(model: Module) -> Any:
    """TRL's function or our copy of it, also under accelerate's wrappers."""
    for function in wrapped_by(vars(model).get("forward")):
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.startswith("trl.") and "fused_lm_head" in (function.__kwdefaults__ or ()):
            return function
    return None


def has_trl_head(model: Module) -> bool:
    return _head_of(model) is not None


def asks_for_more(model: Module) -> bool:
    """Whether its head gives figures that ours does not."""
    head = _head_of(model)
    return (
        bool(head)
        and not set(inspect.getclosurevars(head).nonlocals.get("outputs", ())) <= _OFFERED
    )


def _is_known(function: FunctionType) -> bool:
    kernel = function.__globals__.get(_KERNEL)
    if kernel is None or _KERNEL not in function.__code__.co_names:
        return False
    _, *theirs = inspect.signature(kernel.forward).parameters
    return theirs == [*inspect.signature(_logprobs).parameters]


def keep_trl_head(model: Module, whose: str) -> None:
    reason = f"torch_ext does not know those of {whose}"
    warn_once(model, f"{type(model).__name__} keeps TRL's own head and loss, since {reason}.")


def convert_head(model: Module) -> None:
    stock = _head_of(model)
    if _STOCK in stock.__globals__:
        return
    if not _is_known(stock):
        return keep_trl_head(model, "this version")

    def apply(*args: Any) -> Any:
        return _logprobs(*args) or stock.__globals__[_KERNEL].apply(*args)

    names = {_KERNEL: SimpleNamespace(apply=apply), _STOCK: stock}
    replace_forward(model, stock, with_globals(stock, stock.__globals__ | names))


def revert_head(model: Module) -> None:
    if (ours := _head_of(model)) and _STOCK in ours.__globals__:
        replace_forward(model, ours, ours.__globals__[_STOCK])
