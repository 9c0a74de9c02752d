"""The plans of the Hopper GEMM kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch_ext._library import ops


class Plan(NamedTuple):
    """How the kernel runs a product; ``csrc/kernels/gemm/plan.h`` explains the fields."""

    consumer_rows: int
    consumer_cols: int
    pingpong: bool = False
    cluster_rows: int = 1
    cluster_cols: int = 1
    swapped: bool = False
    split_k: int = 1
    stream_k: bool = False
    compact: bool = False
    prefetch: int = 0


@contextmanager
def forced(plan: Plan | None = None, *, cublas: bool = False) -> Iterator[None]:
    """Sends every CUDA product, on any thread, down one path. For tests and benchmarks."""
    ops._override_gemm(cublas, None if plan is None else [int(field) for field in plan])
    try:
        yield
    finally:
        ops._override_gemm(False, None)
