"""grouped_gemm on the Hopper kernel: forced plans, graphs, and no synchronisation."""

import itertools

import pytest
import torch

import torch_ext as tx
from tests.helpers.groups import FORMS, SIZES, assert_grouped, check_grouped, problem, reference
from tests.helpers.support import (
    ACTIVATIONS,
    HALVES,
    LAYOUTS,
    activated,
    capture,
    no_synchronisation,
)
from torch_ext._ops.plan import Plan, forced

pytestmark = pytest.mark.parametrize("form", FORMS)
each_type = pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
PLANS = [
    Plan(*consumer, pingpong, *cluster)
    for consumer in [(64, 256), (64, 128), (128, 128)]
    for pingpong in (False, True)
    for cluster in [(1, 1), (1, 2), (2, 1)]
]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_plan(hopper, form, dtype, layout):
    # Several tiles per SM, tails on all sides, and more k blocks than large tiles have stages.
    inputs = problem(form, [*SIZES, 700] * 12, 395, 568, dtype, hopper, layout, margins=(131, 300))
    out_dtype = torch.float32 if layout[0] == "t" else dtype
    c = inputs.c(out_dtype) if layout[1] == "t" else None
    epilogue = {"alpha": 0.5, "beta": 2, "bias": inputs.bias()}
    exact, magnitude = reference(*inputs, c, **epilogue)
    for plan, activation in zip(PLANS, itertools.cycle([None, *ACTIVATIONS]), strict=False):
        expected = activated(exact, magnitude, activation)
        options = {"activation": activation, "out_dtype": out_dtype, "expected": expected}
        with forced(plan):
            try:
                check_grouped(inputs, c, **epilogue, **options)
            except AssertionError as error:
                raise AssertionError(f"{plan}: {error}") from None


def training_step(form, dtype, device):
    """A function that gives the result and all gradients, and the inputs that it reads."""
    inputs = problem(form, SIZES, 72, 75, dtype, device)
    factors = torch.tensor([0.125, 2], device=device)
    tensors = [x.nan_to_num(1) for x in (inputs.a, inputs.b, inputs.c(), inputs.bias(), *factors)]

    def step():
        a, b, c, bias, alpha, beta = leaves = [x.detach().requires_grad_() for x in tensors]
        y = tx.grouped_gemm(
            a, b, c, offsets=inputs.offsets, alpha=alpha, beta=beta, bias=bias, activation="gelu"
        )
        return y.detach(), *torch.autograd.grad(y, leaves, y)

    return step, inputs.offsets, tensors


@each_type
def test_a_training_step_repeats_and_does_not_synchronise(hopper, form, dtype):
    step, *_ = training_step(form, dtype, hopper)
    with no_synchronisation():
        results = step(), step()
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_type
def test_a_graph_follows_changed_offsets_and_scalars(hopper, form, dtype):
    step, offsets, (a, b, c, bias, alpha, beta) = training_step(form, dtype, hopper)
    graph, results = capture(step)
    rows = a.shape[form == "sum"]
    one_group = torch.full(offsets.shape, rows).index_fill(0, torch.tensor(0), 0)
    for bounds in (torch.randint(rows, offsets.shape).sort().values, one_group * 0, one_group):
        offsets.copy_(bounds)
        alpha.neg_()
        graph.replay()
        expected = reference(a, b, offsets, c, alpha=alpha, beta=beta, bias=bias, activation="gelu")
        assert_grouped(results[0], expected, dtype)
        torch.testing.assert_close(results, step(), rtol=0, atol=0)
