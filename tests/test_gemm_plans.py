"""Every instance and schedule of the Hopper kernel, forced in turn."""

import itertools

import pytest
import torch
from support import HALVES, LAYOUTS, check_gemm, guarded, operands

from torch_ext._plan import Plan, forced

CONSUMER_SHAPES = torch.ops.torch_ext._gemm_consumer_shapes()
CLUSTERS = [(1, 1), (2, 1), (1, 2)]
SPLITS = [{}, {"split_k": 3}, {"stream_k": True}]


def plans(consumer):
    both = (False, True)
    for pingpong, cluster, swapped, split in itertools.product(both, CLUSTERS, both, SPLITS):
        for compact in both if consumer[0] * consumer[1] <= 64 * 64 else (False,):
            yield Plan(*consumer, pingpong, *cluster, swapped, **split, compact=compact)


@pytest.mark.parametrize("consumer", CONSUMER_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_plan(hopper, consumer, dtype, layout):
    # Several tiles per SM, tails in M, N and K, and more k blocks than large tiles have stages.
    batch, m, n, k = 25, 531, 568, 395
    a, b = operands(m, n, k, dtype, hopper, layout, batch=(batch,))
    out_dtype = torch.float32 if layout[0] == "t" else dtype
    c = guarded((batch, m, n), out_dtype, hopper) if layout[1] == "t" else None
    bias = guarded((n,), dtype, hopper)
    for plan in plans(consumer):
        with forced(plan):
            try:
                check_gemm(a, b, c, alpha=0.5, beta=2, bias=bias, out_dtype=out_dtype)
            except AssertionError as error:
                raise AssertionError(f"{plan}: {error}") from None
