"""What a call must do so that a record of it serves later calls too."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_Arguments = ParamSpec("_Arguments")
_SIZE = torch._C.OptionalType(torch._C.IntType.get())
#: Not empty while ``convert`` traces. Dynamo's lock lets one thread trace at a time.
OUR_TRACES: list[Any] = []


def is_exporting() -> bool:
    """Dynamo runs this, since it traces PyTorch's own as True under ``torch.compile`` too."""
    return torch.compiler.is_exporting()


def is_for_converts_graph() -> bool:
    """Dynamo runs this too. Only that graph joins layers, and not an exported one."""
    return bool(OUR_TRACES) and not torch.compiler.is_exporting()


def is_recording() -> bool:
    """Unlike ``torch.compile``, these check nothing about later calls, and keep no Python."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined]


def may_need_gradient(x: Tensor) -> bool:
    """Under ``vmap`` a tensor does not show that it needs one."""
    is_hidden = torch._C._are_functorch_transforms_active()
    return is_recording() or (torch.is_grad_enabled() and (x.requires_grad or is_hidden))


def as_size(size: Tensor) -> Any:
    """Under ``torch.jit.trace`` a size is a tensor, and a number would be a constant."""
    return size if torch.jit.is_tracing() else int(size)  # type: ignore[attr-defined]


class _LinkSizes(TorchFunctionMode):
    """Gives the traced call of one of our operators the nodes that compute its sizes."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "torch_ext":
            traced: Any = torch._C._get_value_trace  # type: ignore[attr-defined]
            call = traced(result).node()
            for place, formal in enumerate(op._schema.arguments):
                given = args[place] if place < len(args) else (kwargs or {}).get(formal.name)
                if isinstance(given, Tensor) and formal.type.isSubtypeOf(_SIZE):
                    size = (
                        torch._C._get_tracing_state()
                        .graph()
                        .create("aten::Int", [traced(given)], 1)
                    )
                    size.output().setType(torch._C.IntType.get())
                    call.replaceInput(place, size.insertBefore(call).output())
        return result


def keeping_sizes(function: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """``torch.jit.trace`` follows a size into PyTorch's own operators only."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Tensor:
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        with _LinkSizes():
            return function(*args, **kwargs)

    return call
