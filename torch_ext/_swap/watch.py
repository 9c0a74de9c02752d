"""Runs a module's ``forward`` on stand-ins, and notes every attribute that it reads.

The code gets no real object: the module, its globals and its closures are all watched. So it has no
side effect, and does the same again for as long as the noted reads give the same values.
"""

import enum
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module, ModuleList, Sequential


class Unknown(Exception):
    """The code does something that cannot be followed."""


class _Missing:
    """Stands for an attribute that is not there."""


class Read(NamedTuple):
    """One attribute of an earlier read's value. The module itself has the index 0."""

    owner: int
    name: str
    #: What must stay: "value", "identity", "type", "method", "partial", "keys" or "presence".
    keeps: str
    expected: Any
    path: str


def read_again(module: Module, reads: tuple[Read, ...]) -> list[Any]:
    """The module and the value of each read, up to the first that has changed."""
    values: list[Any] = [module]
    for owner, name, keeps, expected, _ in reads:
        value: Any = getattr(values[owner], name, _Missing)
        if keeps == "presence":
            holds = value is not None and value is not _Missing
        elif keeps == "type":
            holds = type(value) is expected
        elif keeps == "value":
            holds = type(value) is type(expected) and value == expected
        elif keeps == "identity":
            holds = value is expected
        elif keeps == "method":
            is_own = isinstance(value, MethodType) and value.__self__ is values[owner]
            holds = is_own and value.__func__ is expected
        elif keeps == "partial":
            is_same = isinstance(value, partial) and value.func is expected[0]
            holds = is_same and value.args == expected[1] and value.keywords == expected[2]
        else:
            holds = tuple(value) == expected
        if not holds:
            break
        values.append(value)
    return values


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, enum.Enum)


class _Watched:
    """Stands for an object that is no constant. ``index`` is None outside the module."""

    def __init__(self, watcher: "Watcher", value: Any, index: int | None) -> None:
        object.__setattr__(self, "watched", (watcher, value, index))

    def __getattribute__(self, name: str) -> Any:
        watcher, value, index = _open(self)
        return watcher.read(value, index, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watcher, value, index = _open(self)
        return watcher.call(value, index, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        watcher, value, index = _open(self)
        return iter(watcher.children(value, index))

    def __getitem__(self, position: int) -> Any:
        return list(iter(self))[position]

    def _refuse(self, *args: Any) -> Any:
        raise Unknown

    __setattr__ = __delattr__ = __bool__ = __eq__ = __ne__ = __repr__ = _refuse


def _open(watched: _Watched) -> tuple["Watcher", Any, int | None]:
    return object.__getattribute__(watched, "watched")  # type: ignore[no-any-return]


_BUILTINS = {f.__name__: f for f in (getattr, hasattr, enumerate, range, zip, int, float, min, max)}


class _Globals(dict[str, Any]):
    def __init__(self, watcher: "Watcher", real: dict[str, Any]) -> None:
        super().__init__(__builtins__=_BUILTINS)
        self.watcher, self.real = watcher, real

    def __missing__(self, name: str) -> Any:
        return self.watcher.outside(self.real[name])


class Watcher:
    """Follows ``root`` as if it and all its modules were in the mode ``training``.

    ``functions`` are called in place of their keys, and ``call_layer(index, ...)`` in place of each
    module that ``is_layer``.
    """

    def __init__(
        self,
        root: Module,
        training: bool,
        functions: Mapping[Any, Callable[..., Any]],
        is_layer: Callable[[Module], bool],
        call_layer: Callable[..., Any],
    ) -> None:
        self.training, self.functions = training, functions
        self.is_layer, self.call_layer = is_layer, call_layer
        self.reads: list[Read] = []
        #: The index and the class's ``forward`` of each other module that was called.
        self.called: dict[int, Any] = {}
        self.root = _Watched(self, root, 0)
        self._results: dict[tuple[int, str], Any] = {}
        self._by_identity = {id(root): self.root}

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if type(function) is not FunctionType:
            raise Unknown
        cells = [CellType(self.outside(cell.cell_contents)) for cell in function.__closure__ or ()]
        names = _Globals(self, function.__globals__)
        defaults = tuple(map(self._default, function.__defaults__ or ()))
        twin = FunctionType(function.__code__, names, None, defaults, tuple(cells))
        twin.__kwdefaults__ = {
            name: self._default(value) for name, value in (function.__kwdefaults__ or {}).items()
        }
        result = twin(*args, **kwargs)
        if len(names) > 1:  # It assigned to a global.
            raise Unknown
        return result

    def _default(self, value: Any) -> Any:
        return value if _is_constant(value) else self.outside(value)

    def outside(self, value: Any) -> Any:
        """Code is taken to stay as it is. Data outside the module could change unseen."""
        if not (callable(value) or isinstance(value, ModuleType)) or isinstance(value, Module):
            raise Unknown
        return self._by_identity.setdefault(id(value), _Watched(self, value, None))

    def _note(self, owner: int, name: str, keeps: str, expected: Any = None) -> int:
        path = f"{self.reads[owner - 1].path}.{name}" if owner else name
        self.reads.append(Read(owner, name, keeps, expected, path))
        return len(self.reads)

    def read(self, holder: Any, index: int | None, name: str) -> Any:
        if index is None:
            value = getattr(holder, name)
            is_fixed = isinstance(value, enum.Enum) or (holder is math and _is_constant(value))
            return value if is_fixed else self.outside(value)
        if (index, name) not in self._results:
            is_mode = name == "training" and isinstance(holder, Module)
            value = self.training if is_mode else getattr(holder, name, _Missing)
            self._results[index, name] = self._watch(holder, index, name, value)
        if self._results[index, name] is _Missing:
            raise AttributeError(name)
        return self._results[index, name]

    def _watch(self, holder: Any, owner: int, name: str, value: Any) -> Any:
        if value is _Missing or _is_constant(value):
            self._note(owner, name, "identity" if value is _Missing else "value", value)
            return value
        if isinstance(value, MethodType) and value.__self__ is holder:
            self._note(owner, name, "method", value.__func__)
            return partial(self.outside(value.__func__), self._by_identity[id(holder)])
        if isinstance(value, partial) and _is_constant((*value.args, *value.keywords.values())):
            self._note(owner, name, "partial", (value.func, value.args, dict(value.keywords)))
            return partial(self.outside(value.func), *value.args, **value.keywords)
        if callable(value) and not isinstance(value, Module):
            self._note(owner, name, "identity", value)
            return self.outside(value)
        if id(value) in self._by_identity:
            raise Unknown  # Two names for one object could come apart.
        is_layer = isinstance(value, Module) and self.is_layer(value)
        index = self._note(owner, name, *(("presence",) if is_layer else ("type", type(value))))
        return self._by_identity.setdefault(id(value), _Watched(self, value, index))

    def children(self, container: Any, index: int | None) -> list[Any]:
        is_list = type(container).__iter__ in (Sequential.__iter__, ModuleList.__iter__)
        if index is None or not is_list:
            raise Unknown
        self._note(index, "_modules", "keys", tuple(container._modules))
        return [self.read(container, index, name) for name in container._modules]

    def call(self, value: Any, index: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if index is None:
            if value in self.functions:
                return self.functions[value](*args, **kwargs)
            is_pure = getattr(value, "__self__", None) is math
            return value(*args, **kwargs) if is_pure else self.run(value, *args, **kwargs)
        # A block of its own, which convert has taken, is left to itself.
        is_block = "_original" in vars(type(value)) and not self.is_layer(value)
        if type(value).__call__ is not Module.__call__ or is_block:
            raise Unknown
        if self.is_layer(value):
            return self.call_layer(index, *args, **kwargs)
        self.called[index] = type(value).forward
        return self.run(type(value).forward, self._by_identity[id(value)], *args, **kwargs)
