"""Gives a checkpoint's recomputation the answers that its forward pass got.

A fused block saves other tensors than its layers do, and the two passes must save the same. Hooks
come and go between them, as ``FlopCounterMode``'s do. A reentrant checkpoint needs nothing, since
its first pass saves nothing.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

_Answer = TypeVar("_Answer")
# By the checkpoint's frame, and then by the question.
_ANSWERS: weakref.WeakKeyDictionary[Any, dict[Any, list[Any]]] = weakref.WeakKeyDictionary()
# By the hook of one recomputation, since a retained graph has several.
_REPLAYS: weakref.WeakKeyDictionary[Any, dict[Any, Iterator[Any]]] = weakref.WeakKeyDictionary()


def _frame_of(pack_hook: Any) -> tuple[object | None, bool]:
    """The checkpoint that the hook serves, and whether that is recomputing.

    PyTorch has no call for this. The forward pass's hook holds the frame, and the recomputation's
    holds a weak reference to it.
    """
    if getattr(pack_hook, "__module__", None) == "torch.utils.checkpoint":
        for cell in inspect.unwrap(pack_hook).__closure__ or ():
            held = cell.cell_contents
            frame = held() if isinstance(held, weakref.ref) else held
            if type(frame).__name__ == "_CheckpointFrame":
                return frame, frame is not held
    return None, False


def as_in_forward(
    subject: object, question: str, ask: Callable[..., _Answer], *args: Any
) -> _Answer:
    """``ask(*args)``, or in a recomputation what that gave at this point of the forward pass."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return ask(*args)
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    frame, recomputes = _frame_of(hooks[0]) if hooks else (None, False)
    if hooks is None or frame is None:
        return ask(*args)
    answers, key = _ANSWERS.setdefault(frame, defaultdict(list)), (id(subject), question)
    if not recomputes:
        answers[key].append(answer := ask(*args))
        return answer
    for answer in _REPLAYS.setdefault(hooks[0], {}).setdefault(key, iter(answers[key])):
        return answer
    return ask(*args)
