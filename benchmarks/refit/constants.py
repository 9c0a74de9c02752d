"""Fits a cost model's constants to timed plans, by Gauss-Newton steps on their logarithms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.refit.samples import Samples, sum_of_each

# Of the logarithm of a time. Far larger errors are mostly stalls of the GPU, and count little.
USUAL_ERROR = 0.05
# A plan that is so much slower than the fastest counts half.
NEAR = 0.25
# An error that all plans of a product share changes no choice, so this much of it is forgiven.
FORGIVEN = 0.6
# Holds a constant that the timings say little about.
DAMPING = 3e-5
# The fit ends at a step that gains less than this share of the loss.
LEAST_GAIN = 2e-3
MOST_ROWS = 60_000


def fit_constants(samples: Samples, start: Sequence[float]) -> list[float]:
    """It ends where it can gain no more, so its result is its own fit."""
    step = -(-len(samples.rows) // MOST_ROWS)
    rows, products = samples.rows[::step].contiguous(), samples.products[::step]
    nearness = 1 / (1 + (samples.log_regrets[::step] / NEAR) ** 2)
    shares = nearness / sum_of_each(products, nearness)
    weights = shares * sum_of_each(products, nearness) ** 0.25
    weights /= weights.sum()

    def errors_of(constants: Tensor) -> Tensor:
        errors = samples.model.times(rows, constants.tolist()).log() - samples.log_times[::step]
        return errors - FORGIVEN * sum_of_each(products, shares * errors)

    def loss_of(constants: Tensor) -> float:
        return float(weights @ torch.log1p((errors_of(constants) / USUAL_ERROR) ** 2))

    def rounded(values: Tensor) -> Tensor:
        return values.new_tensor([float(f"{x:.3g}") for x in values.tolist()])

    constants = torch.tensor(start, dtype=torch.float64)
    identity = torch.eye(len(constants), dtype=torch.float64)
    while True:
        errors = errors_of(constants)
        slopes = torch.stack([errors_of(constants * (1 + 1e-4 * x)) - errors for x in identity])
        slopes /= 1e-4
        weighted = slopes * weights / (1 + (errors / USUAL_ERROR) ** 2)
        change = torch.linalg.solve(weighted @ slopes.T + DAMPING * identity, -weighted @ errors)
        better = min((rounded(constants * (x * change).exp()) for x in (0.3, 1, 2)), key=loss_of)
        if loss_of(better) > (1 - LEAST_GAIN) * loss_of(constants):
            return constants.tolist()
        constants = better
