"""Fits the constants of the C++ cost model to timed plans."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.refit.products import Product
from torch_ext._library import ops

# Plans whose estimates are this close count as equally likely to be picked.
SOFTNESS = 0.015
# What errors in the times cost beside a wrong pick. Those between a product's plans keep the plans
# that were not timed in their place, and those of its level keep the constants physical.
ORDER_WEIGHT, LEVEL_WEIGHT = 0.5, 0.1
# Holds a constant that the timings say nothing about where it was.
INERTIA = 2e-4


class Timings:
    """A row for each product and a column for each plan. Absent plans repeat the last one."""

    def __init__(self, records: list[dict[str, Any]], light: bool = False) -> None:
        self.estimate = ops._estimate_light_times if light else ops._estimate_gemm_times
        width = max(len(record["plans"]) for record in records)
        fields, times = [], []
        for record in records:
            shape = Product(*record["product"]).fields(*record["device"])
            columns = [min(i, len(record["plans"]) - 1) for i in range(width)]
            fields.append([[*shape, *record["plans"][i]] for i in columns])
            times.append([record["microseconds"][i] for i in columns])
        self.fields = torch.tensor(fields)
        self.log_times = torch.tensor(times, dtype=torch.float64).log()
        self.log_losses = self.log_times - self.log_times.amin(1, keepdim=True)
        weights = torch.tensor([Product(*record["product"]).weight for record in records])
        self.weights = weights.double() / weights.sum()
        counts = torch.tensor([len(record["plans"]) for record in records])
        self.is_timed = torch.arange(width) < counts[:, None]

    def log_estimates(self, constants: list[float]) -> Tensor:
        times: Tensor = self.estimate(self.fields.flatten(0, 1), constants)
        return times.log().view_as(self.log_times)

    def cost(self, log_estimates: Tensor) -> Tensor:
        picks = (log_estimates / -SOFTNESS).masked_fill(~self.is_timed, -torch.inf).softmax(1)
        errors, counts = (log_estimates - self.log_times) * self.is_timed, self.is_timed.sum(1)
        level = errors.sum(1) / counts
        spread = errors.square().sum(1) / counts - level.square()
        loss = (picks * self.log_losses).sum(1)
        return self.weights @ (loss + ORDER_WEIGHT * spread + LEVEL_WEIGHT * level.square())

    def loss(self, constants: list[float]) -> float:
        """The geometric mean of the picked plan's time over the fastest plan's."""
        picked = self.log_estimates(constants).argmin(1, keepdim=True)
        return float(self.log_losses.gather(1, picked).mean().exp())

    def describe(self, constants: list[float]) -> str:
        error = (self.log_estimates(constants) - self.log_times)[self.is_timed].abs().median()
        slower = self.loss(constants) - 1
        return f"picks are {slower:.1%} slower than the fastest; estimates are off by {error:.1%}"


def fit(timings: Timings, start: list[float], steps: int = 150) -> list[float]:
    """Descends on the logarithms of the constants, with the model's slopes from differences."""
    origin = torch.tensor(start, dtype=torch.float64)
    change = torch.zeros_like(origin, requires_grad=True)
    optimizer = torch.optim.Adam([change], lr=0.02)
    nudges = torch.eye(len(start), dtype=torch.float64) * 1e-5
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        here = change.detach()
        base, *nudged = (
            timings.log_estimates((origin * x.exp()).tolist()) for x in (here, *(here + nudges))
        )
        slopes = (torch.stack(nudged, -1) - base[..., None]) / 1e-5
        optimizer.zero_grad()
        (timings.cost(base + slopes @ (change - here)) + INERTIA * change.square().sum()).backward()
        optimizer.step()
    return (origin * change.detach().exp()).tolist()
