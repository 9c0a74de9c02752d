"""Which layers ``convert(precision="fp8")`` moves to FP8, and why the others stay."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._layers.unmet import warn_once
from torch_ext._ops.blas import is_dense_floating, is_plain
from torch_ext._ops.devices import can
from torch_ext._ops.tracing import is_exporting, is_for_converts_graph

#: The attribute of each layer that convert has decided on: None, or why it is not in FP8.
VERDICT = "_torch_ext_not_fp8"
#: That of each layer that it chose: how many rows a call on a GPU needs to run in FP8.
LEAST_ROWS = "_torch_ext_fp8_least_rows"
#: That of a key or value layer that was sized as its query's: the same where the three are not one
#: product, or NEVER.
ROWS_ALONE, NEVER = "_torch_ext_fp8_rows_alone", -1
OUTPUT_LAYER = "is the output layer"
ROUTER = "is a router"
TOO_SMALL = "is too small to gain"
FEW_ROWS = "got too few rows to gain"
SPECIAL = "has a type or an option that FP8 does not take"
UNKNOWN_SIZE = "has partitioned weights of an unknown size"
# FP8 is emulated in fp32 there, many times slower than 16 bits.
OFF_HOPPER = "is not on a Hopper GPU"
# The products take time by inputs * outputs, and quantising by inputs + outputs. This is the least
# ratio of the two at which FP8 is faster; docs/benchmarks.md has the measurement.
MIN_WIDTH = 800
# Each call quantises the weight, which only so many rows repay. They double under each such ratio.
MIN_ROWS, DOUBLING_WIDTHS = 2048, (1600, 1400)
#: So many values share a scale.
SCALE_BLOCK = 128
DEVICES = "on the CPU or a CUDA GPU of capability 8.0 or later"
_HEADS = ("lm_head", "head", "output", "classifier", "score")


def wants_fp8(module: Module) -> bool:
    """A converted subclass may have a ``precision`` of its own, which means something else."""
    precision = getattr(module, "precision", None)
    return isinstance(precision, str) and precision == "fp8"


def warn_not_fp8(module: Module, reason: str) -> None:
    warn_once(
        module,
        f"precision='fp8' is not honoured for each layer that {reason}. tx.nn.coverage lists them.",
    )


def _are_few(rows: Any, least: int) -> bool:
    if not torch.compiler.is_compiling():
        return not torch.jit.is_tracing() and bool(rows < least)  # type: ignore[attr-defined]
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    # An exported program serves all sizes, and a size that depends on data takes no guard.
    return (statically_known_true if is_exporting() else guard_or_false)(rows < least)


def takes_fp8(module: Module, weight: Tensor, rows: int) -> bool:
    """Whether the module runs in FP8 on plain tensors. What convert chose must also gain by it.

    ``rows`` is how many meet each matrix. The CPU is there for the values, and gains with none.
    """
    if not wants_fp8(module):
        return False
    if hasattr(module, VERDICT) and not can(weight.device, "fp8"):
        warn_not_fp8(module, OFF_HOPPER)
        return False
    if weight.dtype == torch.float64:
        warn_not_fp8(module, SPECIAL)
        return False
    least = getattr(module, LEAST_ROWS, 0)
    if not (torch.compiler.is_dynamo_compiling() and is_for_converts_graph()):
        least = getattr(module, ROWS_ALONE, least)
    if least == NEVER:
        return False
    # With split_k, a row's result must not depend on the others.
    least = least if getattr(module, "split_k", None) is None else 0
    return not (least and weight.is_cuda and _are_few(rows, least))


def runs_in_fp8(layer: Module, input: Tensor, weight: Tensor) -> bool:
    """For a layer that wants to. One that convert chose falls back, and any other is refused."""
    if is_plain(input) and is_plain(weight) and weight.dtype != torch.float64:
        return takes_fp8(layer, weight, math.prod(input.shape[:-1]))
    if hasattr(layer, VERDICT):
        warn_not_fp8(layer, SPECIAL if can(weight.device, "fp8") else OFF_HOPPER)
        return False
    raise RuntimeError(
        f"{type(layer).__name__}: precision='fp8' expects plain, dense tensors of 16 or 32 bits, "
        f"{DEVICES}, got {describe('input', input)} and {describe('weight', weight)}"
    )


def describe(name: str, tensor: Tensor) -> str:
    kind = type(tensor).__name__
    if not isinstance(tensor, Tensor):
        return f"as {name} a {kind}"
    layout = "nested" if tensor.is_nested else tensor.layout
    return f"as {name} a {layout} {kind} of {tensor.dtype} on {tensor.device}"


def _is_in_stack(name: str, modules: dict[str, Module]) -> bool:
    parts = name.split(".")
    return any(
        isinstance(modules[".".join(parts[:end])], torch.nn.ModuleList) for end in range(len(parts))
    )


def _outputs_of(layer: Any) -> int:
    return int(getattr(layer, "out_features", None) or getattr(layer, "nf", 0))


def output_layers(model: Module, layers: dict[str, Module], in_mlps: set[int]) -> Iterator[Module]:
    """By Transformers' word, by a tied weight, by name, or as the last of ``layers``."""
    modules = dict(model.named_modules())
    tables = [module for module in modules.values() if isinstance(module, torch.nn.Embedding)]
    for module in modules.values():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()
            yield from head.modules() if isinstance(head, Module) else ()
    tied = {id(weight) for table in tables for weight in table.parameters(recurse=False)}
    for name, layer in layers.items():
        is_named = name.rpartition(".")[2] in _HEADS and not _is_in_stack(name, modules)
        if is_named or any(id(weight) in tied for weight in layer.parameters(recurse=False)):
            yield layer
    name, last = next(reversed(layers.items()), ("", model))
    if name and not _is_in_stack(name, modules):
        predicts_tokens = any(table.num_embeddings == _outputs_of(last) for table in tables)
        if predicts_tokens or id(last) not in in_mlps:
            yield last


def is_router(model: Module, name: str) -> bool:
    parent, _, own = name.rpartition(".")
    siblings = model.get_submodule(parent)._modules
    return "router" in name.lower() or (
        own in ("gate", "wg") and any("expert" in sibling for sibling in siblings)
    )


def why_not_weight(weight: Tensor, shape: tuple[int, ...]) -> str | None:
    """A sharded one counts as plain, since FSDP gathers it. Its device counts only at the call."""
    if not is_dense_floating(weight) or weight.dtype == torch.float64:
        return SPECIAL
    return None if is_wide(shape) else TOO_SMALL


def is_wide(shape: tuple[int, ...]) -> bool:
    rows, columns = shape[-2:]
    return rows * columns >= MIN_WIDTH * max(rows + columns, 1)


def least_rows(shape: tuple[int, ...]) -> int:
    """In few steps, since a traced block needs a graph for each side of one."""
    rows, columns = shape[-2:]
    return MIN_ROWS << sum(rows * columns < each * (rows + columns) for each in DOUBLING_WIDTHS)


def decide(module: Module, why_not: str | None, shapes: Iterable[tuple[int, ...]] = ()) -> None:
    """A layer that was given a ``precision`` by anyone else keeps it."""
    if VERDICT in vars(module) or getattr(module, "precision", None) is None:
        undecide(module)
        vars(module)[VERDICT] = why_not
        if why_not is None:
            vars(module)["precision"] = "fp8"
            vars(module)[LEAST_ROWS] = max(map(least_rows, shapes))


def decide_alone(layer: Module, shape: tuple[int, ...]) -> None:
    """For one that was decided on by another's shape."""
    if LEAST_ROWS in vars(layer):
        vars(layer)[ROWS_ALONE] = least_rows(shape) if is_wide(shape) else NEVER


def undecide(module: Module) -> None:
    vars(module).pop(ROWS_ALONE, None)
    vars(module).pop(LEAST_ROWS, None)
    if vars(module).pop(VERDICT, "") is None:
        vars(module).pop("precision", None)
