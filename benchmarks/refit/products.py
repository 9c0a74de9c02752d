"""The products that the planner is fitted on: those of common layers, and random ones."""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.products import fused, gemm
from torch_ext._ops.plan import H100_GIGABYTES_PER_SECOND

BYTES = {"half": 2, "tf32": 4, "fp32": 4, "fp64": 8}


class Product(NamedTuple):
    """A product of contiguous operands."""

    size: tuple[int, int, int, int]  # batch, M, N, K
    layout: str
    math: str
    out_bytes: int
    c_bytes: int = 0
    has_gelu: bool = False
    # How much it counts in the fit.
    weight: int = 1

    def fields(self, sms: int, gigabytes_per_second: int = H100_GIGABYTES_PER_SECOND) -> list[int]:
        """As the cost models take them."""
        k_major = self.layout[0] == "n", self.layout[1] == "t"
        epilogue = self.out_bytes, self.c_bytes, self.has_gelu
        return [
            *self.size,
            *k_major,
            list(BYTES).index(self.math),
            sms,
            *epilogue,
            gigabytes_per_second,
        ]


Kinds = list[tuple[int, list[tuple[int, int]]]]
# How often each kind comes, and the ranges of its batch, M, N and K.
KINDS = [
    (10, [(1, 1), (8, 16384), (8, 16384), (8, 16384)]),  # anything
    (4, [(1, 1), (512, 16384), (512, 16384), (512, 8192)]),  # training
    (2, [(1, 1), (1, 256), (1024, 32768), (1024, 16384)]),  # decoding
    (1, [(1, 1), (16, 1024), (16, 1024), (8192, 1 << 19)]),  # deep
    (1, [(1, 1), (512, 16384), (512, 16384), (8, 64)]),  # shallow
    (1, [(4, 8192), (16, 1024), (16, 1024), (16, 1024)]),  # batched
]
LIGHT_KINDS = [
    (10, [(1, 1), (4, 16384), (4, 16384), (4, 16384)]),  # anything
    (3, [(1, 1), (1, 64), (256, 65536), (256, 16384)]),  # thin
    (1, [(1, 1), (1, 48), (1, 48), (4096, 1 << 22)]),  # deep
    (1, [(1, 1), (4096, 1 << 22), (1, 48), (1, 48)]),  # tall
    (1, [(1, 1), (512, 16384), (512, 16384), (1, 64)]),  # shallow
    (2, [(64, 1 << 20), (1, 40), (1, 40), (1, 64)]),  # tiny matrices
    (2, [(4, 4096), (1, 256), (1, 256), (16, 1024)]),  # batched
]
# A larger product takes long to time, and ranks its plans as a smaller one does.
MOST_MULTIPLICATIONS = 2e11
MOST_VALUES = 3e8


def _random_size(
    generator: random.Random, kinds: Kinds = KINDS, scale: float = 1
) -> tuple[int, int, int, int]:
    ((_, ranges),) = generator.choices(kinds, [weight for weight, _ in kinds])
    multiple = generator.choice([1, 8, 8, 128])
    while True:
        batch, *sides = (math.exp(generator.uniform(*map(math.log, ends))) for ends in ranges)
        m, n, k = (round(x / multiple) * multiple if x > multiple else round(x) for x in sides)
        values = batch * (m * k + k * n + m * n)
        if batch * m * n * k <= MOST_MULTIPLICATIONS * scale**2 and values <= MOST_VALUES * scale:
            return round(batch), m, n, k


def random_products(count: int) -> Iterator[Product]:
    """Drawn apart from the benchmarks' sweeps, which stay unseen."""
    generator = random.Random("refit")
    for _ in range(count):
        size, layout = _random_size(generator), generator.choice(["nt", "nn", "tn", "tt"])
        kind = generator.choice(["half", "half", "half", "tf32", "fp32"])
        width = BYTES[kind]
        epilogues = [(width, 0, False), (width, width, False), (width, 0, True), (4, 4, False)]
        (epilogue,) = generator.choices(epilogues, [12, 1, 2, 1])
        yield Product(size, layout, kind, *epilogue)


def random_light_products(count: int) -> Iterator[Product]:
    """Small enough for a light kernel to have a chance, and half of them unaligned."""
    generator = random.Random("light")
    for _ in range(count):
        batch, m, n, k = _random_size(generator, LIGHT_KINDS, scale=0.15)
        odd = generator.random() < 0.3
        m, n, k = (side + odd * generator.randrange(min(side, 8)) for side in (m, n, k))
        layout = generator.choice(["nt", "nn", "tn", "tt"])
        (kind,) = generator.choices(list(BYTES), [12, 1, 6, 2])
        yield Product((batch, m, n, k), layout, kind, BYTES[kind])


def common_products() -> Iterator[Product]:
    """Few, but what people run most."""
    common = partial(Product, weight=8)
    thin = gemm.DECODE + gemm.DEEP
    kinds = [("half", gemm.TRAIN + gemm.RAGGED + gemm.BATCHED + thin), ("tf32", gemm.WIDE)]
    for kind, shapes in [*kinds, ("fp32", gemm.WIDE + thin)]:
        for m, n, k, layout, *batch in shapes:
            yield common((math.prod(batch), m, n, k), layout, kind, BYTES[kind])
    for size in fused.LAYERS:
        yield common((1, *size), "nt", "half", 2, c_bytes=2)
        yield common((1, *size), "nt", "half", 2, has_gelu=True)
    for size in fused.GRADIENTS:
        yield common((1, *size), "tn", "half", 4, c_bytes=4)
