"""The timing method: cold L2, CUDA graphs, interleaved candidates, the median of nine rounds."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.plan import forced

OURS = "ours"
# A candidate that does only a part of the work. It is timed, but is no peer and is not checked.
REFERENCE = "products"
ROTATED_BYTES = 160e6
MAX_SETS = 32
ROUND_MICROSECONDS = 2000
ROUNDS = 9
# A peer this many times slower than another on its first run is not timed again.
HOPELESS = 4

Inputs = Sequence[Any]
Candidate = Callable[..., Tensor]


@dataclass
class Case:
    """One race. Each candidate is called with a set of inputs and returns the result."""

    name: str
    make_inputs: Callable[[], Inputs]
    candidates: Mapping[str, Callable[..., Any]]
    error_of: Callable[[Any, Inputs], float]
    tolerance: float
    bytes_moved: int
    flops: int = 0
    # Peers that synchronise, and so run outside a graph.
    uncapturable: set[str] = field(default_factory=set)
    on_cpu: bool = False
    # What else the GPU does during a round, and how many calls a round has if that is fixed.
    load: Callable[[], AbstractContextManager[None]] = nullcontext
    calls: int | None = None
    measures_memory: bool = False


Families = dict[str, Callable[[], Iterator[Case]]]


def on_other_gpus(family: Callable[[], Iterator[Case]]) -> Iterator[Case]:
    """Each case is raced while our operators take the path that they take off Hopper."""
    with forced(cublas=True):
        yield from family()


@dataclass
class Result:
    name: str
    microseconds: dict[str, float]
    ratio: float | None  # The fastest peer's time over ours.
    teraflops: float = 0
    terabytes_per_second: float = 0
    memory_ratio: float | None = None  # Our peak over the peer's.
    peak_bytes: dict[str, int] = field(default_factory=dict)


def fastest_peer(times: dict[str, float]) -> str | None:
    return min(times.keys() - {OURS, REFERENCE}, key=times.__getitem__, default=None)


def compare(name: str, times: dict[str, float], peak_bytes: dict[str, int]) -> Result:
    result = Result(name, times, None, peak_bytes=peak_bytes)
    if peer := fastest_peer(times):
        result.ratio = times[peer] / times[OURS]
        result.memory_ratio = peak_bytes[OURS] / peak_bytes[peer] if peak_bytes else None
    return result


def peak_bytes_of(run: Callable[[], object], held_before: int | None = None) -> int:
    """The most that `run` holds, beyond what was held before it or at some earlier time."""
    held_before = torch.cuda.memory_allocated() if held_before is None else held_before
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - held_before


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


def timed_on_cpu(run: Callable[[], object]) -> Callable[[], float]:
    start = time.perf_counter()
    run()
    elapsed = (time.perf_counter() - start) * 1e6
    return lambda: elapsed


def repeated(
    candidate: Candidate,
    sets: Sequence[Inputs],
    calls: int,
    in_graph: bool = True,
    pool: Any = None,
) -> Callable[[], None]:
    def run() -> None:
        for call in range(calls):
            candidate(*sets[call % len(sets)])

    if not in_graph:
        return run
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    run()
    graph.capture_end()
    return graph.replay


def check(case: Case, name: str, inputs: Inputs) -> None:
    error = case.error_of(case.candidates[name](*inputs), inputs)
    if not error <= case.tolerance:
        if name == OURS:
            raise AssertionError(f"{case.name}: our relative error is {error:.1e}")
        print(f"  note: {name} has a relative error of {error:.1e} on {case.name}")


def race(case: Case) -> Result:
    """Must run on a side stream, which capture needs."""
    timed = timed_on_cpu if case.on_cpu else enqueue_timed
    sets = input_sets(case)
    times, rounds, peaks = {}, {}, {}
    for name, candidate in case.candidates.items():
        if name == REFERENCE:
            candidate(*sets[0])
        else:
            check(case, name, sets[0])
        if case.measures_memory:
            peaks[name] = peak_bytes_of(partial(candidate, *sets[0]))
    for name, candidate in case.candidates.items():
        in_graph = not case.on_cpu and name not in case.uncapturable
        one_pass = repeated(candidate, sets, len(sets), in_graph)
        times[name] = timed(one_pass)() / len(sets)
        if times[name] * len(sets) < ROUND_MICROSECONDS:
            # The first replay of a graph also uploads it.
            times[name] = timed(one_pass)() / len(sets)
        calls = case.calls or math.ceil(ROUND_MICROSECONDS / times[name] / len(sets)) * len(sets)
        run = repeated(candidate, sets, calls, in_graph) if calls != len(sets) else one_pass
        rounds[name] = (run, calls)

    hopeless = HOPELESS * times[fastest_peer(times) or OURS]
    names = [name for name in rounds if name == OURS or times[name] < hopeless]
    timers: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
    for i in range(ROUNDS + 1):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            with case.load():
                timers[name].append(timed(rounds[name][0]))
    for name in names:
        times[name] = statistics.median(timer() for timer in timers[name][1:]) / rounds[name][1]
    result = compare(case.name, times, peaks)
    result.teraflops = case.flops / times[OURS] / 1e6
    result.terabytes_per_second = case.bytes_moved / times[OURS] / 1e6
    return result
