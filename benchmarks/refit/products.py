"""The plain products that the planner is fitted on: those of real models, and random ones."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.products import awkward, fp8, fused, gemm
from torch_ext._ops.plan import MATH_BYTES, Shape

LAYOUTS = ["nt", "nn", "tn", "tt"]


class Model(NamedTuple):
    hidden: int
    inner: int
    queries: int
    keys: int
    vocabulary: int


MODELS = {
    "BERT-base": Model(768, 3072, 768, 768, 30522),
    "GPT-2 XL": Model(1600, 6400, 1600, 1600, 50257),
    "ViT-L": Model(1024, 4096, 1024, 1024, 1000),
    "SigLIP": Model(1152, 4304, 1152, 1152, 32000),
    "Whisper": Model(1280, 5120, 1280, 1280, 51866),
    "SmolLM-135M": Model(576, 1536, 576, 192, 49152),
    "Qwen2.5-0.5B": Model(896, 4864, 896, 128, 151936),
    "Qwen3-0.6B": Model(1024, 3072, 2048, 1024, 151936),
    "Qwen2.5-1.5B": Model(1536, 8960, 1536, 256, 151936),
    "Llama-3.2-1B": Model(2048, 8192, 2048, 512, 128256),
    "Gemma-2-2B": Model(2304, 9216, 2048, 1024, 256000),
    "Qwen3-4B": Model(2560, 9728, 4096, 1024, 151936),
    "Phi-3": Model(3072, 8192, 3072, 3072, 32064),
    "Qwen2.5-7B": Model(3584, 18944, 3584, 512, 152064),
    "Llama-2-7B": Model(4096, 11008, 4096, 4096, 32000),
    "Mistral-7B": Model(4096, 14336, 4096, 1024, 32000),
    "Qwen2.5-14B": Model(5120, 13824, 5120, 1024, 152064),
    "Llama-3-70B": Model(8192, 28672, 8192, 1024, 128256),
}

Kinds = list[tuple[int, list[tuple[int, int]]]]
# How often each kind comes, and the ranges of its batch, M, N and K.
KINDS = [
    (10, [(1, 1), (8, 16384), (8, 16384), (8, 16384)]),  # anything
    (4, [(1, 1), (512, 16384), (512, 16384), (512, 8192)]),  # training
    (2, [(1, 1), (1, 256), (1024, 32768), (1024, 16384)]),  # decoding
    (2, [(1, 1), (16, 1024), (16, 1024), (8192, 1 << 20)]),  # deep
    (1, [(1, 1), (512, 16384), (512, 16384), (8, 64)]),  # shallow
    (2, [(4, 16384), (16, 2048), (16, 2048), (16, 2048)]),  # batched
]
# Where a light kernel has a chance.
LIGHT_KINDS = [
    (3, [(1, 1), (4, 16384), (4, 16384), (4, 16384)]),  # anything
    (3, [(1, 1), (1, 64), (256, 65536), (256, 16384)]),  # thin
    (1, [(1, 1), (1, 48), (1, 48), (4096, 1 << 22)]),  # deep
    (1, [(1, 1), (4096, 1 << 22), (1, 48), (1, 48)]),  # tall
    (1, [(1, 1), (512, 16384), (512, 16384), (1, 64)]),  # shallow
    (2, [(64, 1 << 20), (1, 40), (1, 40), (1, 64)]),  # tiny matrices
    (2, [(4, 4096), (1, 256), (1, 256), (16, 1024)]),  # batched
]
# A larger product takes long to time, and ranks its plans as a smaller one does.
MOST_MULTIPLICATIONS = 3e11
MOST_VALUES = 3e8


def log_uniform(generator: random.Random, low: float, high: float) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def _is_affordable(shape: Shape, scale: float = 1) -> bool:
    batch, m, n, k = shape[:4]
    slowness = {"tf32": 2, "fp32": 6}.get(shape.math_name, 1)
    return (
        batch * m * n * k * slowness <= MOST_MULTIPLICATIONS * scale**2
        and batch * (m * k + k * n + m * n) <= MOST_VALUES * scale
    )


def _with_epilogue(generator: random.Random, shape: Shape) -> Shape:
    width = shape.out_bytes
    epilogues = [(width, 0, False), (width, width, False), (width, 0, True), (4, 4, False)]
    ((out_bytes, c_bytes, smooth),) = generator.choices(epilogues, [14, 1, 2, 1])
    return shape._replace(out_bytes=out_bytes, c_bytes=c_bytes, smooth_activation=smooth)


def random_product(generator: random.Random, light: bool = False) -> Shape:
    """Drawn apart from the benchmarks' sweeps."""
    kinds = LIGHT_KINDS if light else KINDS
    ((_, ranges),) = generator.choices(kinds, [weight for weight, _ in kinds])
    (kind,) = generator.choices(list(MATH_BYTES), [12, 1, 6, 2, 0] if light else [12, 2, 5, 0, 1])
    multiple = generator.choice([16, 128] if kind == "fp8" else [1, 1, 8, 8, 8, 128])
    while True:
        batch, *sides = (log_uniform(generator, *ends) for ends in ranges)
        least = multiple if kind == "fp8" else 1
        sides = [round(x / multiple) * multiple if x > multiple else max(x, least) for x in sides]
        layout = "nt" if kind == "fp8" else generator.choice(LAYOUTS)
        shape = Shape.of((batch, *sides), layout, kind)
        if _is_affordable(shape, 0.15 if light else 1):
            return shape if light else _with_epilogue(generator, shape)


def token_count(generator: random.Random, low: int, high: int) -> int:
    """A batch of a fixed length, or one that is padded to its longest text."""
    count = log_uniform(generator, low, high)
    return 1 << round(math.log2(count)) if generator.random() < 0.6 else count


def model_product(generator: random.Random) -> Shape:
    """One of a layer's three products in training, or its forward one in decoding."""
    (kind,) = generator.choices(["half", "tf32", "fp32", "fp8"], [15, 1, 1, 2])
    is_decoding = generator.random() < 0.35
    while True:
        hidden, inner, queries, keys, vocabulary = generator.choice(list(MODELS.values()))
        widths = [inner, 2 * inner, queries, keys, queries + 2 * keys, vocabulary, 16, 64]
        layers = [*((n, hidden) for n in widths), (hidden, inner), (hidden, inner), (hidden, 16)]
        tokens = token_count(generator, *((1, 256) if is_decoding else (384, 32768)))
        passes = gemm.three_passes(tokens, *generator.choice(layers))
        m, n, k, layout = passes[0 if is_decoding else generator.randrange(3)][:4]
        shape = Shape.of((1, m, n, k), "nt" if kind == "fp8" else layout, kind)
        if _is_affordable(shape) and (kind != "fp8" or n % 16 + k % 16 == 0):
            return _with_epilogue(generator, shape)


def benchmark_products() -> Iterator[Shape]:
    """Those of the named families. They are timed, but never fitted."""
    thin = gemm.DECODE + gemm.DEEP
    odd = [shape for shape, kind in awkward.PRODUCTS if kind == "bf16" and shape not in thin]
    kinds = [("half", gemm.TRAIN + gemm.RAGGED + gemm.BATCHED + thin + odd), ("tf32", gemm.WIDE)]
    for kind, shapes in [*kinds, ("fp32", gemm.WIDE + thin)]:
        for m, n, k, layout, *batch in shapes:
            yield Shape.of((math.prod(batch), m, n, k), layout, kind)
    for size in fused.LAYERS:
        yield Shape.of((1, *size), "nt", c_bytes=2)
        yield Shape.of((1, *size), "nt", smooth_activation=True)
    for size in fused.GRADIENTS:
        yield Shape.of((1, *size), "tn", out_bytes=4, c_bytes=4)
    for size in fp8.PRODUCTS:
        yield Shape.of((1, *size), "nt", "fp8")


def drawn_products(generator: random.Random) -> Iterator[tuple[str, Shape]]:
    """Without end or repeat, each with its source."""
    seen = set(benchmark_products())
    for source in itertools.cycle(["model", "random", "random", "light", "model", "random"]):
        is_model = source == "model"
        shape = (
            model_product(generator) if is_model else random_product(generator, source == "light")
        )
        if shape not in seen:
            seen.add(shape)
            yield source, shape
