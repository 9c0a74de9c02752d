"""Runs the contenders of the chosen jobs, but for those that have a result already."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from benchmarks.harness.timing import Result
from benchmarks.steps.jobs.catalog import JOBS, Job
from benchmarks.steps.jobs.contenders import CONTENDERS, entries
from benchmarks.steps.jobs.standings import Runs, standing_of
from benchmarks.steps.jobs.turns import Outcome, take_turns
from benchmarks.steps.jobs.worker import Task

COMMAND = [sys.executable, "-u", "-m", "benchmarks.steps.jobs.worker"]
# What a process holds on the GPU outside PyTorch's allocator.
CONTEXT_BYTES = 750 << 20
SETTINGS = {
    # The processes fill the cores already.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "UNSLOTH_FORCE_SINGLE_COMPILE_WORKER": "1",
    "HF_HUB_OFFLINE": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
}


def environment() -> dict[str, str]:
    """A worker runs in a scratch folder, so its paths are absolute."""
    paths = [str(Path(__file__).parents[3]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    joined = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    return os.environ | SETTINGS | {"PYTHONPATH": joined}


def missing_package(task: Task) -> str | None:
    needed = [CONTENDERS[task.contender].needs, "bitsandbytes" if task.job.nf4 else None]
    packages = (name.partition(".")[0] for name in needed if name)
    return next((name for name in packages if not importlib.util.find_spec(name)), None)


def describe(task: Task, outcome: Outcome) -> str:
    parts = [f"  note: {task.name}, {task.contender}:"]
    if "microseconds" in outcome:
        parts += [f"{outcome['microseconds'] / 1000:.1f} ms / {outcome['peak_bytes'] >> 20} MiB,"]
    parts += [outcome.get("error") or "losses " + " ".join(f"{x:.4f}" for x in outcome["losses"])]
    return " ".join([*parts, f"({outcome.get('seconds', 0)} s)"])


def race(
    names: Iterable[str],
    runs: Runs,
    save: Callable[[], object],
    *,
    processes: int,
    timeout: float,
    contenders: Iterable[str] = CONTENDERS,
    jobs: dict[str, Job] = JOBS,
    device: str = "cuda",
) -> Iterator[Result]:
    """Adds each outcome to `runs` and calls `save`. A fault of ours raises at the end."""
    names, contenders = list(names), set(contenders)
    tasks = {
        (owner, contender): Task(owner, jobs[owner], contender, device)
        for name in names
        for contender, owner in entries(name, jobs).items()
        if contender in contenders
    }

    def record(task: Task, outcome: Outcome) -> None:
        runs.setdefault(task.name, {})[task.contender] = outcome
        save()
        print(describe(task, outcome), flush=True)

    pending, absent = [], set()
    for key, task in tasks.items():
        if "losses" in runs.get(task.name, {}).get(task.contender, {}):
            continue
        if package := missing_package(task):
            record(task, {"error": f"`{package}` is not installed"})
            absent.add(key)
        else:
            pending.append(task)
    pending.sort(key=lambda task: not CONTENDERS[task.contender].compiles)
    processes = min(processes, len(pending))
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else sys.maxsize
    # The rest is for what the allocators cache beyond their peaks.
    memory = free // 10 * 9 - processes * CONTEXT_BYTES
    for task, outcome in take_turns(
        COMMAND, environment(), pending, processes=processes, memory=memory, timeout=timeout
    ):
        record(task, outcome)

    wrong = []
    for name in names:
        standing = standing_of(name, jobs, runs)
        for ours in standing.side(ours=True):
            yield standing.result(f"{name}, {ours}", ours)
        for contender, fault in standing.faults.items():
            if contender in contenders:
                print(f"  note: {name}, {contender} does not count: {fault}")
                if CONTENDERS[contender].is_ours and (name, contender) not in absent:
                    wrong.append(f"{name}, {contender}: {fault}")
    if wrong:
        raise AssertionError("\n".join(wrong))
