"""GEMM families. Layout nt is x @ w.T, nn is dy @ w, and tn is dy.T @ x."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, Candidate, Case, Families, Inputs, relative_error

# (M, N, K, layout), or (M, N, K, layout, batch).
Shape = tuple[int, int, int, str] | tuple[int, int, int, str, int]


def three_passes(tokens: int, outputs: int, inputs: int) -> list[Shape]:
    return [
        (tokens, outputs, inputs, "nt"),
        (tokens, inputs, outputs, "nn"),
        (outputs, inputs, tokens, "tn"),
    ]


# The layers of Llama-3-8B and GPT-2, as (outputs, inputs).
LAYERS = [(6144, 4096), (28672, 4096), (4096, 14336), (2304, 768), (768, 3072)]
TRAIN: list[Shape] = [shape for layer in LAYERS for shape in three_passes(8192, *layer)]
TRAIN += [(side, side, side, "nt") for side in (1024, 2048, 4096, 8192)]
LARGE = [shape for shape in TRAIN if min(shape[:3]) >= 4096]
DECODE: list[Shape] = [
    (m, n, k, "nt") for m in (1, 16, 64, 128) for n, k in [(6144, 4096), (4096, 14336)]
]
DEEP: list[Shape] = [
    (16, 4096, 8192, "tn"),
    (8192, 16, 4096, "nt"),
    (32, 32, 1048576, "tn"),
    (64, 64, 262144, "nn"),
    (128, 128, 65536, "tn"),
    (256, 256, 32768, "nt"),
    (768, 768, 65536, "tn"),
]
RAGGED: list[Shape] = three_passes(8192, 50257, 768)
RAGGED += [(4095, 4095, 4095, "nt"), (8192, 1002, 1002, "nn")]
BATCHED: list[Shape] = [
    (1024, 1024, 64, "nt", 96),
    (1024, 64, 1024, "nn", 96),
    (2048, 2048, 2048, "nn", 8),
    (32, 32, 32, "nn", 16384),
]
WIDE: list[Shape] = [(4096, 4096, 4096, "nt"), (3072, 768, 8192, "tn")]
# The operands' type, and the relative error that a result may have.
KINDS = {
    "bf16": (torch.bfloat16, 2**-8),
    "tf32": (torch.float32, 2**-10),
    "fp32": (torch.float32, 2**-20),
}


def random_shapes(seed: int, aligned: bool, count: int = 100) -> list[Shape]:
    """Each side is log-uniform from 8 to 16,384."""
    generator = random.Random(f"{seed} {aligned}")

    def side() -> int:
        value = math.exp(generator.uniform(math.log(8), math.log(16384)))
        return round(value / 8) * 8 if aligned else round(value)

    layouts = ["nt", "nn", "tn", "tt"]
    return [(side(), side(), side(), layouts[i % 4]) for i in range(count)]


@contextmanager
def precision(tf32: bool) -> Iterator[None]:
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    yield
    torch.backends.cuda.matmul.fp32_precision = "none"


def through_library(library: str, function: Candidate) -> Candidate:
    def call(*inputs: Tensor) -> Tensor:
        torch.backends.cuda.preferred_blas_library(library)
        result = function(*inputs)
        torch.backends.cuda.preferred_blas_library("default")
        return result

    return call


def through_both_libraries(function: Candidate) -> dict[str, Candidate]:
    return {name: through_library(name, function) for name in ("cublas", "cublaslt")}


def random_matrix(*shape: int, order: str = "n", dtype: torch.dtype = torch.bfloat16) -> Tensor:
    if order == "t":
        return random_matrix(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.randn(shape, dtype=dtype, device="cuda")


def product_error(result: Tensor, inputs: Inputs) -> float:
    """Checks about 64 rows from all over the result, the last among them."""
    a, b = inputs[:2]
    rows = torch.arange(a.shape[-2] - 1, -1, -(a.shape[-2] // 64 | 1), device=a.device)
    return relative_error(result[..., rows, :], a[..., rows, :].double() @ b.double())


def product_case(shape: Shape, kind: str = "bf16", device_scalars: bool = False) -> Case:
    m, n, k, layout, *batch = shape
    dtype, tolerance = KINDS[kind]
    matrix = partial(random_matrix, *batch, dtype=dtype)
    alpha, beta = torch.tensor([1.0, 0.0], device="cuda")

    def ours(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        if device_scalars:
            return tx.gemm(a, b, out, alpha=alpha, beta=beta, out=out)
        return tx.gemm(a, b, out=out)

    count = math.prod(batch)
    return Case(
        name="x".join(str(size) for size in (*batch, m, n, k)) + f" {layout}",
        make_inputs=lambda: (
            matrix(m, k, order=layout[0]),
            matrix(k, n, order=layout[1]),
            matrix(m, n),
        ),
        candidates={OURS: ours}
        | through_both_libraries(lambda a, b, out: torch.matmul(a, b, out=out)),
        error_of=product_error,
        tolerance=tolerance,
        bytes_moved=dtype.itemsize * count * (m * k + k * n + m * n),
        flops=2 * count * m * n * k,
    )


def products(
    shapes: list[Shape], kind: str = "bf16", device_scalars: bool = False
) -> Iterator[Case]:
    with precision(tf32=kind == "tf32"):
        yield from (product_case(shape, kind, device_scalars) for shape in shapes)


def families(seed: int) -> Families:
    sweep = random_shapes(seed, aligned=True)
    return {
        "train": partial(products, TRAIN),
        "train-large": partial(products, LARGE),
        "train-large-device-scalars": partial(products, LARGE, device_scalars=True),
        "decode": partial(products, DECODE),
        "deep": partial(products, DEEP),
        "ragged": partial(products, RAGGED),
        "batched": partial(products, BATCHED),
        "sweep-aligned": partial(products, sweep),
        "sweep-unaligned": partial(products, random_shapes(seed, aligned=False)),
        "wide-fp32": partial(products, WIDE, "fp32"),
        "wide-tf32": partial(products, WIDE, "tf32"),
        "decode-deep-fp32": partial(products, DECODE + DEEP, "fp32"),
        "sweep-fp32": partial(products, sweep, "fp32"),
        "sweep-fp32-unaligned": partial(products, random_shapes(seed, aligned=False), "fp32"),
        "sweep-tf32": partial(products, sweep, "tf32"),
    }
