"""Few edges, whose work lies in the dimensions before `dim` or in very wide rows."""

import pytest
import torch

from tests.helpers.gathered import GIVEN, WAYS, Graph, skewed_lengths
from tests.helpers.segments import DIFFERENTIABLE_OPS
from tests.helpers.support import FLOATS, kernel_names
from torch_ext import compat


def few_edges(way, device, given="both"):
    return Graph(skewed_lengths(7, 37), 11, way, device, given)


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize("way", WAYS)
def test_along_the_last_dimension(device, way, given, op):
    few_edges(way, device, given).check(op, torch.float32, [1031], dim=1, gradients=True)


@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [([203, 3], 1), ([67, 8], 1), ([3, 1032], 1), ([5003], 0), ([8200], 0), ([5, 7, 40], 2)],
    ids=str,
)
def test_batches_and_wide_rows(device, shape, dim, dtype, op):
    for way, given in [("targets", "both"), ("ends", "weights")]:
        few_edges(way, device, given).check(op, dtype, shape, dim=dim, gradients=True)


@pytest.mark.parametrize("op", ["sum", "prod", "argmin", "max"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_along_the_last_dimension(device, dtype, op):
    few_edges("targets", device).check(op, dtype, [67], dim=1)


@pytest.mark.parametrize("shape", [(67, 2, 1), (67, 2, 3), (3, 2, 1032)], ids=str)
@pytest.mark.parametrize("op", ["sum", "max"])
def test_heads_in_a_batch(device, shape, op):
    """Each member of the batch alone is the reference. Whole numbers add up exactly."""
    graph, (batch, heads, width) = few_edges("targets", device), shape
    x = torch.randint(-3, 4, (batch, graph.rows, heads, width), device=device).double()
    weights = torch.randint(1, 4, (graph.edges, heads), device=device).double()
    leaves = [x.requires_grad_(), weights.requires_grad_()]
    together = graph.reduce(x, op, weights, dim=1, empty_value=0)
    apart = torch.stack([graph.reduce(member, op, weights, empty_value=0) for member in x])
    upstream = torch.randint_like(apart, 5)
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, leaves, upstream)) for y in (together, apart))
    )


def test_a_block_takes_many_short_rows_of_a_scatter(cuda):
    x, index = torch.randn(1000, 64, device=cuda), torch.randint(16, (64,), device=cuda)
    names = kernel_names(lambda: compat.scatter(x, index, dim_size=16))
    assert any("strands" in name for name in names)
