"""Tells which of a forward pass's products reach our operators.

It reads the profiler's record. A dispatch mode would see neither the products inside PyTorch's
fused operators nor those that the override serves.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

from torch_ext._layers.precision import OFF_HOPPER, SPECIAL, VERDICT, wants_fp8
from torch_ext._ops.devices import is_off_hopper
from torch_ext._ops.override import is_overridden
from torch_ext._ops.products import expert_flops, grouped_flops, product_flops
from torch_ext._swap import Standing, standing_of
from torch_ext._swap.classes import bypass_of
from torch_ext._swap.convert import check_model, head_of
from torch_ext._swap.experts_choice import is_experts
from torch_ext._swap.fused_experts import why_not_ours
from torch_ext._swap.fused_loss import HEAD
from torch_ext._swap.fused_mlp import RECIPES
from torch_ext._swap.obstacles import LISTENERS, UNUSUAL_TENSOR, Obstacle, device_obstacle

_SCOPE = "torch_ext.coverage:"
# Compiled code calls the second of each pair directly.
_MLPS = ("torch_ext::mlp", "torch_ext::_mlp_forward")
_LOSSES = ("torch_ext::linear_cross_entropy", "torch_ext::_linear_cross_entropy_forward")
_MOES = ("torch_ext::moe", "torch_ext::_moe_forward")
# The positions of each block's weights.
_BLOCKS = dict.fromkeys(_MLPS, (1, 2, 3)) | dict.fromkeys(
    (*_LOSSES, "torch_ext::_fp8_linear"), (1,)
)
_OURS = {"torch_ext::_gemm", "torch_ext::_gemm_out", "torch_ext::_gemm_with_pre_activation"}
_SCALED = {name.replace("_gemm", "_scaled_gemm") for name in _OURS}
_GROUPED = {name.replace("_gemm", "_grouped_gemm") for name in _OURS}
# ATen's products, and the position of each one's first operand.
_OVERRIDABLE = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}
_OTHERS = {"mv": 0, "dot": 0, "addmv": 1, "addbmm": 1, "_int_mm": 0, "_scaled_mm": 0}
_OTHERS |= {"_grouped_mm": 0, "_scaled_grouped_mm": 0}
_LEFT_OUT = ("scaled_dot_product", "_attention_forward", "convolution")
_SILENT = Obstacle("ran compiled, or not through its forward", "ask about the uncompiled model")
_Outcomes = list[tuple[Module, str, Obstacle | None]]


@dataclass(frozen=True)
class Miss:
    """The products of one module that PyTorch runs."""

    #: As in ``named_modules``, and the module's class.
    name: str
    kind: str
    flops: int
    reason: str
    cure: str


@dataclass(frozen=True)
class Unfused:
    """A recognised MLP, experts, a requested loss or a graph layer, which ran step by step."""

    name: str
    kind: str
    #: "MLP", "experts", "loss" or "messages".
    block: str
    reason: str
    cure: str


@dataclass(frozen=True)
class NotFp8:
    """A layer, or experts, that ``convert(precision="fp8")`` left in their own type."""

    name: str
    kind: str
    reason: str


def _table(heading: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    if not rows:
        return []
    rows = [heading, *((name or "(model)", *rest) for name, *rest in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True)
class Coverage:
    """What :func:`coverage` reports. It prints as a table."""

    #: Of all products, attention kernels and convolutions apart.
    flops: int
    #: The largest first.
    misses: tuple[Miss, ...]
    unfused: tuple[Unfused, ...] = ()
    #: The names of the layers and experts that are set to run in FP8.
    fp8: tuple[str, ...] = ()
    not_fp8: tuple[NotFp8, ...] = ()

    @property
    def share(self) -> float:
        """From 0 to 1. A pass without products has missed none, and gives 1."""
        return 1 - sum(miss.flops for miss in self.misses) / self.flops if self.flops else 1.0

    def __repr__(self) -> str:
        heading = f"{self.share:.1%} of {self.flops:,} matrix FLOPs reach torch_ext"
        misses = _table(
            ("module", "class", "share", "reason", "cure"),
            [
                (m.name, m.kind, f"{m.flops / self.flops:.1%}", m.reason, m.cure)
                for m in self.misses
            ],
        )
        unfused = _table(
            ("module", "class", "not fused", "reason", "cure"), list(map(astuple, self.unfused))
        )
        count = len(self.fp8) + len(self.not_fp8)
        summary = [f"{len(self.fp8)} of {count} layers run in FP8"] if count else []
        not_fp8 = _table(("module", "class", "not in FP8"), list(map(astuple, self.not_fp8)))
        return "\n".join([heading, *misses, *unfused, *summary, *not_fp8])


@contextmanager
def _modules_as_scopes(model: Module) -> Iterator[None]:
    """The hooks are global, since PyTorch leaves its fused paths for a module that has its own."""
    names = {id(module): name for name, module in model.named_modules()}
    scopes: list[Any] = []

    def for_own_modules(action: Callable[[str], object]) -> Callable[..., None]:
        def hook(module: Module, *_: Any) -> None:
            if not torch.compiler.is_compiling() and id(module) in names:
                action(names[id(module)])

        return hook

    enter = for_own_modules(lambda name: scopes.append(record_function(_SCOPE + name).__enter__()))
    leave = for_own_modules(lambda _: scopes.pop().__exit__(None, None, None))
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield


@contextmanager
def _outcomes_of_blocks() -> Iterator[_Outcomes]:
    outcomes: _Outcomes = []
    LISTENERS.append(listener := lambda *outcome: outcomes.append(outcome))
    try:
        yield outcomes
    finally:
        LISTENERS.remove(listener)


def _unfused(model: Module, outcomes: _Outcomes, fused_a_loss: bool) -> Iterator[Unfused]:
    obstacles: dict[int, dict[tuple[str, Obstacle | None], None]] = defaultdict(dict)
    for module, block, obstacle in outcomes:
        obstacles[id(module)][block, obstacle] = None
    for name, module in model.named_modules():
        found = list(obstacles[id(module)])
        if HEAD in vars(module) and all(block != "loss" for block, _ in found):
            if isinstance(head := head_of(module), Obstacle):
                found.append(("loss", head))
            elif not fused_a_loss:
                found.append(("loss", bypass_of(module) or _SILENT))
        elif RECIPES in vars(module) and not is_experts(module):
            found.append(("MLP", bypass_of(module)))
        for block, obstacle in found:
            if obstacle is not None:
                yield Unfused(name, type(module).__name__, block, *obstacle)


def _operand_of(module: Module, inputs: list[Tensor]) -> Tensor:
    """A tensor on the device where the module multiplies. Its weights may be offloaded."""
    tensors = [*module.parameters(recurse=False), *inputs, torch.empty(0)]
    return next((tensor for tensor in tensors if tensor.is_cuda), tensors[0])


def _precisions(
    model: Module, events: Any, inputs: list[Tensor]
) -> tuple[tuple[str, ...], tuple[NotFp8, ...]]:
    # Some choices fall at each call, as when a weight turns out to be a DTensor.
    fell_back = {_module_of(event) for event in events if event.name in _OURS | _GROUPED} - {
        _module_of(event) for event in events if event.name in _SCALED
    }
    fp8, others = [], []
    for name, module in model.named_modules():
        reason = vars(module).get(VERDICT)
        if wants_fp8(module) and (is_experts(module) or standing_of(module) is Standing.OURS):
            is_wide = any(x.dtype == torch.float64 for x in module.parameters(recurse=False))
            if VERDICT in vars(module) and is_off_hopper(_operand_of(module, inputs).device):
                reason = OFF_HOPPER
            elif name in fell_back or is_wide:
                reason = SPECIAL
            else:
                fp8.append(name)
                continue
        if reason is not None:
            others.append(NotFp8(name, type(module).__name__, reason))
    return tuple(fp8), tuple(others)


def _module_of(event: Any) -> str:
    while event is not None and not event.name.startswith(_SCOPE):
        event = event.cpu_parent
    return "" if event is None else str(event.name.removeprefix(_SCOPE))


def _block_flops(shapes: Sequence[Sequence[int]], weights: Sequence[int]) -> int:
    # An absent weight has no dimensions.
    return 2 * math.prod(shapes[0][:-1]) * sum(math.prod(shapes[i]) for i in weights if shapes[i])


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
    if event.name in _OURS:
        yield module, None, product_flops(*event.input_shapes[:2])
    elif event.name in _SCALED:
        shapes = event.input_shapes
        yield module, None, (grouped_flops if shapes[13] else product_flops)(*shapes[:2])
    elif event.name in _GROUPED:
        yield module, None, grouped_flops(*event.input_shapes[:2])
    elif event.name in _BLOCKS:
        yield module, None, _block_flops(event.input_shapes, _BLOCKS[event.name])
    elif event.name in _MOES:
        yield module, None, expert_flops(event.input_shapes[1], *event.input_shapes[3:5])
    elif not _is_left_out(event.name):
        if event.name.startswith(_SCOPE):
            module = event.name.removeprefix(_SCOPE)
        inner = [found for child in event.cpu_children for found in _products(child, module)]
        yield from inner
        op = event.name.removeprefix("aten::").removesuffix("_")
        first = (_OVERRIDABLE | _OTHERS).get(op)
        if first is not None and not inner:
            yield module, op, _aten_flops(op, *event.input_shapes[first : first + 2])


def _explain(model: Module, module: Module, op: str, inputs: list[Tensor]) -> tuple[str, str]:
    operand = _operand_of(module, inputs)
    if (obstacle := device_obstacle(operand)) is not None:
        return obstacle
    if is_experts(module):
        return why_not_ours(model, module, operand.device)
    standing = standing_of(module)
    if standing is Standing.CONVERTIBLE:
        return "is not converted", "tx.nn.convert(model)"
    if standing is Standing.OURS:
        return bypass_of(module) or UNUSUAL_TENSOR
    if op == "_grouped_mm":
        return "calls aten._grouped_mm", "call tx.compat.grouped_mm there"
    if op not in _OVERRIDABLE:
        return f"calls aten.{op}", "call tx.matmul there"
    if is_overridden():
        return "multiplies on a device or type that the override leaves", "call tx.matmul there"
    has_own_forward = standing is Standing.OWN_FORWARD
    reason = "has a forward of its own" if has_own_forward else "multiplies outside a linear layer"
    return reason, "tx.override_matmul(), on Hopper"


def coverage(model: Module, /, *args: Any, **kwargs: Any) -> Coverage:
    """Runs ``model(*args, **kwargs)`` once, and tells how much of it reaches our operators."""
    check_model("coverage", model)
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("coverage: expected no profiler to be running, since it needs its own")
    recorder = profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True)
    with recorder, _modules_as_scopes(model), _outcomes_of_blocks() as outcomes:
        model(*args, **kwargs)
    roots = [event for event in recorder.events() if event.cpu_parent is None]
    modules = dict(model.named_modules())
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    total, missed = 0, Counter[tuple[str, str, str]]()
    for name, op, flops in (found for root in roots for found in _products(root, "")):
        total += flops
        if op is not None and flops > 0:
            missed[(name, *_explain(model, modules[name], op, inputs))] += flops
    misses = (
        Miss(name, type(modules[name]).__name__, flops, reason, cure)
        for (name, reason, cure), flops in missed.most_common()
    )
    fused_a_loss = any(event.name in _LOSSES for event in recorder.events())
    unfused = tuple(_unfused(model, outcomes, fused_a_loss))
    return Coverage(total, tuple(misses), unfused, *_precisions(model, recorder.events(), inputs))
