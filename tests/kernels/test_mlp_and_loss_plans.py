"""Every tile and schedule of the fused Hopper kernels, forced in turn."""

import itertools

import pytest
import torch

from tests.helpers.block_calls import BIASES, Loss, Mlp, logits_limited
from tests.helpers.support import ACTIVATIONS, HALVES
from torch_ext._ops.plan import Plan

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2)]
pytestmark = [
    pytest.mark.parametrize("consumer", torch.ops.torch_ext._block_consumer_shapes(), ids=str),
    pytest.mark.parametrize("dtype", HALVES, ids=str),
]


def check_every_plan(consumer, calls):
    schedules = itertools.product([False, True], CLUSTERS)
    for (pingpong, cluster), call in zip(schedules, itertools.cycle(calls)):
        call.check_under(Plan(*consumer, pingpong, *cluster))


# The large sizes give each SM several tiles, with tails, and more k blocks than there are stages.
@pytest.mark.parametrize(
    "size", [(1, 40, 75, 24), (300, 136, 384, 136), (4300, 584, 2120, 520)], ids=str
)
@pytest.mark.parametrize("given", [(), ("up_bias",), ("gate",), ("gate", *BIASES)], ids="+".join)
@pytest.mark.parametrize("transposed", [False, True])
def test_mlp(hopper, consumer, dtype, size, given, transposed):
    calls = [Mlp(size, dtype, hopper, given, name, transposed=transposed) for name in ACTIVATIONS]
    check_every_plan(consumer, calls)


@pytest.mark.parametrize("size", [(1, 40, 3), (300, 136, 512), (1100, 584, 9003)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"reduction": "none", "layout": {"transposed": True}},
        {"softcap": 3.0},
        {"label_smoothing": 0.1},
    ],
    ids=str,
)
def test_loss(hopper, consumer, dtype, size, options):
    check_every_plan(consumer, [Loss(size, dtype, hopper, **options)])


@pytest.mark.parametrize("limit", [None, 500_000])
def test_loss_with_huge_rows(hopper, consumer, dtype, limit):
    call = Loss((531, 72, 1003), dtype, hopper)
    call.tensors["input"][5::150] *= 200
    with logits_limited(limit):
        check_every_plan(consumer, [call])
