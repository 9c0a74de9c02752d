"""Serves ATen's own products on CUDA from our kernels."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

import torch

from torch_ext._library import BUILD, ops, refuse_cuda

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Request:
    """A plain call, or a ``with`` block that is open."""

    owner: "override_matmul"
    enabled: bool
    is_block: bool
    thread: int = field(default_factory=threading.get_ident)


# The latest holds. Blocks of several threads end in any order, so each takes out only its own.
_requests: list[_Request] = []
_lock = threading.Lock()


def is_overridden() -> bool:
    requests = _requests
    return bool(requests) and requests[-1].enabled


def _switch(requests: list[_Request]) -> None:
    global _requests
    enabled = bool(requests) and requests[-1].enabled
    if enabled != is_overridden():
        if BUILD["cuda"]:
            ops._override_matmul(enabled)
        elif enabled and torch.cuda.is_available():
            refuse_cuda()
    _requests = requests


def _of_this_thread() -> list[_Request]:
    return [request for request in _requests if request.thread == threading.get_ident()]


def _without(ended: list[_Request]) -> list[_Request]:
    return [request for request in _requests if request not in ended]


class override_matmul:
    """Serves ATen's ``mm``, ``addmm``, ``bmm`` and ``baddbmm`` on CUDA from our Hopper kernel.

    It holds for the whole process, and reaches code that :func:`torch_ext.nn.convert` cannot, such
    as ``x @ self.weight.T``. Like ``torch.set_grad_enabled``, it is a call, a context manager or a
    decorator. The blocks of several threads may overlap: the latest that is still open holds. Do
    not turn it on or off while another thread multiplies.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(
                f"override_matmul: expected enabled to be a bool, got {type(enabled).__name__}"
            )
        self._enabled = enabled
        with _lock:
            # Of two plain calls in a row, the first can never hold again.
            latest = _of_this_thread()[-2:]
            is_hidden = len(latest) == 2 and not any(request.is_block for request in latest)
            _switch([*_without(latest[:1] if is_hidden else []), _Request(self, enabled, False)])

    def _without_the_call(self) -> list[_Request]:
        """Making the object counted as a plain call, until it turned out to be more."""
        return _without([each for each in _requests if each.owner is self and not each.is_block])

    def __enter__(self) -> None:
        with _lock:
            _switch([*self._without_the_call(), _Request(self, self._enabled, True)])

    def __exit__(self, *exception: object) -> None:
        with _lock:
            own = _of_this_thread()
            # A generator's block may end in another thread than it began in.
            block = [each for each in (*_requests, *own) if each.owner is self][-1]
            inside = own[own.index(block) :] if block in own else []
            _switch(_without([block, *(each for each in inside if not each.is_block)]))

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        with _lock:
            _switch(self._without_the_call())

        @functools.wraps(function)
        def overridden(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return overridden
