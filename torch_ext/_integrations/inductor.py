"""Keeps Inductor from capturing a CUDA graph of a call that waits for the GPU.

An operator's tag cannot say so, since it depends on the device, the type and the arguments.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.lowering import lowerings, make_fallback
from torch._inductor.virtualized import V

from torch_ext._library import ops
from torch_ext._ops.devices import can

Arguments = dict[str, Any]


def _loops_over_groups(given: Arguments) -> bool:
    first = next(iter(given.values()))
    return not can(first.get_device(), "multiply", first.get_dtype())


def _has_groups_to_loop_over(given: Arguments) -> bool:
    return given["offsets"] is not None and _loops_over_groups(given)


def _validates(given: Arguments) -> bool:
    return bool(given["validate"])


def _register(op: Any, synchronises: Callable[[Arguments], bool]) -> None:
    make_fallback(op, warn=False)
    fallback, names = lowerings[op], [argument.name for argument in op._schema.arguments]

    def lowering(*args: Any, **kwargs: Any) -> Any:
        if synchronises(dict(zip(names, args, strict=False)) | kwargs):
            V.graph.disable_cudagraphs_reason = f"{op} synchronises here"
        return fallback(*args, **kwargs)

    lowerings[op] = lowering


for _product in ("_grouped_gemm", "_scaled_gemm"):
    for _form in ("", "_out", "_with_pre_activation"):
        _register(getattr(ops, _product + _form).default, _has_groups_to_loop_over)
for _op in (ops.moe, ops._moe_forward, ops._moe_down_backward, ops._moe_up_backward):
    _register(_op.default, _loops_over_groups)
for _op in (ops._segment_offsets, ops._segment_reduce, ops._sparse_reduce):
    _register(_op.default, _validates)
