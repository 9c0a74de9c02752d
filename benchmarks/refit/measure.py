"""Times every sensible plan of a plain product, as the benchmarks time their candidates."""

import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import accumulate, compress, cycle, pairwise
from operator import mul
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import MAX_SETS, ROTATED_BYTES
from benchmarks.products.gemm import precision, random_matrix
from benchmarks.refit.models import HOPPER, LIGHT, Model, rows_of
from benchmarks.refit.timings import CUBLAS, ROUTED, AnyPlan, Record, is_held_out
from torch_ext._ops.plan import (
    MATH_BYTES,
    LightPlan,
    Plan,
    Shape,
    forced,
    ranked_light_plans,
    ranked_plans,
)

DTYPES = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
# A plan is sensible up to so many times the chosen one's, by the model without its correction.
SENSIBLE, SENSIBLE_MICROSECONDS = 1.5, 1.0
# Of each kernel, a fitted product gets the first so many of those, and so many of the others.
LIKELY_PLANS, UNLIKELY_PLANS = 56, 24
# Each plan runs for about so long at a time.
TURN_MICROSECONDS, MOST_CALLS = 70, 10
# (rounds, how far behind the fastest a plan may be, how many there may be)
HEATS = [(2, math.inf, None), (3, 1.12, 32), (5, 1.05, 10)]
MOST_CACHED_BYTES = 8 << 30

_lock: AbstractContextManager[Any] = nullcontext()


def join_workers(lock: AbstractContextManager[Any]) -> None:
    """Sets a process up to take turns with others, on a side stream, which capture needs."""
    global _lock
    _lock = lock
    torch.cuda.set_stream(torch.cuda.Stream())


@contextmanager
def alone_on_the_gpu() -> Iterator[None]:
    with _lock:
        yield
        torch.cuda.synchronize()


@cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """All graphs share its memory, as the driver's allocations would disturb the timing."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


@contextmanager
def captured() -> Iterator[torch.cuda.CUDAGraph]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(_pool_owner().pool())
    yield graph
    graph.capture_end()


def on_this_gpu(shape: Shape) -> Shape:
    gpu = torch.cuda.get_device_properties()
    speed = gpu.memory_clock_rate * gpu.memory_bus_width // 4_000_000
    return shape._replace(sm_count=gpu.multi_processor_count, gigabytes_per_second=speed)


def sensible_plans(shape: Shape) -> tuple[list[AnyPlan], float]:
    """Of all three kernels, and the estimate of the one that is chosen."""
    heavy = [] if shape.math_name == "fp64" else ranked_plans(shape)
    light = [] if shape.math_name == "fp8" else ranked_light_plans(shape)

    def times_of(model: Model, plans: Sequence[tuple[int, ...]]) -> list[float]:
        return (
            model.times(rows_of(shape, plans), model.constants()).tolist() if plans else [math.inf]
        )

    heavy_times, light_times = times_of(HOPPER, heavy), times_of(LIGHT, light)
    best = min(heavy_times[0], light_times[0])

    def within(plans: Sequence[AnyPlan], times: list[float], bound: float) -> Iterator[AnyPlan]:
        return compress(plans, (x <= SENSIBLE * bound + SENSIBLE_MICROSECONDS for x in times))

    # A call may rule the light kernels out, so the Hopper kernel's plans have their own bound.
    return [
        *within(heavy, heavy_times, heavy_times[0]),
        *within(light, light_times, 1.2 * best),
    ], best


def _sampled(plans: Sequence[AnyPlan], kind: type) -> list[AnyPlan]:
    own = [plan for plan in plans if isinstance(plan, kind)]
    others = own[LIKELY_PLANS:]
    return own[:LIKELY_PLANS] + random.sample(others, min(len(others), UNLIKELY_PLANS))


def _input_sets(shape: Shape) -> list[tuple[Tensor, Tensor, Tensor]]:
    batch, m, n, k = shape[:4]
    dtype = DTYPES[MATH_BYTES[shape.math_name]]
    drawn = torch.bfloat16 if dtype.itemsize == 1 else dtype
    size = batch * ((m + n) * k * dtype.itemsize + m * n * shape.out_bytes)
    return [
        (
            random_matrix(batch, m, k, order="tn"[shape.a_k_major], dtype=drawn).to(dtype),
            random_matrix(batch, k, n, order="nt"[shape.b_k_major], dtype=drawn).to(dtype),
            torch.zeros(batch, m, n, dtype=DTYPES[shape.out_bytes], device="cuda"),
        )
        for _ in range(min(MAX_SETS, math.ceil(ROTATED_BYTES / size)))
    ]


def multiplier(shape: Shape) -> Callable[[Any], object]:
    """Each call takes the next set of inputs."""
    sets = cycle(_input_sets(shape))
    options: dict[str, Any] = {"activation": "gelu_tanh" if shape.smooth_activation else None}
    if shape.math_name == "fp8":
        options["a_scale"] = torch.rand(shape.batch, shape.m, 1, device="cuda")
        options["b_scale"] = torch.rand(shape.batch, 1, shape.n, device="cuda")

    def multiply(plan: Any) -> object:
        a, b, out = next(sets)
        if plan == CUBLAS:
            return torch.bmm(a, b, out=out)
        return tx.gemm(a, b, out if shape.c_bytes else None, out=out, **options)

    return multiply


def _rounds(
    multiply: Callable[[Any], object], plans: Sequence[Any], calls: int, count: int
) -> list[dict[Any, float]]:
    """One graph holds all plans and the events between them, so the host's pace plays no part."""
    events = {x: [torch.cuda.Event(enable_timing=True, external=True) for _ in "ab"] for x in plans}
    with captured() as graph:
        for i, plan in enumerate(random.sample(plans, len(plans))):
            with forced(hopper=True) if plan in (CUBLAS, ROUTED) else forced(plan):
                # A short call would be slowed by fetching its kernel's code.
                if calls > 2 or i == 0:
                    multiply(plan)
                events[plan][0].record()
                for _ in range(calls):
                    multiply(plan)
                events[plan][1].record()
    rounds = []
    with alone_on_the_gpu():
        for _ in range(count):
            graph.replay()
            torch.cuda.current_stream().synchronize()
            rounds.append({x: 1000 * a.elapsed_time(b) / calls for x, (a, b) in events.items()})
    return rounds


def _medians(rounds: list[dict[Any, float]]) -> dict[Any, float]:
    """The clock drifts with the power, so each round is scaled by the plans of the one before.

    Now and then the GPU stalls for some hundred microseconds, so of two times the lower counts.
    """
    steps = [statistics.median(y[plan] / x[plan] for plan in y) for x, y in pairwise(rounds)]
    levels = list(accumulate(steps, mul, initial=1.0))
    usual = statistics.median(levels)
    return {
        plan: statistics.median_low(
            x[plan] * usual / level for x, level in zip(rounds, levels, strict=True) if plan in x
        )
        for plan in rounds[0]
    }


def in_turns(
    multiply: Callable[[Any], object], plans: Sequence[Any], calls: int, count: int
) -> dict[Any, float]:
    return _medians(_rounds(multiply, plans, calls, count))


def measure(shape: Shape, source: str) -> Record:
    """Must run on a side stream, which capture needs."""
    sensible, estimate = sensible_plans(shape)
    if not is_held_out(source, shape):
        sensible = [x for kind in (Plan, LightPlan) for x in _sampled(sensible, kind)]
    is_plain = shape.out_bytes == MATH_BYTES[shape.math_name]
    has_peer = is_plain and not shape.c_bytes and not shape.smooth_activation
    references = [ROUTED, CUBLAS][: 1 + has_peer]
    calls = min(math.ceil(TURN_MICROSECONDS / estimate), MOST_CALLS)
    rounds: list[dict[Any, float]] = []
    times = dict.fromkeys(sensible, 1.0)
    with precision(tf32=shape.math_name == "tf32"):
        with alone_on_the_gpu(), forced(hopper=True):
            if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
                torch.cuda.empty_cache()
            multiply = multiplier(shape)
            # cuBLAS cannot set itself up during a capture.
            for plan in references:
                multiply(plan)
        for count, margin, most in HEATS:
            sensible.sort(key=times.__getitem__)
            sensible = [x for x in sensible[:most] if times[x] <= margin * times[sensible[0]]]
            rounds += _rounds(multiply, [*sensible, *references], calls, count)
            times = _medians(rounds)
    return Record(source, shape, times)
