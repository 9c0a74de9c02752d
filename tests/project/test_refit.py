"""The planner's fit, on timings that the cost model itself makes up."""

import shutil

import pytest
import torch

from benchmarks.refit import constants
from benchmarks.refit.fit import Timings, fit
from benchmarks.refit.measure import measure
from benchmarks.refit.products import Product, random_products
from torch_ext._ops.plan import ranked_plans


def untimed(count):
    records = []
    for product in random_products(count):
        plans = ranked_plans(product.size, product.layout, math=product.math)[:12]
        times = [1.0] * len(plans)
        records.append({"product": product, "device": [132], "plans": plans, "microseconds": times})
    return records


def test_the_header_holds_the_constants_that_the_planner_ranks_by():
    records = [r for r in untimed(100) if r["product"][3:6] == (2, 0, False)]
    # With a short K, no plan is put back for its memory.
    records = [r for r in records if r["product"].size[3] < 512 and r["product"].size[0] == 1]
    estimates = Timings(records).log_estimates(constants.read())
    assert len(records) > 10
    assert (estimates.diff() >= 0).all()


def test_the_fit_learns_another_card():
    records, present = untimed(80), constants.read()
    other = (torch.tensor(present) * torch.randn(len(present)).mul(0.4).exp()).tolist()
    for record, times in zip(records, Timings(records).log_estimates(other).exp(), strict=True):
        record["microseconds"] = times[: len(record["plans"])].tolist()
    timings = Timings(records)
    assert timings.loss(fit(timings, present, steps=60)) - 1 < (timings.loss(present) - 1) / 3


def test_constants_are_written_back_in_place(tmp_path):
    header = tmp_path / "constants.h"
    shutil.copy(constants.HEADER, header)
    doubled = [2 * value for value in constants.read()]
    constants.write(doubled, header)
    assert constants.read(header) == pytest.approx(doubled, rel=5e-3)


def test_a_product_is_timed_under_each_of_its_plans(hopper):
    with torch.cuda.stream(torch.cuda.Stream()):
        record = measure(Product((2, 100, 77, 300), "tn", "half", 4, c_bytes=4))
    assert len(record["microseconds"]) == len(set(record["plans"])) > 1
