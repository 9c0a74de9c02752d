"""The fp32 sum of gathered rows over a graph's edges: forward, and forward with backward.

The race is on edges sorted by target. A name in brackets is ours in another setting, and no peer.
"""

import dataclasses
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import both_passes, host_running_ahead
from benchmarks.harness.timing import (
    OURS,
    ROUNDS,
    Candidate,
    Case,
    Inputs,
    Result,
    check,
    enqueue_timed,
    peak_bytes_of,
    race,
    relative_error,
)
from torch_ext._ops.edges import scatter_reduce


class Size(NamedTuple):
    rows: int
    segments: int
    edges: int
    width: int
    degrees: str


SIZES = [
    Size(170_000, 170_000, 2_300_000, 128, "power"),
    Size(2_400_000, 2_400_000, 20_000_000, 64, "power"),
    Size(230_000, 230_000, 10_000_000, 16, "even"),
    Size(10_000_000, 65_536, 2_000_000, 128, "even"),
]
PASSES = ["forward", "training"]
# Columns are independent. A step of five meets every place in a vector of four.
CHECKED = (slice(None), slice(None, None, 5))


def make_edges(
    rows: int, segments: int, edges: int, degrees: str, device: str | torch.device
) -> tuple[Tensor, Tensor]:
    """Unsorted sources and targets. Under `power`, an end is floor(n * u^4), renumbered."""
    if degrees not in ("power", "even"):
        raise ValueError(f"expected degrees to be 'power' or 'even', got {degrees!r}")

    def ends(count: int) -> Tensor:
        if degrees == "even":
            return torch.randint(count, (edges,), device=device)
        ranks = torch.rand(edges, dtype=torch.float64, device=device).pow(4).mul(count).long()
        return torch.randperm(count, device=device)[ranks]

    return ends(rows), ends(segments)


def scatter_add(x: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    rows = x.index_select(0, sources)
    return x.new_zeros(count, x.shape[1]).scatter_add_(0, targets[:, None].expand_as(rows), rows)


class Workload:
    def __init__(self, size: Size, passes: str, device: str = "cuda") -> None:
        self.size, self.passes = size, passes
        self.x = torch.randn(size.rows, size.width, device=device)
        self.upstream = torch.randn(size.segments, size.width, device=device)
        self.unsorted, self.sorted = torch.empty(2, 2, size.edges, dtype=torch.long, device=device)
        self.offsets = self.sorted.new_empty(size.segments + 1)
        self.renew()

    def renew(self) -> None:
        """Writes another graph into the same tensors."""
        rows, segments, edges, _, degrees = self.size
        self.unsorted.copy_(torch.stack(make_edges(rows, segments, edges, degrees, self.x.device)))
        self.sorted.copy_(self.unsorted[:, self.unsorted[1].argsort(stable=True)])
        bounds = torch.arange(segments + 1, device=self.x.device)
        self.offsets.copy_(torch.searchsorted(self.sorted[1], bounds))

    def ours(self, x: Tensor) -> Tensor:
        return tx.segment_reduce(x, offsets=self.offsets, index=self.sorted[0])

    def ours_unsorted(self, x: Tensor) -> Tensor:
        sources, targets = self.unsorted
        return scatter_reduce(x, "sum", targets, self.size.segments, index=sources)

    def peers(self) -> dict[str, Candidate]:
        (sources, targets), count = self.sorted, self.size.segments
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parts = self.offsets.int(), sources.int(), self.x.new_ones(len(sources))
            matrix = torch.sparse_csr_tensor(*parts, (count, len(self.x)))
        torch.compiler.reset()  # Dynamo compiles one function only so many times.
        compiled = torch.compile(scatter_add, fullgraph=True, dynamic=False)
        return {
            "scatter_add": lambda x: scatter_add(x, sources, targets, count),
            "compile": lambda x: compiled(x, sources, targets, count),
            "cusparse": lambda x: matrix @ x,
            "embedding_bag": lambda x: F.embedding_bag(
                sources, x, self.offsets, mode="sum", include_last_offset=True
            ),
        }

    def run(self, forward: Candidate, x: Tensor, upstream: Tensor) -> Sequence[Tensor]:
        return [forward(x)] if self.passes == "forward" else both_passes(forward, [x], upstream)

    def error_of(self, outcome: Sequence[Tensor], _: Inputs) -> float:
        sources, targets = self.unsorted
        formula = partial(scatter_add, sources=sources, targets=targets, count=self.size.segments)
        exact = self.run(formula, self.x[CHECKED].double(), self.upstream[CHECKED].double())
        errors = [relative_error(x[CHECKED], y) for x, y in zip(outcome, exact, strict=True)]
        return float(torch.tensor(errors).max())

    def case(self, forwards: dict[str, Candidate]) -> Case:
        rows, segments, edges, width, degrees = self.size
        # A row counts each time that it is gathered.
        moved = edges * (4 * width + 8) + self.upstream.nbytes
        if self.passes == "training":
            moved += edges * (4 * width + 8) + self.x.nbytes
        return Case(
            name=f"{rows}x{segments}x{edges}x{width} {degrees} {self.passes}",
            make_inputs=lambda: (self.x, self.upstream),
            candidates={name: partial(self.run, f) for name, f in forwards.items()},
            error_of=self.error_of,
            tolerance=1e-5,
            bytes_moved=moved,
            uncapturable=set(forwards),
            load=host_running_ahead,
            measures_memory=True,
        )


def first_call(load: Workload, forward: Candidate) -> tuple[float, int]:
    """The time on a graph not seen before, and the peak memory, with the sorts that are kept."""
    case = load.case({OURS: forward})
    inputs = case.make_inputs()
    run = partial(case.candidates[OURS], *inputs)
    torch.ops.torch_ext._forget_edges()
    peak = peak_bytes_of(run)
    timers = []
    for _ in range(ROUNDS):
        load.renew()
        with host_running_ahead():
            timers.append(enqueue_timed(run))
    check(case, OURS, inputs)
    return statistics.median(timer() for timer in timers), peak


def measure(load: Workload) -> Result:
    result = race(load.case({OURS: load.ours} | load.peers()))
    unsorted = race(load.case({OURS: load.ours_unsorted}))
    asides = {
        "(first)": first_call(load, load.ours),
        "(unsorted)": (unsorted.microseconds[OURS], unsorted.peak_bytes[OURS]),
        "(unsorted, first)": first_call(load, load.ours_unsorted),
    }
    torch.ops.torch_ext._forget_edges()
    return dataclasses.replace(
        result,
        microseconds=result.microseconds | {name: time for name, (time, _) in asides.items()},
        peak_bytes=result.peak_bytes | {name: peak for name, (_, peak) in asides.items()},
    )


def results() -> Iterator[Result]:
    for passes in PASSES:
        ratios = []
        for size in SIZES:
            yield (result := measure(Workload(size, passes)))
            ratios.append(result.ratio or 0)
        mean = statistics.geometric_mean(ratios)
        print(f"  note: {passes} has a geometric mean of {mean:.2f}, at worst {min(ratios):.2f}")


FAMILIES: dict[str, Callable[[], Iterator[Result]]] = {"gather": results}
