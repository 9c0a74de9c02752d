"""Carries out ``convert(precision="fp8")``, on weights that may be partitioned among ranks."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_ext._layers import precision
from torch_ext._layers.unmet import share_warnings, warn_once
from torch_ext._ops.blas import is_plain
from torch_ext._ops.devices import can
from torch_ext._swap import LayerStatus, is_linear, status_of
from torch_ext._swap.converter import Conversion, Converter, Run
from torch_ext._swap.experts_choice import PREVIOUS, is_experts
from torch_ext._swap.fused_experts import runs_as_moe
from torch_ext._swap.report import Finding, InFp8, NotFp8
from torch_ext._swap.sorted_experts import weights_of
from torch_ext._swap.structure import has_sides_of_mlp, is_block

_ATTENTIONS = [
    ("q_proj", "k_proj", "v_proj"),
    ("to_q", "to_k", "to_v"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
]


def _flattened_shapes(model: Module) -> dict[int, tuple[int, ...]]:
    """By the parameter's id, of those that FSDP1 shows as pieces of one flat parameter."""
    shapes: dict[int, tuple[int, ...]] = {}
    for module in model.modules():
        flat: Any = getattr(module, "_flat_param", None)
        if parameters := getattr(flat, "_params", None):
            shapes.update(zip(map(id, parameters), flat._shapes, strict=True))
    return shapes


def _whole_shape(weight: Tensor, flattened: dict[int, tuple[int, ...]]) -> tuple[int, ...]:
    """DeepSpeed's ZeRO-3 leaves an empty tensor, and notes the shape on it."""
    return tuple(getattr(weight, "ds_shape", flattened.get(id(weight), weight.shape)))


def _shape_of(layer: Any, flattened: dict[int, tuple[int, ...]]) -> tuple[int, ...]:
    shape = _whole_shape(layer.weight, flattened)
    if len(shape) != 2:  # What partitioned it lies outside the model that convert was given.
        is_conv1d = hasattr(layer, "nf")
        shape = (layer.nx, layer.nf) if is_conv1d else (layer.out_features, layer.in_features)
    return shape


def _decide_layer(layer: Any, sized_as: Any, flattened: dict[int, tuple[int, ...]]) -> None:
    if getattr(layer, "fuse_wgrad_accumulation", False) or is_lazy(layer.weight):
        return precision.decide(layer, precision.SPECIAL)
    shape = _shape_of(sized_as, flattened)
    precision.decide(layer, precision.why_not_weight(layer.weight, shape), [shape])
    if sized_as is not layer:
        precision.decide_alone(layer, _shape_of(layer, flattened))
    return None


def _queries_of(
    model: Module, chosen: dict[str, Module], flattened: dict[int, tuple[int, ...]]
) -> dict[int, Module]:
    """By the id of each narrower key or value layer that can share one product with its query's."""
    queries: dict[int, Module] = {}
    ids = set(map(id, chosen.values()))
    for module, names in itertools.product(model.modules(), _ATTENTIONS):
        layers: list[Any] = [module._modules.get(name) for name in names]
        if all(id(x) in ids and not hasattr(x, "nf") and not is_lazy(x.weight) for x in layers):
            (most, inputs), *_ = shapes = [_shape_of(x, flattened) for x in layers]
            if all(k == inputs and n <= most and n % precision.SCALE_BLOCK == 0 for n, k in shapes):
                queries |= dict.fromkeys(map(id, layers), layers[0])
    return queries


def _decide_experts(experts: Module, flattened: dict[int, tuple[int, ...]]) -> None:
    weights = weights_of(experts)[:2]
    shapes = [_whole_shape(weight, flattened) for weight in weights]
    if any(len(shape) != 3 for shape in shapes):
        return precision.decide(experts, precision.UNKNOWN_SIZE)
    if not runs_as_moe(experts, shapes[0], weights[0].device):
        return precision.decide(experts, precision.SPECIAL)
    reasons = map(precision.why_not_weight, weights, shapes)
    return precision.decide(experts, next(filter(None, reasons), None), shapes)


def _warn(model: Module, decided: list[Module]) -> None:
    """It is as it should be that the head, routers and small layers stay out while others go."""
    share_warnings(model, [*decided, *filter(is_block, model.modules())])
    reasons = Counter(vars(module).get(precision.VERDICT) for module in decided)
    if not any(map(precision.wants_fp8, decided)):
        counted = ", ".join(f"{n} x {reason!r}" for reason, n in reasons.items() if reason)
        cause = counted or "convert took no linear layer or experts"
        warn_once(model, f"precision='fp8' moved no layer of {type(model).__name__}: {cause}.")
        return
    for reason in (precision.SPECIAL, precision.UNKNOWN_SIZE):
        if reasons[reason]:
            precision.warn_not_fp8(model, reason)


def _choose(model: Module, layers: dict[str, Module], chosen: dict[str, Module]) -> None:
    """Decides on the converted experts, and on those of the linear ``layers`` that are chosen."""
    mlps = [module for module in model.modules() if is_block(module) and has_sides_of_mlp(module)]
    in_blocks = {id(inner) for mlp in mlps for inner in mlp.modules()}
    outputs = {id(layer) for layer in precision.output_layers(model, layers, in_blocks)}
    flattened = _flattened_shapes(model)
    queries = _queries_of(model, chosen, flattened)
    for name, layer in chosen.items():
        if id(layer) in outputs:
            precision.decide(layer, precision.OUTPUT_LAYER)
        elif precision.is_router(model, name):
            precision.decide(layer, precision.ROUTER)
        else:
            _decide_layer(layer, queries.get(id(layer), layer), flattened)
    mixtures = [module for module in model.modules() if PREVIOUS in vars(module)]
    for experts in mixtures:
        _decide_experts(experts, flattened)
    _warn(model, [*chosen.values(), *mixtures])


def _why_not_at_call(run: Run, name: str, module: Module) -> str | None:
    """Some choices fall at each call, as when a weight turns out to be a DTensor."""
    if precision.VERDICT in vars(module) and not can(run.operand_of(module).device, "fp8"):
        return precision.OFF_HOPPER
    weights = list(module.parameters(recurse=False))
    if any(x.dtype == torch.float64 for x in weights):
        return precision.SPECIAL
    scaled, parts = run.callers["scaled_gemm"], name.split(".")
    ran_unscaled = name in run.callers["gemm"] or name in run.callers["grouped_gemm"]
    fell_back = ran_unscaled and name not in scaled
    if fell_back and vars(module).get(precision.ROWS_ALONE) == precision.NEVER:
        return precision.TOO_SMALL
    chooses = precision.LEAST_ROWS in vars(module) and run.operand_of(module).is_cuda
    if not (chooses and all(is_plain(x) for x in (*weights, *run.inputs) if x.is_floating_point())):
        return precision.SPECIAL if fell_back else None
    owners = {".".join(parts[:end]) for end in range(len(parts) + 1)}

    def is_near(callers: set[str]) -> bool:
        """A fused block's products count as those of the block, or of one of its layers."""
        return any(each in owners or each.split(".")[:-1] == parts[:-1] for each in callers)

    ran_near = any(map(is_near, run.callers.values())) and not is_near(scaled)
    return precision.FEW_ROWS if fell_back or ran_near else None


class Fp8Converter(Converter):
    """Matches the model as a whole, since a layer's place in it decides."""

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.precision:
            yield conversion.model

    def apply(self, conversion: Conversion, module: Module) -> None:
        layers = {name: layer for name, layer in module.named_modules() if is_linear(layer)}
        chosen = {name: layer for name, layer in layers.items() if id(layer) in conversion.matched}
        _choose(module, layers, chosen)

    def undo(self, model: Module, module: Module) -> None:
        precision.undecide(module)

    def explain(self, run: Run, name: str, module: Module) -> Iterator[Finding]:
        reason = vars(module).get(precision.VERDICT)
        if precision.wants_fp8(module) and (
            is_experts(module) or status_of(module) is LayerStatus.OURS
        ):
            reason = _why_not_at_call(run, name, module)
            if reason is None:
                yield InFp8(name)
        if reason is not None:
            yield NotFp8(name, type(module).__name__, reason)
