"""Fills Inductor's and Triton's caches for the families that compile, in parallel processes."""

import argparse
import importlib.util
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

from benchmarks import blocks, gather, llms, moe


def compile_cases(family: str) -> None:
    for case in (blocks.FAMILIES | moe.FAMILIES)[family]():
        case.candidates["compile"]()


def compile_gather(size: gather.Size) -> None:
    for passes in gather.PASSES:
        load = gather.Workload(size, passes)
        load.run(load.peers()["compile"], load.x, load.upstream)


def compile_step(name: str, variant: str) -> None:
    step = llms.make_step(name, variant)
    # The optimizer's state compiles nothing, and would not leave room for the other processes.
    with mock.patch("torch.optim.AdamW.step"):
        step()


def step_jobs(
    name: str, variants: tuple[str, ...] = ("inductor", "compiled")
) -> list[Callable[[], None]]:
    return [partial(compile_step, name, variant) for variant in variants]


TORCHAO = ("torchao",) if importlib.util.find_spec("torchao") else ()
JOBS: dict[str, list[Callable[[], None]]] = {
    "loss": [partial(compile_cases, "loss")],
    "mlp": [partial(compile_cases, "mlp")],
    "moe": [partial(compile_cases, "moe")],
    "gather": [partial(compile_gather, size) for size in gather.SIZES],
    "llms-compiled": step_jobs("llama-1b"),
    "llms-fp8": step_jobs("llama-1b", ("inductor", "fp8-compiled", *TORCHAO)),
    "llms-moe-best": step_jobs("qwen3-moe"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm", description=__doc__)
    parser.add_argument("families", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    families = parser.parse_args().families
    if unknown := set(families) - JOBS.keys():
        parser.error(f"expected a family among {', '.join(JOBS)}, got {unknown.pop()!r}")
    jobs = [job for family in families for job in JOBS[family]]
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


if __name__ == "__main__":
    main()
