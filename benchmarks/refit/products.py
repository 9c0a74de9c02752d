"""The products that the planner is fitted on: those of common layers, and random ones."""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import fused, gemm


class Product(NamedTuple):
    """A dense product, whose operands' rows are padded as packing would pad them."""

    size: tuple[int, int, int, int]  # batch, M, N, K
    layout: str
    math: str
    out_bytes: int
    c_bytes: int = 0
    has_gelu: bool = False
    # How much it counts in the fit.
    weight: int = 1


# How often each kind comes, and the ranges of its batch, M, N and K.
KINDS = [
    (10, [(1, 1), (8, 16384), (8, 16384), (8, 16384)]),  # anything
    (4, [(1, 1), (512, 16384), (512, 16384), (512, 8192)]),  # training
    (2, [(1, 1), (1, 256), (1024, 32768), (1024, 16384)]),  # decoding
    (1, [(1, 1), (16, 1024), (16, 1024), (8192, 1 << 19)]),  # deep
    (1, [(4, 8192), (16, 1024), (16, 1024), (16, 1024)]),  # batched
]
# A larger product takes long to time, and ranks its plans as a smaller one does.
MOST_MULTIPLICATIONS = 2e11
MOST_VALUES = 3e8


def _random_size(generator: random.Random) -> tuple[int, int, int, int]:
    ((_, ranges),) = generator.choices(KINDS, [weight for weight, _ in KINDS])
    multiple = generator.choice([1, 8, 8, 128])
    while True:
        batch, *sides = (math.exp(generator.uniform(*map(math.log, ends))) for ends in ranges)
        m, n, k = (round(x / multiple) * multiple if x > multiple else round(x) for x in sides)
        values = batch * (m * k + k * n + m * n)
        if batch * m * n * k <= MOST_MULTIPLICATIONS and values <= MOST_VALUES:
            return round(batch), m, n, k


def random_products(count: int) -> Iterator[Product]:
    """Drawn apart from the benchmarks' sweeps, which stay unseen."""
    generator = random.Random("refit")
    for _ in range(count):
        size, layout = _random_size(generator), generator.choice(["nt", "nn", "tn", "tt"])
        kind = generator.choice(["half", "half", "half", "tf32", "fp32"])
        width = 2 if kind == "half" else 4
        epilogues = [(width, 0, False), (width, width, False), (width, 0, True), (4, 4, False)]
        (epilogue,) = generator.choices(epilogues, [12, 1, 2, 1])
        yield Product(size, layout, kind, *epilogue)


def common_products() -> Iterator[Product]:
    """Few, but what people run most."""
    common = partial(Product, weight=8)
    thin = gemm.DECODE + gemm.DEEP
    kinds = [("half", gemm.TRAIN + gemm.RAGGED + gemm.BATCHED + thin), ("tf32", gemm.WIDE)]
    for kind, shapes in [*kinds, ("fp32", gemm.WIDE + thin)]:
        for m, n, k, layout, *batch in shapes:
            yield common((math.prod(batch), m, n, k), layout, kind, 2 if kind == "half" else 4)
    for size in fused.LAYERS:
        yield common((1, *size), "nt", "half", 2, c_bytes=2)
        yield common((1, *size), "nt", "half", 2, has_gelu=True)
    for size in fused.GRADIENTS:
        yield common((1, *size), "tn", "half", 4, c_bytes=4)
