"""Products with an epilogue, in bf16."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, Candidate, Case, Families, Inputs, relative_error
from benchmarks.products.gemm import random_matrix, through_both_libraries

Size = tuple[int, int, int]
LAYERS: list[Size] = [(8192, 3072, 768), (4096, 4096, 4096), (64, 4096, 4096)]
# Weight gradients of GPT-2 and Llama-3-8B, over a large and a small micro-batch.
GRADIENTS: list[Size] = [
    (m, n, tokens) for m, n in [(3072, 768), (6144, 4096), (4096, 14336)] for tokens in (8192, 1024)
]


def in_fp64(formula: Candidate, inputs: Inputs) -> Tensor:
    return formula(*(x.double() for x in inputs))


def layer_case(
    size: Size, addends: list[tuple[int, ...]], formula: Candidate, others: dict[str, Candidate]
) -> Case:
    """Races `formula`, eager and compiled, of x, weight.T and the addends."""
    m, n, k = size

    def make_inputs() -> Inputs:
        weight = random_matrix(k, n, order="t").mul_(k**-0.5)
        return random_matrix(m, k), weight, *(random_matrix(*shape) for shape in addends)

    return Case(
        name=f"{m}x{n}x{k} nt",
        make_inputs=make_inputs,
        candidates=others | {"eager": formula, "compile": torch.compile(formula, dynamic=False)},
        error_of=lambda result, inputs: relative_error(result, in_fp64(formula, inputs)),
        tolerance=2**-8,
        bytes_moved=sum(x.nbytes for x in make_inputs()) + 2 * m * n,
        flops=2 * m * n * k,
    )


def device_scalars_case(size: Size) -> Case:
    def formula(a: Tensor, b: Tensor, c: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        return alpha * (a @ b) + beta * c

    def ours(a: Tensor, b: Tensor, c: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        return tx.gemm(a, b, c, alpha=alpha, beta=beta)

    return layer_case(size, [size[:2], (), ()], formula, {OURS: ours})


def bias_gelu_case(size: Size) -> Case:
    def formula(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(torch.addmm(bias, a, b), approximate="tanh")

    others: dict[str, Candidate] = {
        OURS: lambda a, b, bias: tx.gemm(a, b, bias=bias, activation="gelu_tanh"),
        "cublaslt": lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True),
    }
    return layer_case(size, [size[1:2]], formula, others)


def accumulation_case(size: Size) -> Case:
    m, n, k = size

    def make_inputs() -> Inputs:
        total = torch.zeros(m, n, device="cuda")
        return random_matrix(m, k, order="t"), random_matrix(k, n), total

    def error_of(total: Tensor, inputs: Inputs) -> float:
        error = relative_error(total, in_fp64(torch.mm, inputs[:2]))
        total.zero_()  # For the next candidate.
        return error

    def addmm(a: Tensor, b: Tensor, total: Tensor) -> Tensor:
        return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)

    return Case(
        name=f"{m}x{n}x{k} tn",
        make_inputs=make_inputs,
        candidates={OURS: lambda a, b, total: tx.gemm(a, b, total, out=total)}
        | through_both_libraries(addmm),
        error_of=error_of,
        tolerance=2**-14,
        bytes_moved=2 * k * (m + n) + 8 * m * n,
        flops=2 * m * n * k,
    )


FAMILIES: Families = {
    "fused-device-scalars": partial(map, device_scalars_case, LAYERS),
    "fused-bias-gelu": partial(map, bias_gelu_case, LAYERS),
    "fused-accumulate": partial(map, accumulation_case, GRADIENTS),
}
