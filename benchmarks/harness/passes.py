"""Cases that are timed forward and backward."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.harness.timing import (
    OURS,
    Case,
    Inputs,
    relative_error,
)

SLEEP_CYCLES = 18_000_000  # About 10 ms.
# Returns the result, then the gradients.
Passes = Callable[[], Sequence[Tensor]]
Upstream = Tensor | tuple[Tensor, ...] | None


@contextmanager
def host_running_ahead() -> Iterator[None]:
    torch.cuda._sleep(SLEEP_CYCLES)
    yield


def random(*shape: int, scale: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


def both_passes(
    forward: Callable[..., Any], tensors: Inputs, upstream: Upstream, trains: bool = True
) -> Sequence[Tensor]:
    """`upstream` is for those results that have a gradient."""
    leaves = [x.detach().requires_grad_(trains) for x in tensors]
    results = forward(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    tracked = [x for x in results if x.requires_grad]
    grads = torch.autograd.grad(tracked, leaves, upstream) if trains else ()
    return *(x.detach() for x in results), *grads


def optional_peers(**makers: tuple[str, Callable[[], Passes]]) -> dict[str, Passes]:
    """Those whose package is installed, and which accept the case."""
    peers = {}
    for name, (package, make) in makers.items():
        if importlib.util.find_spec(package):
            try:
                passes = make()
                passes()
                peers[name] = passes
            except Exception as error:
                print(f"  note: {name} is left out of the next case: {error!r:.200}")
    return peers


def block_case(
    name: str,
    formula: Callable[..., Any],
    ours: Callable[..., Any],
    tensors: Inputs,
    upstream: Upstream,
    others: dict[str, Passes],
    flops: int,
    trains: bool = True,
) -> Case:
    """Races `ours` against `formula`, eager and compiled, and against the others."""
    forwards = {OURS: ours, "eager": formula, "compile": torch.compile(formula, dynamic=False)}
    candidates: dict[str, Passes] = {
        name: partial(both_passes, f, tensors, upstream, trains) for name, f in forwards.items()
    }
    candidates |= others

    @cache
    def exact() -> Sequence[Tensor]:
        wide_upstream = tree_map_only(Tensor, Tensor.double, upstream)
        return both_passes(formula, [x.double() for x in tensors], wide_upstream, trains)

    def error_of(outcome: Sequence[Tensor], _: Inputs) -> float:
        errors = [relative_error(x, y) for x, y in zip(outcome, exact(), strict=True)]
        return float(torch.tensor(errors).max())  # Unlike Python's, this maximum keeps a NaN.

    return Case(
        name=name,
        make_inputs=tuple,
        candidates=candidates,
        error_of=error_of,
        tolerance=2**-7,
        bytes_moved=2 * sum(x.nbytes for x in tensors),
        flops=flops,
        uncapturable=set(candidates),
        load=host_running_ahead,
        measures_memory=True,
    )
