"""Serves ATen's own products on CUDA from our kernels."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from torch_ext._library import BUILD, ops, refuse_cuda

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_enabled = False


def is_overridden() -> bool:
    return _enabled


def _switch(enabled: bool) -> None:
    global _enabled
    if BUILD["cuda"]:
        ops._override_matmul(enabled)
    elif enabled and torch.cuda.is_available():
        refuse_cuda()
    _enabled = enabled


class override_matmul:
    """Serves ATen's ``mm``, ``addmm``, ``bmm`` and ``baddbmm`` on CUDA from our Hopper kernel.

    It holds for the whole process, and reaches code that :func:`torch_ext.nn.convert` cannot, such
    as ``x @ self.weight.T``. Like ``torch.set_grad_enabled``, it is a call, a context manager or a
    decorator. Do not switch it while another thread multiplies.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(
                f"override_matmul: expected enabled to be a bool, got {type(enabled).__name__}"
            )
        self._enabled, self._previous = enabled, _enabled
        _switch(enabled)

    def __enter__(self) -> None:
        _switch(self._enabled)

    def __exit__(self, *exception: object) -> None:
        _switch(self._previous)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        _switch(self._previous)

        @functools.wraps(function)
        def overridden(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with override_matmul(self._enabled):
                return function(*args, **kwargs)

        return overridden
