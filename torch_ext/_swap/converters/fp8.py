"""Carries out ``convert(precision="fp8")``, on weights that may be partitioned among ranks."""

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


def _decide_layer(layer: Any, flattened: dict[int, tuple[int, ...]]) -> None:
    weight = layer.weight
    if getattr(layer, "fuse_wgrad_accumulation", False) or is_lazy(weight):
        return precision.decide(layer, precision.SPECIAL)
    shape = _whole_shape(weight, flattened)
    if len(shape) != 2:  # What partitioned it lies outside the model that convert was given.
        is_conv1d = hasattr(layer, "nf")
        shape = (layer.nx, layer.nf) if is_conv1d else (layer.out_features, layer.in_features)
    return precision.decide(layer, precision.why_not_weight(weight, shape), [shape])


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
    for name, layer in chosen.items():
        if id(layer) in outputs:
            precision.decide(layer, precision.OUTPUT_LAYER)
        elif precision.is_router(model, name):
            precision.decide(layer, precision.ROUTER)
        else:
            _decide_layer(layer, flattened)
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
