"""Runs a library's own code with other functions behind some of its global names.

The library is not patched: a copy of the function gets a copy of its globals.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch_ext._swap.classes import with_globals

Function = Callable[..., Any]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class Rebinding:
    """Follows the calls of one method through the functions of ``package``."""

    def __init__(self, package: str, replacements: Mapping[Any, Function]) -> None:
        self.package, self.replacements = package, replacements
        #: The owner, the name and the value of each function that the copies were made from.
        self.sources: list[tuple[Any, str, Any]] = []
        self._copies: dict[Function, Function] = {}

    def apply(self, function: Any) -> Function:
        """``function`` itself, if it reaches nothing that is replaced."""
        if function in self.replacements:
            return self.replacements[function]
        if function not in self._copies:
            self._copies[function] = function  # Ends a recursion.
            if function.__globals__.get("__name__", "").startswith(self.package + "."):
                self._copies[function] = self._copy(function)
        return self._copies[function]

    def _copy(self, function: FunctionType) -> Function:
        names = dict(function.__globals__)
        # With the name, torch.compile would guard the module's globals in place of these.
        module = sys.modules[names.pop("__name__")]
        used = sorted(set(_names(function.__code__)))
        called = {name: names[name] for name in used if type(names.get(name)) is FunctionType}
        ours = {name: self.apply(value) for name, value in called.items()}
        if ours == called:
            return function
        self.sources += [(module, name, value) for name, value in called.items()]
        return with_globals(function, names | ours)

    def method(self, cls: type, name: str, ours: Function) -> Function:
        """Calls ``ours``, until another tool patches the class or one of the sources."""
        stock = getattr(cls, name)
        sources = ((cls, name, stock), *self.sources)

        def method(*args: Any, **kwargs: Any) -> Any:
            for owner, attribute, value in sources:
                if getattr(owner, attribute) is not value:
                    return getattr(cls, name)(*args, **kwargs)
            return ours(*args, **kwargs)

        # torch.compile counts recompilations for each code object.
        method.__code__ = method.__code__.replace(co_name=f"{cls.__name__}_{name}")
        return functools.update_wrapper(method, stock)
