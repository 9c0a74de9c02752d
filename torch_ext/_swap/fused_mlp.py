"""One call of a module that was recognised as an MLP."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ext._layers.precision import takes_fp8
from torch_ext._ops.blas import is_plain
from torch_ext._ops.blocks import mlp
from torch_ext._ops.products import Precision
from torch_ext._swap.mlp_recipe import GateRecipe, Projection, Recipe
from torch_ext._swap.obstacles import (
    Obstacle,
    call_obstacle,
    device_obstacle,
    global_obstacle,
    layer_obstacle,
    operands_of,
    report,
    unusual_operands,
)
from torch_ext._swap.watch import read_again

#: The module's attribute with its recipes for evaluation and for training.
RECIPES = "_torch_ext_recipes"
_UNUSUAL_INPUT = Obstacle("got a tensor that mlp does not take", "pass a plain, dense floating one")
_Operands = tuple[Tensor, Tensor | None]


def _changed(path: str) -> Obstacle:
    return Obstacle(f"{path} has changed since convert", "convert the model again")


def values_read(module: Module, recipe: Recipe | GateRecipe) -> list[Any] | Obstacle:
    """The module and the value of each read, if its code would still do just what was followed."""
    reads = recipe.reads
    values = read_again(module, reads)
    if len(values) <= len(reads):
        return _changed(reads[len(values) - 1].path)
    for index, forward in recipe.others:
        if type(values[index]).forward is not forward:
            return _changed(reads[index - 1].path + ".forward")
        if (obstacle := call_obstacle(values[index], reads[index - 1].path)) is not None:
            return obstacle
    return values


def _layer_operands(
    module: Module, recipe: Recipe
) -> tuple[dict[int, _Operands], Precision | None] | Obstacle:
    values = values_read(module, recipe)
    if isinstance(values, Obstacle):
        return values
    if recipe.drops_inside:
        return Obstacle("has an active dropout inside", "set its probability to 0 before convert")
    operands = {}
    for index in recipe.layers:
        layer, name = values[index], recipe.reads[index - 1].path
        if (obstacle := layer_obstacle(layer, name)) is not None:
            return obstacle
        if (pair := operands_of(layer)) is None:
            return unusual_operands(name)
        operands[index] = pair
    in_fp8 = [takes_fp8(values[i], operands[i][0]) for i in recipe.layers]
    if any(in_fp8) and not all(in_fp8):
        return Obstacle("has only some layers in FP8", "give them all one precision")
    return operands, "fp8" if all(in_fp8) else None


def _gate_and_up(
    gate: Projection, up: Projection, operands: dict[int, _Operands]
) -> tuple[_Operands, _Operands] | None:
    """None if their widths differ, as when one broadcasts."""
    weight, bias = operands[up.layer]
    if gate.half is None or up.half is None:
        is_even = operands[gate.layer][0].shape == weight.shape
        return (operands[gate.layer], operands[up.layer]) if is_even else None
    width = weight.shape[0] // 2 if up.width is None else up.width
    if weight.shape[0] != 2 * width:
        return None
    # One split, since the gradient of each slice would be padded to the whole.
    weights = weight.split([width, width])
    biases = (None, None) if bias is None else bias.split([width, width])
    return (weights[gate.half], biases[gate.half]), (weights[up.half], biases[up.half])


def _fused(module: Module, input: Any) -> Tensor | Obstacle:
    recipe: Recipe | None = getattr(module, RECIPES)[1 if module.training else 0]
    if recipe is None:
        return Obstacle("is no MLP in this mode", "switch the mode")
    if (obstacle := global_obstacle()) is not None:
        return obstacle
    if not is_plain(input):
        return device_obstacle(input) or _UNUSUAL_INPUT
    layers = _layer_operands(module, recipe)
    if isinstance(layers, Obstacle):
        return layers
    operands, precision = layers
    gate = gate_bias = None
    if recipe.gate is None:
        up, up_bias = operands[recipe.up.layer]
    elif (pairs := _gate_and_up(recipe.gate, recipe.up, operands)) is not None:
        (gate, gate_bias), (up, up_bias) = pairs
    else:
        return Obstacle("has a gate of another width than its values", "give both one width")
    down, down_bias = operands[recipe.down]
    result = mlp(
        input,
        up,
        down,
        gate=gate,
        up_bias=up_bias,
        gate_bias=gate_bias,
        down_bias=down_bias,
        activation=recipe.activation,
        precision=precision,
        limit=recipe.limit,
        up_offset=recipe.up_offset,
    )
    for probability in recipe.dropouts:
        result = F.dropout(result, probability)
    return result


def call_mlp(
    module: Module,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """``forward`` is the module's own, and ``names`` are those of its parameters."""
    if hasattr(module, RECIPES):
        result: Tensor | Obstacle
        if len(args) == 1 and not kwargs:
            result = _fused(module, args[0])
        elif not args and tuple(kwargs) == names[:1] and names:
            result = _fused(module, kwargs[names[0]])
        else:
            result = Obstacle("got other arguments than its input", "pass only the input")
        if not isinstance(result, Obstacle):
            report(module, "MLP", None)
            return result
        report(module, "MLP", result)
    return forward(module, *args, **kwargs)
