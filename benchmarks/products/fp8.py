"""Products of FP8 operands, and a layer's three products with their quantisation."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import (
    Passes,
    both_passes,
    host_running_ahead,
    optional_peers,
    random,
)
from benchmarks.harness.timing import OURS, Candidate, Case, Families, Inputs, relative_error
from torch_ext._layers.precision import is_wide, least_rows

BLOCK = 128
# (M, N, K)
PRODUCTS = [(8192, 8192, 2048), (8192, 4096, 14336), (4096, 4096, 4096), (64, 14336, 4096)]
SCALINGS = ["tensor", "row", "block"]
# (tokens, inputs, outputs)
LAYERS = [(8192, 2048, 2048), (8192, 2048, 8192), (8192, 4096, 14336)]

# (inputs, outputs): two that convert leaves out, and the narrowest ones of each of its limits.
CHOICES = [(1024, 1024), (1536, 1536), (1664, 1664), (1024, 4096), (2816, 2816), (2048, 8192)]


def product_inputs(size: tuple[int, int, int], scaling: str) -> Inputs:
    """In the layouts that PyTorch asks for."""
    m, n, k = size
    a, b = (random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    scale = partial(torch.rand, device="cuda")
    if scaling == "block":
        return a, b.T, scale(k // BLOCK, m).T, scale(n // BLOCK, k // BLOCK).T
    return (
        (a, b.T, scale(m, 1), scale(1, n)) if scaling == "row" else (a, b.T, scale(()), scale(()))
    )


def dequantized(values: Tensor, scale: Tensor) -> Tensor:
    for dim, size in enumerate(scale.shape):
        scale = scale.repeat_interleave(values.shape[dim] // size, dim)
    return values.double() * scale


def product_case(size: tuple[int, int, int], scaling: str) -> Case:
    def error_of(result: Tensor, inputs: Inputs) -> float:
        a, b, a_scale, b_scale = inputs
        return relative_error(result, dequantized(a, a_scale) @ dequantized(b, b_scale))

    m, n, k = size
    candidates: dict[str, Candidate] = {
        OURS: lambda a, b, a_scale, b_scale: tx.gemm(a, b, a_scale=a_scale, b_scale=b_scale),
        "torch": partial(torch._scaled_mm, out_dtype=torch.bfloat16),
    }
    return Case(
        name=f"{m}x{n}x{k} {scaling}",
        make_inputs=partial(product_inputs, size, scaling),
        candidates=candidates,
        error_of=error_of,
        tolerance=2**-8,
        bytes_moved=(m + n) * k + 2 * m * n,
        flops=2 * m * n * k,
    )


@cache
def torchao_layer() -> Callable[[Tensor, Tensor], Tensor]:
    """Its row-wise recipe, compiled."""
    linear = importlib.import_module("torchao.float8.float8_linear")
    config = linear.Float8LinearConfig.from_recipe_name("rowwise")
    layer = linear.Float8Linear.from_float(torch.nn.Linear(16, 16, bias=False), config)
    product = linear.matmul_with_hp_or_float8_args.apply
    return torch.compile(
        lambda x, w: product(x, w.t(), layer.linear_mm_config, config), dynamic=False
    )


def layer_case(size: tuple[int, int, int], races_peers: bool = True) -> Case:
    tokens, inputs, outputs = size
    tensors = random(tokens, inputs), random(outputs, inputs, scale=inputs**-0.5)
    upstream = random(tokens, outputs)

    def passes(forward: Candidate) -> Passes:
        return partial(both_passes, forward, tensors, upstream)

    def error_of(outcome: Sequence[Tensor], _: Inputs) -> float:
        exact = both_passes(F.linear, [x.double() for x in tensors], upstream.double())
        return float(torch.tensor(list(map(relative_error, outcome, exact))).max())

    candidates = {OURS: passes(partial(tx.linear, precision="fp8"))}
    candidates["bf16"] = passes(F.linear if races_peers else tx.linear)
    if races_peers:
        candidates |= optional_peers(torchao=("torchao", lambda: passes(torchao_layer())))
    return Case(
        name=f"{tokens}x{inputs}x{outputs}",
        make_inputs=tuple,
        candidates=candidates,
        error_of=error_of,
        tolerance=0.04,
        bytes_moved=2 * sum(x.nbytes for x in (*tensors, upstream)),
        flops=6 * tokens * inputs * outputs,
        uncapturable=set(candidates),
        load=host_running_ahead,
        measures_memory=True,
    )


def choice_cases() -> Iterator[Case]:
    """With the least rows at which convert would take FP8, and with half as many."""
    for shape, divisor in itertools.product(CHOICES, (2, 1)):
        case = layer_case((least_rows(shape) // divisor, *shape), races_peers=False)
        is_chosen = is_wide(shape) and divisor == 1
        yield replace(case, name=case.name + (" chosen" if is_chosen else ""))


FAMILIES: Families = {
    "fp8": lambda: itertools.starmap(product_case, itertools.product(PRODUCTS, SCALINGS)),
    "fp8_layer": partial(map, layer_case, LAYERS),
    "fp8_choice": choice_cases,
}
