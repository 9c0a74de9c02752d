"""The planner's fit, and that the numbers in the source are its output."""

import dataclasses
import itertools
import random
import shutil

import pytest
import torch

from benchmarks.refit import power, timings
from benchmarks.refit.constants import fit_constants
from benchmarks.refit.measure import measure, on_this_gpu, sensible_plans
from benchmarks.refit.models import HOPPER, MODELS, read_constants, rows_of
from benchmarks.refit.network import (
    SHORTLIST_FACTOR,
    SHORTLIST_LENGTH,
    loss_of,
    read_network,
    shortlist_of,
    train,
)
from benchmarks.refit.products import benchmark_products, drawn_products
from benchmarks.refit.regret import PAGE, regret_of, regret_table
from benchmarks.refit.samples import samples_of
from torch_ext._ops.plan import Shape, ranked_plans


@pytest.fixture(scope="module")
def fitted():
    return list(itertools.chain(*timings.by_card(held_out=False).values()))


@pytest.fixture(scope="module")
def few(fitted):
    return samples_of(fitted[::20])


def loss_with(networks, shortlists):
    corrections = [f(x.features) for f, x in zip(networks, shortlists, strict=True)]
    return float(loss_of(shortlists, corrections))


def test_the_source_holds_the_fit_of_the_timings(fitted):
    """Training is not the same to the bit on every CPU, so a network must give its fit's loss."""
    samples = samples_of(fitted)
    for x in samples:
        assert fit_constants(x, x.model.constants()) == x.model.constants()
    networks, losses = zip(*map(read_network, MODELS), strict=True)
    loss = loss_with(networks, list(map(shortlist_of, samples)))
    assert losses == pytest.approx([loss, loss], rel=1e-3)


def test_the_source_holds_the_fit_at_the_power_limit():
    assert power.fit_power(power.fitted_records()) == read_constants(power.HEADER)


def test_every_constant_moves_some_timed_plan(fitted):
    for x in samples_of(fitted[::2]):
        constants, rows = x.model.constants(), x.rows[::7].contiguous()
        times = x.model.times(rows, constants)
        for i, value in enumerate(constants):
            doubled = x.model.times(rows, [*constants[:i], 2 * value, *constants[i + 1 :]])
            assert (doubled / times - 1).abs().max() > 0.01, i


def test_the_planner_computes_what_was_trained(few):
    for x in few:
        modelled, estimated, features = x.model.details(x.rows)
        network, _ = read_network(x.model)
        is_ours = estimated > 0
        expected = modelled * network(features).exp()
        torch.testing.assert_close(estimated[is_ours], expected[is_ours], rtol=1e-4, atol=0)


def test_the_planner_picks_the_least_estimate_of_its_shortlist():
    for _, shape in itertools.islice(drawn_products(random.Random(0)), 60):
        if shape.math_name != "fp64":
            plans = ranked_plans(shape)
            modelled, estimated, _ = HOPPER.details(rows_of(shape, plans))
            if power.is_limited_by_power(shape):
                traffic = estimated.new_tensor(list(map(power.traffic_of, plans)))
                estimated *= (traffic @ traffic.new_tensor(read_constants(power.HEADER))).exp()
            bound = min(
                SHORTLIST_FACTOR * modelled.min(), modelled.sort()[0][:SHORTLIST_LENGTH][-1]
            )
            assert modelled[0] <= bound
            assert (estimated[0] <= estimated[modelled < bound]).all()


def test_the_manual_has_the_regret_of_this_planner():
    assert regret_table() in PAGE.read_text()


@pytest.mark.parametrize("card", ["h100-80gb-hbm3", "h200"])
def test_the_mean_regret_on_unseen_products_is_within_2_percent(card):
    records = timings.read(timings.FOLDER / f"{card}.jsonl.xz")
    regrets = [regret_of(x) for x in records if timings.is_held_out(x.source, x.shape)]
    known = [x for x in regrets if x is not None]
    assert len(known) > max(500, 0.98 * len(regrets))
    assert sum(known) / len(known) <= 0.02


def test_no_product_of_the_benchmarks_is_fitted(fitted):
    seen = {x.shape[:7] + x.shape[8:11] for x in fitted if x.source != "block"}
    assert not seen & {x[:7] + x[8:11] for x in benchmark_products()}


def test_the_fit_learns_the_constants_of_another_card(few):
    samples, present = few[0], torch.tensor(HOPPER.constants())
    other = (present * torch.randn(len(present)).mul(0.3).exp()).tolist()
    log_times = HOPPER.times(samples.rows, other).log()

    def error_of(constants):
        return (HOPPER.times(samples.rows, constants).log() - log_times).abs().mean()

    found = fit_constants(dataclasses.replace(samples, log_times=log_times), present.tolist())
    assert error_of(found) < error_of(present.tolist()) / 5


def test_trained_networks_are_written_and_read_back(few, tmp_path):
    shortlists = list(map(shortlist_of, few))
    networks = train(shortlists, [model.width for model in MODELS], epochs=30)
    loss = loss_with(networks, shortlists)
    assert loss < 0.7 * loss_with([lambda x: x[:, 0] * 0] * 2, shortlists)
    copy = dataclasses.replace(HOPPER, folder=tmp_path)
    networks[0].write(copy, loss)
    assert loss_with([read_network(copy)[0], networks[1]], shortlists) == pytest.approx(loss, 0.01)


def test_constants_are_written_back_in_place(tmp_path):
    shutil.copy(HOPPER.folder / "cost_constants.h", tmp_path)
    copy, doubled = (
        dataclasses.replace(HOPPER, folder=tmp_path),
        [2 * x for x in HOPPER.constants()],
    )
    copy.write(doubled)
    assert copy.constants() == doubled


def test_timings_are_added_to_a_file(fitted, tmp_path):
    for part in (fitted[:3], fitted[-2:]):
        timings.append(tmp_path / "card.jsonl.xz", part)
    assert timings.read(tmp_path / "card.jsonl.xz") == fitted[:3] + fitted[-2:]


def test_a_large_product_is_timed_in_turns_and_in_long_runs(hopper):
    with torch.cuda.stream(torch.cuda.Stream()):
        turns, sustained = power.measure_sustained(Shape.of((1, 8192, 4096, 4096), "nt"))
    assert turns.microseconds.keys() == sustained.microseconds.keys()
    assert min(sustained.microseconds.values()) > 0


def test_a_product_is_timed_under_each_sensible_plan(hopper):
    shape = on_this_gpu(Shape.of((2, 100, 77, 300), "tn", out_bytes=4, c_bytes=4))
    with torch.cuda.stream(torch.cuda.Stream()):
        record = measure(shape, "benchmark")
    assert record.microseconds.keys() == {*sensible_plans(shape)[0], timings.ROUTED}
    assert min(record.microseconds.values()) > 0
