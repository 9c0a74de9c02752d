"""Warns, once for each model and cause, that an option of ``convert`` is not honoured."""

import warnings
import weakref
from collections.abc import Iterable

import torch
from torch.nn import Module

PREFIX = "torch_ext: "
# Not on the modules, which would carry it into their copies and pickles.
_SAID: weakref.WeakKeyDictionary[Module, set[str]] = weakref.WeakKeyDictionary()


def share_warnings(model: Module, modules: Iterable[Module]) -> None:
    """What one of the modules has said, the others do not repeat."""
    said = _SAID.setdefault(model, set())
    for module in modules:
        _SAID[module] = said


def forget_warnings(module: Module) -> None:
    _SAID.pop(module, None)


def warn(message: str) -> None:
    """Dynamo runs this while it traces, and leaves it out of the graph."""
    warnings.warn(PREFIX + message, stacklevel=3)


def warn_once(module: Module, message: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        # Dynamo would guard on the table. Python's default filter drops the repeats.
        warn(message)
    elif message not in (said := _SAID.setdefault(module, set())):
        said.add(message)
        warn(message)
