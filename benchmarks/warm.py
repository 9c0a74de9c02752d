"""Fills Inductor's and Triton's caches for the families that compile, in parallel processes."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.blocks import logprobs, lora, loss_and_mlp, moe, norm
from benchmarks.reductions import gather

BLOCKS = loss_and_mlp.FAMILIES | logprobs.FAMILIES | moe.FAMILIES | norm.FAMILIES | lora.FAMILIES


def compile_cases(family: str) -> None:
    for case in BLOCKS[family]():
        case.candidates["compile"]()


def compile_gather(size: gather.Size) -> None:
    for passes in gather.PASSES:
        load = gather.Workload(size, passes)
        load.run(load.peers()["compile"], load.x, load.upstream)


WORK: dict[str, list[Callable[[], None]]] = {
    **{x: [partial(compile_cases, x)] for x in BLOCKS},
    "gather": [partial(compile_gather, size) for size in gather.SIZES],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm", description=__doc__)
    parser.add_argument("families", nargs="*", default=list(WORK), help=", ".join(WORK))
    families = parser.parse_args().families
    if unknown := set(families) - WORK.keys():
        parser.error(f"expected a family among {', '.join(WORK)}, got {unknown.pop()!r}")
    tasks = [task for family in families for task in WORK[family]]
    with ProcessPoolExecutor(len(tasks), multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()


if __name__ == "__main__":
    main()
