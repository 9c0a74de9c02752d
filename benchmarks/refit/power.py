"""What a plan's traffic costs at the power limit, which plans that are timed in turns cannot show.

The clock takes a tenth of a second to follow the power. So a few plans of some large products are
timed twice: in turns, and each by itself for longer than that.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.harness.timing import enqueue_timed
from benchmarks.refit import timings
from benchmarks.refit.measure import captured, in_turns, multiplier, on_this_gpu, sensible_plans
from benchmarks.refit.models import SOURCES
from benchmarks.refit.products import drawn_products
from benchmarks.refit.timings import AnyPlan, Record
from torch_ext._ops.plan import Plan, Shape, forced

FOLDER = timings.FOLDER / "power"
HEADER = SOURCES / "power.h"
PLANS, WITHIN = 6, 1.08
# A large product may also run in a burst, which leaves the clock as it is. This is how much that
# counts beside a sustained run.
BURST_WEIGHT = 0.5
# A run first lets the clock settle, and is then timed for as long again.
SETTLING_MICROSECONDS, GRAPH_MICROSECONDS = 110_000, 2000


def is_limited_by_power(shape: Shape) -> bool:
    """As in power.h."""
    batch, m, n, k = shape[:4]
    return shape.math_name == "half" and batch == 1 and min(m, n, k) >= 1024 and m * n * k >= 1e11


def traffic_of(plan: AnyPlan) -> list[float]:
    """The lines that an SM receives, and those it asks L2 for, for 128 x 128 results."""
    assert isinstance(plan, Plan)
    rows, cols = plan.tile
    lines = [rows + cols, rows / plan.cluster_cols + cols / plan.cluster_rows]
    return [x * 128 * 128 / (rows * cols) for x in lines]


def large_products(generator: random.Random) -> Iterator[Shape]:
    drawn = (shape for source, shape in drawn_products(generator) if source == "model")
    return (x for x in drawn if is_limited_by_power(x) and x.m % 8 + x.n % 8 + x.k % 8 == 0)


def measure_sustained(shape: Shape) -> list[Record]:
    """Must run on a side stream, with the GPU to itself."""
    shape = on_this_gpu(shape)
    multiply, (sensible, estimate) = multiplier(shape), sensible_plans(shape)
    multiply(None)
    first = in_turns(multiply, sensible, 1, 2)
    fastest = min(first.values())
    near = sorted((x for x in first if first[x] <= WITHIN * fastest), key=first.__getitem__)
    # The fastest of each kind of traffic.
    kinds = list({tuple(traffic_of(plan)): plan for plan in reversed(near)}.values())
    plans = random.sample(kinds, min(len(kinds), PLANS))
    calls = math.ceil(GRAPH_MICROSECONDS / estimate)
    replays = math.ceil(SETTLING_MICROSECONDS / calls / estimate)

    def by_itself(plan: AnyPlan) -> float:
        assert isinstance(plan, Plan)
        with forced(plan), captured() as graph:
            for _ in range(calls):
                multiply(plan)
        runs = [enqueue_timed(graph.replay) for _ in range(2 * replays)]
        return sum(run() for run in runs[replays:]) / replays / calls

    sustained = {plan: by_itself(plan) for plan in plans}
    turns = in_turns(multiply, plans, 2, 15)
    return [Record("turns", shape, turns), Record("sustained", shape, sustained)]


def fitted_records() -> list[Record]:
    return list(itertools.chain(*timings.by_card(FOLDER, held_out=False).values()))


def fit_power(records: Sequence[Record]) -> list[float]:
    """A sustained time is a power of the time in turns, times a factor for the traffic.

    The constants make the planner minimise a weighted mean of both times' logarithms.
    """

    def centred(rows: list[list[float]]) -> Tensor:
        values = torch.tensor(rows, dtype=torch.float64)
        return values - values.mean(0)

    table = torch.cat(
        [
            centred([[math.log(long[x]), math.log(turns[x]), *traffic_of(x)] for x in turns])
            for (*_, turns), (*_, long) in zip(records[::2], records[1::2], strict=True)
        ]
    )
    power, *costs = torch.linalg.lstsq(table[:, 1:], table[:, 0]).solution.tolist()
    return [float(f"{x / (power + BURST_WEIGHT):.3g}") for x in costs]
