"""Recognises a graph layer's ``message`` by what it computes on symbols."""

import inspect
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torch_ext._swap.mlp_recipe import _Symbol
from torch_ext._swap.watch import Unknown, Watcher

#: Calls of tensor methods that only change the shape: each one's name and arguments.
Views = tuple[tuple[str, tuple[Any, ...]], ...]


class MessageRecipe(NamedTuple):
    """``function`` gives the source node's row, times the edge's weight if there is one."""

    function: Any
    #: The arguments of ``propagate`` that hold the rows and the weights.
    rows: str
    weights: str | None
    views: Views
    #: Whether weights of None count as 1.
    takes_none: bool


class _Weights(_Symbol):
    views: Views

    def __init__(self, views: Views = ()) -> None:
        vars(self).update(views=views)

    def _then(self, method: str, *args: Any) -> "_Weights":
        return _Weights((*self.views, (method, args)))

    def view(self, *shape: Any) -> "_Weights":
        sizes = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        return self._then("reshape", *map(int, sizes))

    def unsqueeze(self, dim: int) -> "_Weights":
        return self._then("unsqueeze", int(dim))

    def __getitem__(self, key: tuple[Any, ...]) -> "_Weights":
        whole, *added = key
        if any(entry is not None for entry in added) or whole not in (..., slice(None)):
            raise Unknown
        return _Weights(self.views + (("unsqueeze", (-1 if whole is ... else 1,)),) * len(added))

    def mul(self, other: "_Rows") -> "_Rows":
        if type(other) is not _Rows:
            raise Unknown
        return other.mul(self)

    reshape, __mul__ = view, mul


class _Rows(_Symbol):
    weights: _Weights | None

    def __init__(self, weights: _Weights | None = None) -> None:
        vars(self).update(weights=weights)

    def mul(self, other: _Weights) -> "_Rows":
        if self.weights is not None or type(other) is not _Weights:
            raise Unknown
        return _Rows(other)

    __mul__ = mul
    __imul__ = _Symbol._refuse


def _result(function: Any, **arguments: Any) -> _Rows | None:
    """None if the code does anything else, or looks at its layer."""
    functions = {torch.mul: lambda a, b: a * b}
    watcher = Watcher(Module(), False, functions, lambda _: False, _Symbol._refuse)
    try:
        result = watcher.run(function, watcher.root, **arguments)
    except Exception:  # Foreign code fails on stand-ins in any way.
        return None
    return result if type(result) is _Rows and not watcher.reads else None


def is_gathered(argument: str) -> bool:
    return argument.endswith(("_i", "_j"))


def message_recipe(function: Any) -> MessageRecipe | None:
    _, *names = inspect.signature(function).parameters
    gathered = [name for name in names if is_gathered(name)]
    others = [name for name in names if not is_gathered(name)]
    if len(gathered) != 1 or not gathered[0].endswith("_j") or len(others) > 1:
        return None
    rows = {gathered[0]: _Rows()}
    weighted = _result(function, **rows, **dict.fromkeys(others, _Weights()))
    bare = _result(function, **rows, **dict.fromkeys(others))
    if weighted is None or (others and weighted.weights is None):
        return None
    views = () if weighted.weights is None else weighted.weights.views
    name = gathered[0].removesuffix("_j")
    return MessageRecipe(function, name, next(iter(others), None), views, bare is not None)
