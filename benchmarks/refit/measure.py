"""Times some of a product's plans, as the benchmarks time their candidates."""

import math
import random
import statistics
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import MAX_SETS, ROTATED_BYTES, enqueue_timed, repeated
from benchmarks.products.gemm import precision, random_matrix
from benchmarks.refit.products import BYTES, Product
from torch_ext._library import ops
from torch_ext._ops.plan import LightPlan, forced, ranked_plans

# The plans that the present constants rank best, and others, which keep the fit honest.
BEST_PLANS, OTHER_PLANS = 14, 6
ROUNDS = 5
DTYPES = {2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
# Stands for the path that runs a product if no light kernel does.
OTHERWISE = LightPlan(False, 0, 0, 0, 0, 0, 0)


def _inputs(product: Product) -> tuple[Tensor, Tensor, Tensor]:
    (batch, m, n, k), dtype = product.size, DTYPES[BYTES[product.math]]
    return (
        random_matrix(batch, m, k, order=product.layout[0], dtype=dtype),
        random_matrix(batch, k, n, order=product.layout[1], dtype=dtype),
        torch.zeros(batch, m, n, dtype=DTYPES[product.out_bytes], device="cuda"),
    )


def describe_device() -> tuple[int, int]:
    """Its SMs, and the gigabytes that its memory moves in a second."""
    gpu = torch.cuda.get_device_properties()
    return gpu.multi_processor_count, gpu.memory_clock_rate * gpu.memory_bus_width // 4_000_000


def plans_to_time(product: Product, light: bool) -> list[Any]:
    sms, speed = describe_device()
    ranked: list[Any] = (
        [OTHERWISE, *map(LightPlan._make, ops._rank_light_plans(product.fields(sms, speed)))]
        if light
        else ranked_plans(product.size, product.layout, 0, sms, product.math, speed)
    )
    best = BEST_PLANS * (2 if product.weight > 1 else 1)
    rest = ranked[best : 5 * best]
    return ranked[:best] + random.Random(0).sample(rest, min(OTHER_PLANS, len(rest)))


def calls_for(sets: int) -> int:
    """A few calls would hide how each overlaps the next, unless they are long."""
    return 2 if sets == 1 else math.ceil(16 / sets) * sets


def measure(product: Product, light: bool = False) -> dict[str, Any]:
    """Must run on a side stream, which capture needs."""
    plans = plans_to_time(product, light)
    sets = [_inputs(product)]
    count = min(MAX_SETS, math.ceil(ROTATED_BYTES / sum(x.nbytes for x in sets[0])))
    sets += [_inputs(product) for _ in range(count - 1)]

    def multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        activation: Any = "gelu_tanh" if product.has_gelu else None
        return tx.gemm(a, b, out if product.c_bytes else None, activation=activation, out=out)

    # cuBLAS cannot make its handle during a capture.
    torch.cuda.current_blas_handle()
    graphs, pool, calls = [], torch.cuda.graph_pool_handle(), calls_for(len(sets))
    with precision(tf32=product.math == "tf32"):
        for plan in plans:
            with forced(hopper=True) if plan == OTHERWISE else forced(plan):
                graphs.append(repeated(multiply, sets, calls, pool=pool))
    timers = [[enqueue_timed(graph) for graph in graphs] for _ in range(ROUNDS + 1)]
    # The first replay of a graph also uploads it.
    times = [statistics.median(t() for t in each) / calls for each in zip(*timers[1:], strict=True)]
    if torch.cuda.memory_reserved() > 8 << 30:
        torch.cuda.empty_cache()
    return {"product": product, "device": describe_device(), "plans": plans, "microseconds": times}
