"""Times plans on this GPU for a while, and adds them to its file."""

import argparse
import itertools
import multiprocessing
import random
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.refit import power, timings
from benchmarks.refit.blocks import measure_block
from benchmarks.refit.measure import join_workers, measure, on_this_gpu, sensible_plans
from benchmarks.refit.products import benchmark_products, drawn_products
from benchmarks.refit.timings import Record
from torch_ext._ops.plan import Shape

LARGE_MICROSECONDS = 60
# Of the time. The large products run in one stretch, which holds the GPU at its power limit.
SHARES = {"small": 0.45, "large": 0.3, "blocks": 0.1, "power": 0.15}
# Of the products that are handed out at once. Those for the power limit need the GPU to themselves.
BATCHES = {"small": 96, "large": 96, "blocks": 16, "power": 1}
# Capturing a product's plans takes as long as running them.
WORKERS = 6


def measure_plain(large: bool, product: tuple[str, Shape]) -> list[Record]:
    source, shape = product[0], on_this_gpu(product[1])
    is_large = sensible_plans(shape)[1] >= LARGE_MICROSECONDS
    return [measure(shape, source)] if is_large == large else []


def work_of(
    kind: str, seed: str, held_out: bool
) -> tuple[Callable[[Any], list[Record]], Iterator[Any]]:
    if kind == "blocks":
        return measure_block, (f"{seed} {i}" for i in itertools.count())
    if kind == "power":
        return power.measure_sustained, power.large_products(random.Random(seed))
    named = (("benchmark", shape) for shape in benchmark_products())
    products = itertools.chain(named, drawn_products(random.Random(seed)))
    wanted = (x for x in products if not held_out or timings.is_held_out(*x))
    return partial(measure_plain, kind == "large"), wanted


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refit.collect", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0, help="another one draws other products")
    parser.add_argument("--folder", type=Path, default=timings.FOLDER)
    parser.add_argument("--only", choices=SHARES, nargs="+", default=list(SHARES))
    parser.add_argument(
        "--held-out", action="store_true", help="of plain products, only those that are not fitted"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("expected a Hopper GPU")
    name = re.sub(r"\W+", "-", torch.cuda.get_device_name().removeprefix("NVIDIA ")).lower()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(WORKERS, context, join_workers, (context.Lock(),)) as workers:
        for kind in args.only:
            task, inputs = work_of(kind, f"{name} {args.seed}", args.held_out)
            deadline, count = time.monotonic() + args.seconds * SHARES[kind], 0
            path = args.folder / (power.FOLDER.name if kind == "power" else "") / f"{name}.jsonl.xz"
            path.parent.mkdir(exist_ok=True)
            while time.monotonic() < deadline:
                batch = itertools.islice(inputs, BATCHES[kind])
                records = list(itertools.chain(*workers.map(task, batch)))
                timings.append(path, records)
                count += len(records)
            print(f"Added {count} records to {path}: {kind}", flush=True)


if __name__ == "__main__":
    main()
