"""Changes a module's class, which leaves its parameters, hooks and identity as they are."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext._swap.obstacles import Obstacle

# Instances keep these bound: accelerate the first, and PyTorch Geometric's explainers the second.
_KEPT_METHODS = ("forward", "propagate")


def made_from(original: type, new: Callable[[type], Any]) -> dict[str, Any]:
    """For a class that pickle cannot find by its name, and so is told how to make again."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return new, (original,), getattr(self, "__getstate__", self.__dict__.copy)()

    return {"_original": original, "__reduce_ex__": reduce}


def pickles_as_usual(cls: type) -> bool:
    """A class that pickles in its own way, as fx's do, would lose that to :func:`made_from`."""
    return all(getattr(cls, k) is getattr(object, k) for k in ("__reduce__", "__reduce_ex__"))


def class_named_like(original: type, *bases: type, **namespace: Any) -> type:
    """It passes for ``original`` with code that goes by names or source files."""
    titles = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, bases, titles | namespace)


def wrapped_by(function: Any) -> Iterator[Any]:
    """The function, and then each that ``functools.wraps`` says it wraps."""
    while function is not None:
        yield getattr(function, "__func__", function)
        function = getattr(function, "__wrapped__", None)


def with_globals(function: FunctionType, names: dict[str, Any]) -> FunctionType:
    """A copy that looks its global names up there."""
    # torch.compile keeps what it has compiled in the code object, whatever the globals.
    code = function.__code__.replace()
    copy = FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(vars(function))
    return copy


def _cells(function: Any, seen: set[int]) -> Iterator[tuple[CellType, Any]]:
    """Those of its closure with their contents, and those of the functions in them."""
    if type(function) is FunctionType and id(function) not in seen:
        seen.add(id(function))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell, (held := cell.cell_contents)
                yield from _cells(held, seen)


def _holders(module: Module, method: str) -> list[Callable[[MethodType], None]]:
    """A setter for each place that holds the class's method, bound to the module.

    Those are its attributes, and the closure of a wrapper: Transformers' tensor parallelism keeps
    the method only there.
    """
    if not callable(function := getattr(type(module), method, None)):
        return []
    own = MethodType(function, module)
    places: list[tuple[object, str, Any]] = [
        (module, name, value) for name, value in vars(module).items()
    ]
    places += [(cell, "cell_contents", x) for cell, x in _cells(vars(module).get(method), set())]
    return [
        partial(setattr, owner, name)
        for owner, name, value in places
        if type(value) is MethodType and value == own
    ]


def replace_forward(module: Module, old: Any, new: Any) -> None:
    """Of a function that is the instance's ``forward``, also inside the wrappers around it."""
    wrappers = [*wrapped_by(vars(module).get("forward"))]
    places: list[tuple[Any, str, Any]] = [(module, *each) for each in vars(module).items()]
    for wrapper in wrappers[: wrappers.index(old)]:
        places += [(wrapper, *each) for each in vars(wrapper).items()]
        places += [(cell, "cell_contents", x) for cell, x in _cells(wrapper, {id(old)})]
    for owner, name, value in places:
        if value is old:
            setattr(owner, name, new)
        elif type(value) is MethodType and value.__func__ is old:
            setattr(owner, name, MethodType(new, value.__self__))


def has_foreign_forward(module: Module) -> bool:
    # PyG writes each instance's generated forward into the class, until it builds the next one.
    sequential = sys.modules.get("torch_geometric.nn.sequential")
    if sequential is not None and isinstance(module, sequential.Sequential):
        return True
    return "forward" in vars(module) and not _holders(module, "forward")


def is_undecorated(module: Module, value: Any) -> bool:
    """Whether it is the module's ``forward`` less its decorators.

    accelerate's ``unwrap_model`` leaves that behind: it peels off every wrapper, not only its own.
    """
    is_bound = type(value) is MethodType and value.__self__ is module
    return is_bound and any(value.__func__ is each for each in wrapped_by(type(module).forward))


def bypass_of(module: Module) -> Obstacle | None:
    """accelerate's wrapper for mixed precision calls the function that the class had back then."""
    if type(vars(module).get("_original_forward")) is not MethodType:
        return None
    if any(each is type(module).forward for each in wrapped_by(module.forward)):
        return None
    return Obstacle("was prepared for mixed precision before convert", "convert, then prepare")


def _is_fsdp_class(cls: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and cls.__bases__[0] is fsdp.FSDPModule


def own_class(module: Module) -> Any:
    """The class below those that parametrisation and FSDP add."""
    cls = parametrize.type_before_parametrizations(module)
    return cls.__bases__[-1] if _is_fsdp_class(cls) else cls


def _rebased(cls: type, old: type, new: type) -> type:
    """The added classes must stay outermost, and other modules may share them."""
    if cls is old:
        return new
    *mixins, base = cls.__bases__
    namespace = dict(vars(cls))
    # Transformers wraps the forward of each new subclass of a layer, and will do so again.
    if getattr(namespace.get("forward"), "__wrapped__", None) is base.forward:  # type: ignore[attr-defined]
        del namespace["forward"]
    return type(cls.__name__, (*mixins, _rebased(base, old, new)), namespace)


def swap_class(module: Module, new: type) -> None:
    if (old := own_class(module)) is new:
        return
    kept = [(method, hold) for method in _KEPT_METHODS for hold in _holders(module, method)]
    module.__class__ = _rebased(type(module), old, new)
    for method, hold in kept:
        hold(MethodType(getattr(type(module), method), module))
