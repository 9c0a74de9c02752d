"""The timings as tensors, with a row for each plan that a product may really get."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from benchmarks.refit.models import CUBLAS_PLAN, MODELS, Model, exceed_allowance
from benchmarks.refit.timings import ROUTED, Record
from torch_ext._ops.plan import LightPlan, Plan


def eligible_times(record: Record) -> dict[Plan | LightPlan, float]:
    """A plan was timed whole, so one that would run in parts gives way to the routed call."""
    _, shape, timed = record
    times = {plan: time for plan, time in timed.items() if not isinstance(plan, str)}
    heavy = [plan for plan in times if isinstance(plan, Plan)]
    excessive = list(compress(heavy, exceed_allowance(shape, heavy)))
    if excessive and len(excessive) == len(heavy) and ROUTED in timed:
        fastest = min(excessive, key=times.__getitem__)
        excessive.remove(fastest)
        times[fastest] = timed[ROUTED]
    if shape.math_name == "fp64":
        times[CUBLAS_PLAN] = timed[ROUTED]
    return {plan: time for plan, time in times.items() if plan not in excessive}


def least_of_each(products: Tensor, values: Tensor) -> Tensor:
    """For each row, the least value among its product's rows."""
    least = values.new_full((int(products.max()) + 1,), torch.inf)
    return least.scatter_reduce(0, products, values, "amin")[products]


def sum_of_each(products: Tensor, values: Tensor) -> Tensor:
    sums = values.new_zeros(int(products.max()) + 1, *values.shape[1:])
    return sums.index_add(0, products, values)[products]


@dataclass
class Samples:
    """Of one model."""

    model: Model
    rows: Tensor
    products: Tensor
    log_times: Tensor
    #: The logarithm of the time over the fastest plan's, of any kernel.
    log_regrets: Tensor


def samples_of(records: Sequence[Record]) -> list[Samples]:
    columns: dict[type, list[tuple[tuple[int, ...], int, float, float]]] = {
        model.kind: [] for model in MODELS
    }
    for product, record in enumerate(records):
        times = eligible_times(record)
        best = min(times.values())
        for plan, time in times.items():
            columns[type(plan)].append((record.shape + plan, product, time, time / best))
    samples = []
    for model in MODELS:
        rows, products, *ratios = zip(*columns[model.kind], strict=True)
        logs = torch.tensor(ratios, dtype=torch.float64).log()
        samples.append(Samples(model, torch.tensor(rows), torch.tensor(products), *logs))
    return samples
