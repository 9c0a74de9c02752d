"""Narrow rows, which CUDA takes a window at a time."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.segments import (
    DISTRIBUTIONS,
    assert_near,
    assert_reduced,
    make_lengths,
    make_values,
    poison_free_memory,
    reference,
    to_offsets,
)
from tests.helpers.support import NAN


def lengths_for(distribution, rows):
    if distribution != "every length":
        return make_lengths(distribution, rows)
    # Whatever a window's size is, ends fall on its first and last rows and on each run's.
    ones, zeros = torch.ones(rows // 3), torch.zeros(100)
    return torch.cat([zeros, ones, zeros, torch.arange((rows * 4 / 3) ** 0.5), zeros]).long()


def strands(op, dtype, distribution, width, device):
    """So many that each has one warp, which must go from window to window."""
    offsets = to_offsets(lengths_for(distribution, 4000 // width + 100), first=3).to(device)
    outer = 2200 if device == "cuda" else 2
    x = make_values((outer, int(offsets[-1]) + 2, width), op, dtype, device)
    x[:, :3] = x[:, -2:] = NAN
    poison_free_memory(device)
    return x, offsets


def rows_first(x):
    return x[[0, -1]].transpose(0, 1)


@pytest.mark.parametrize("distribution", [*DISTRIBUTIONS, "every length"])
@pytest.mark.parametrize("width", [1, 2, 3, 7, 13, 17, 33])
def test_reductions(device, distribution, width):
    for op, dtype in [("sum", torch.bfloat16), ("mean", torch.float32), ("min", torch.float16)] + [
        (op, torch.float32) for op in ("argmax", "logsumexp", "prod") if width == 1
    ]:
        x, offsets = strands(op, dtype, distribution, width, device)
        result = tx.segment_reduce(x, op, offsets=offsets, dim=1)
        assert_reduced(rows_first(result), rows_first(x), op, offsets[:-1], offsets[1:])


@pytest.mark.parametrize("distribution", [*DISTRIBUTIONS, "every length"])
@pytest.mark.parametrize("op", ["mean", "max", "logsumexp"])
def test_gradients_of_single_values(device, distribution, op):
    x, offsets = strands(op, torch.float32, distribution, 1, device)
    result = tx.segment_reduce(x.requires_grad_(), op, offsets=offsets, dim=1)
    upstream = torch.randn_like(result)
    (actual,) = torch.autograd.grad(result, x, upstream)
    wide = rows_first(x).detach().double().requires_grad_()
    exact = reference(wide, op, offsets[:-1], offsets[1:])
    (exact,) = torch.autograd.grad(exact, wide, rows_first(upstream).double())
    assert_near(rows_first(actual), exact, roundings=2)
