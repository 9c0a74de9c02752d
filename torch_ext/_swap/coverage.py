"""Tells which of a forward pass's blocks are fused, and which products reach our operators.

It reads the profiler's record. A dispatch mode would see neither the products inside PyTorch's
fused operators nor those that the override serves.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

from torch_ext._ops.catalogue import FORWARD_OPERATORS
from torch_ext._ops.override import is_overridden
from torch_ext._swap import LayerStatus, status_of
from torch_ext._swap.convert import check_model
from torch_ext._swap.converter import BlockConverter, Run
from torch_ext._swap.converters import CONVERTERS
from torch_ext._swap.obstacles import LISTENERS, Obstacle, device_obstacle
from torch_ext._swap.report import Coverage, Fused, InFp8, Miss, NotFp8, Unfused, summarise

_SCOPE = "torch_ext.coverage:"
# ATen's products, and the position of each one's first operand.
_OVERRIDABLE = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}
_OTHERS = {"mv": 0, "dot": 0, "addmv": 1, "addbmm": 1, "_int_mm": 0, "_scaled_mm": 0}
_OTHERS |= {"_grouped_mm": 0, "_scaled_grouped_mm": 0}
_LEFT_OUT = ("scaled_dot_product", "_attention_forward", "convolution")


class _Listener:
    def __init__(self, model: Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.outcomes: dict[tuple[int, str], list[Obstacle | None]] = {}

    def hear(self, module: Module, block: str, obstacle: Obstacle | None) -> None:
        self.outcomes.setdefault((id(module), block), []).append(obstacle)

    def scope(self, module: Module) -> AbstractContextManager[Any]:
        is_own = id(module) in self.names
        return record_function(_SCOPE + self.names[id(module)]) if is_own else nullcontext()


@contextmanager
def _listening(model: Module) -> Iterator[_Listener]:
    """The hooks are global, since PyTorch leaves its fused paths for a module that has its own."""
    listener, scopes = _Listener(model), []

    def enter(module: Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            scopes.append(listener.scope(module))
            scopes[-1].__enter__()

    def leave(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            scopes.pop().__exit__(None, None, None)

    LISTENERS.append(listener)
    try:
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
        ):
            yield listener
    finally:
        LISTENERS.remove(listener)


def _module_of(event: Any) -> str:
    while event is not None and not event.name.startswith(_SCOPE):
        event = event.cpu_parent
    return "" if event is None else str(event.name.removeprefix(_SCOPE))


def _callers(events: Any) -> defaultdict[str, set[str]]:
    callers = defaultdict(set)
    for event in events:
        if operator := FORWARD_OPERATORS.get(event.name):
            callers[operator.kind].add(_module_of(event))
    return callers


def _aten_flops(op: str, a: Sequence[int], b: Sequence[int]) -> int:
    if op.endswith("_grouped_mm") and len(a) == 3 and len(b) == 2:
        return 2 * math.prod(b) * a[1]
    return 2 * math.prod(a) * (b[-1] if len(b) > 1 else 1)


def _is_left_out(name: str) -> bool:
    is_kernel = name.startswith("aten::") and any(part in name for part in _LEFT_OUT)
    # While it compiles, torch.compile runs each product again, on fake tensors.
    return is_kernel or name.endswith("(dynamo_timed)")


def _products(event: Any, module: str) -> Iterator[tuple[str, str | None, int]]:
    """The module, ATen's operator or None for ours, and the FLOPs of each product in an event."""
    if operator := FORWARD_OPERATORS.get(event.name):
        # The profiler gives an empty shape for whatever is no tensor.
        yield module, None, operator.flops(*(shape or None for shape in event.input_shapes))
    elif not _is_left_out(event.name):
        if event.name.startswith(_SCOPE):
            module = event.name.removeprefix(_SCOPE)
        inner = [found for child in event.cpu_children for found in _products(child, module)]
        yield from inner
        op = event.name.removeprefix("aten::").removesuffix("_")
        first = (_OVERRIDABLE | _OTHERS).get(op)
        if first is not None and not inner:
            yield module, op, _aten_flops(op, *event.input_shapes[first : first + 2])


def _explain_miss(run: Run, module: Module, op: str) -> tuple[str, str]:
    if (obstacle := device_obstacle(run.operand_of(module))) is not None:
        return obstacle
    for converter in CONVERTERS:
        if (obstacle := converter.explain_miss(run, module)) is not None:
            return obstacle
    if op == "_grouped_mm":
        return "calls aten._grouped_mm", "call tx.compat.grouped_mm there"
    if op not in _OVERRIDABLE:
        return f"calls aten.{op}", "call tx.matmul there"
    if is_overridden():
        return "multiplies on a device or type that the override leaves", "call tx.matmul there"
    has_own_forward = status_of(module) is LayerStatus.OWN_FORWARD
    reason = "has a forward of its own" if has_own_forward else "multiplies outside a linear layer"
    return reason, "tx.override_matmul(), on Hopper"


def coverage(model: Module, /, *args: Any, **kwargs: Any) -> Coverage:
    """Runs ``model(*args, **kwargs)`` once, and tells what was fused and what PyTorch ran."""
    check_model("coverage", model)
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("coverage: expected no profiler to be running, since it needs its own")
    recorder = profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True)
    with recorder, _listening(model) as listener:
        model(*args, **kwargs)
    events, modules = recorder.events(), dict(model.named_modules())
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    run = Run(model, inputs, listener.outcomes, _callers(events))
    roots = [event for event in events if event.cpu_parent is None]
    total, missed = 0, Counter[tuple[str, str, str]]()
    for name, op, flops in (found for root in roots for found in _products(root, "")):
        total += flops
        if op is not None and flops > 0:
            missed[(name, *_explain_miss(run, modules[name], op))] += flops
    misses = (
        Miss(name, type(modules[name]).__name__, flops, reason, cure)
        for (name, reason, cure), flops in missed.most_common()
    )
    findings = [
        finding
        for name, module in modules.items()
        for converter in CONVERTERS
        for finding in converter.explain(run, name, module)
    ]
    counted = [each.plurals for each in CONVERTERS if isinstance(each, BlockConverter)]
    plurals = {block: word for each in counted for block, word in each.items() if word}
    return Coverage(
        flops=total,
        misses=tuple(misses),
        unfused=tuple(x for x in findings if isinstance(x, Unfused)),
        fp8=tuple(x.name for x in findings if isinstance(x, InFp8)),
        not_fp8=tuple(x for x in findings if isinstance(x, NotFp8)),
        fused=tuple(x for x in findings if isinstance(x, Fused)),
        summary=summarise(findings, plurals),
    )
