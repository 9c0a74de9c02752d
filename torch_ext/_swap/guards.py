"""Tells whether a trace holds for a call: by Dynamo's guards, and by what those leave out."""

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager
from torch.nn import Module

from torch_ext._swap.traces import Call


class _DynamosGuards(CheckFunctionManager):
    is_stale = False

    def invalidate(self, obj_str: str) -> None:
        """An object that they know by its address has died."""
        self.is_stale = True


def _is_spare(guard: Any) -> bool:
    """Hooks and wrappers are looked for before each call, and the harmless ones come and go."""
    keywords = getattr(guard.create_fn, "keywords", {})
    is_of_rotation = all(part in guard.name for part in ("_kernel_funcs", "rotary", ".forward"))
    return is_of_rotation or "_global_forward" in guard.name or keywords.get("attr") == "forward"


def _code_of(module: Module, name: str) -> Any:
    """What runs, whichever instance it is bound to. An instance's ``forward`` is judged apart."""
    found: Any = getattr(type(module) if name == "forward" else module, name, None)
    if type(found) is partial:
        found = found.func
    return getattr(found, "__code__", None)


def _methods(modules: Sequence[Module], traced: Sequence[CodeType]) -> list[tuple[int, str, Any]]:
    """Those that ran. Dynamo does not notice when one is replaced."""
    names = {code.co_name for code in traced if not code.co_name.startswith("__")} | {"forward"}
    # A trace is only offered to modules of the same classes, and one of each tells its forward.
    samples = {type(module): index for index, module in enumerate(modules)}.values()
    return [
        (index, name, code)
        for index, module in enumerate(modules)
        for name in {*(x for x in names if hasattr(type(module), x)), *vars(module)}
        if (code := _code_of(module, name))
        and (index in samples if name == "forward" else code in traced)
    ]


def _words(traced: Sequence[CodeType]) -> set[str]:
    return {x for code in traced for x in code.co_consts if isinstance(x, str) and x.isidentifier()}


def _marks(modules: Sequence[Module], words: set[str]) -> list[str]:
    """The attributes of their parameters that the code may have asked ``hasattr`` about."""
    parameters = (x for each in modules for x in each._parameters.values() if x is not None)
    return [name for x in parameters for name in x.__dict__ if name in words]


def _taken_for_granted(
    traced: Sequence[CodeType], objects: Iterable[Any]
) -> Iterator[Callable[[], Any]]:
    """Readers of what the code may have used, and Dynamo holds to be constant."""
    names = {name for code in traced for name in code.co_names}
    helpers = {type(x) for x in objects if hasattr(x, "__dict__") and not isinstance(x, Module)}
    for home in (torch, torch.nn.functional):
        if used := [name for name in names if inspect.isroutine(vars(home).get(name))]:
            yield partial(operator.itemgetter(*used), vars(home))
    for cls in helpers:
        for name in names:
            if getattr(inspect.getattr_static(cls, name, None), "__code__", None) in traced:
                yield partial(getattr, cls, name, None)
    if names & {"environ", "getenv"}:
        yield from (partial(os.getenv, word) for word in _words(traced) if word.isupper())
    if "is_initialized" in names and torch.distributed.is_available():
        yield torch.distributed.is_initialized


class Guards:
    def __init__(
        self, code: CodeType, traced: Any, modules: Sequence[Module], objects: Iterable[Any]
    ) -> None:
        """``objects`` are those whose attributes the code read."""
        guards = traced.output_graph.guards.inner
        guards -= {*filter(_is_spare, guards)}
        self._dynamos = _DynamosGuards(code, traced.output_graph)
        self._methods = _methods(modules, traced.traced_code)
        self._words = _words(traced.traced_code)
        self._marks = _marks(modules, self._words)
        self._facts = [(read, read()) for read in _taken_for_granted(traced.traced_code, objects)]

    def hold(self, call: Call, inner: Sequence[Module]) -> bool:
        function, module, args, kwargs = call
        given = {"function": function, "module": module, "args": args, "kwargs": kwargs}
        if self._dynamos.is_stale or not self._dynamos.guard_manager.check(given):
            return False
        for read, known in self._facts:
            if read() != known:
                return False
        modules = (module, *inner)
        if _marks(modules, self._words) != self._marks:
            return False
        return all(_code_of(modules[i], name) is code for i, name, code in self._methods)
