"""The timing method: cold L2, CUDA graphs, interleaved candidates, the median of nine rounds."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

OURS = "ours"
ROTATED_BYTES = 160e6
MAX_SETS = 32
ROUND_MICROSECONDS = 2000
ROUNDS = 9

Inputs = Sequence[Any]
Candidate = Callable[..., Tensor]


@dataclass
class Case:
    """One race. Each candidate is called with a set of inputs and returns the result."""

    name: str
    make_inputs: Callable[[], Inputs]
    candidates: dict[str, Candidate]
    error_of: Callable[[Tensor, Inputs], float]
    tolerance: float
    bytes_moved: int
    flops: int = 0
    # Peers that synchronise, and so run outside a graph.
    uncapturable: set[str] = field(default_factory=set)


@dataclass
class Result:
    name: str
    microseconds: dict[str, float]
    ratio: float  # The fastest peer's time over ours.
    teraflops: float
    terabytes_per_second: float


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.double() - exact).norm() / exact.norm())


def input_sets(case: Case) -> list[Inputs]:
    """Enough sets that each has left L2 before it is used again."""
    count = min(MAX_SETS, math.ceil(ROTATED_BYTES / case.bytes_moved))
    return [case.make_inputs() for _ in range(count)]


def enqueue_timed(run: Callable[[], object]) -> Callable[[], float]:
    """Returns a function that waits for the run and gives its microseconds."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()

    def elapsed() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000

    return elapsed


def repeated(
    candidate: Candidate, sets: list[Inputs], calls: int, in_graph: bool = True
) -> Callable[[], None]:
    def run() -> None:
        for call in range(calls):
            candidate(*sets[call % len(sets)])

    if not in_graph:
        return run
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    run()
    graph.capture_end()
    return graph.replay


def race(case: Case) -> Result:
    """Must run on a side stream, which capture needs."""
    sets = input_sets(case)
    rounds = {}
    for name, candidate in case.candidates.items():
        error = case.error_of(candidate(*sets[0]), sets[0])
        if not error <= case.tolerance:
            if name == OURS:
                raise AssertionError(f"{case.name}: our relative error is {error:.1e}")
            print(f"  note: {name} has a relative error of {error:.1e} on {case.name}")
        in_graph = name not in case.uncapturable
        probe = repeated(candidate, sets, len(sets), in_graph)
        probe()
        passes = math.ceil(ROUND_MICROSECONDS / enqueue_timed(probe)())
        calls = passes * len(sets)
        rounds[name] = (repeated(candidate, sets, calls, in_graph) if passes > 1 else probe, calls)

    names = list(rounds)
    timers: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
    for i in range(ROUNDS + 1):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            timers[name].append(enqueue_timed(rounds[name][0]))
    # The first round uploads the graphs.
    times = {n: statistics.median(t() for t in timers[n][1:]) / rounds[n][1] for n in names}
    ours = times[OURS]
    best_peer = min(time for name, time in times.items() if name != OURS)
    return Result(
        case.name, times, best_peer / ours, case.flops / ours / 1e6, case.bytes_moved / ours / 1e6
    )
