"""Groups that are all -inf, or all alike, where a finite result could hide a NaN gradient."""

import math

import pytest
import torch

from tests.helpers.support import INF
from torch_ext import compat


def minus_infinities(device):
    """Group 0 is all -inf, 1 is empty, and 2 has one -inf."""
    src = torch.tensor([-INF, 1, -INF, -INF, 2], dtype=torch.float64, device=device)
    return src.requires_grad_(), torch.tensor([0, 2, 0, 2, 2], device=device)


def two_derivatives(loss, src):
    (slope,) = torch.autograd.grad(loss, src, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), src)[0]


@pytest.mark.parametrize("eps", [0, 1e-12])
@pytest.mark.parametrize("start", [None, -INF, 0.5])
@pytest.mark.parametrize("read", [slice(2, 3), slice(None)], ids=["unread", "read"])
def test_logsumexp(device, eps, start, read):
    src, index = minus_infinities(device)
    out = None if start is None else src.new_full((3,), start)
    result = compat.scatter_logsumexp(src, index, out=out, eps=eps)
    terms = torch.cat([src[[1, 4]], src.new_tensor([0.5] if start == 0.5 else [])])
    torch.testing.assert_close(
        two_derivatives(result[read].sum(), src), two_derivatives(terms.logsumexp(0), src)
    )


def test_logsumexp_where_the_tensor_does_not_show_that_it_needs_a_gradient(device):
    class Model(torch.nn.Module):
        def forward(self, src):
            return compat.scatter_logsumexp(src, index, dim_size=3)

    src, index = minus_infinities(device)
    exported = torch.export.export(Model(), (src.detach(),)).module()
    expected = torch.autograd.grad(src[[1, 4]].logsumexp(0), src)
    for result in (exported(src), torch.vmap(Model())(src[None])):
        torch.testing.assert_close(torch.autograd.grad(result.sum(), src), expected)


@pytest.mark.parametrize("eps", [0, 1e-12])
def test_log_softmax(device, eps):
    src, index = minus_infinities(device)
    result, expected = compat.scatter_log_softmax(src, index, eps=eps), src[[1, 4]].log_softmax(0)
    assert result[[0, 2, 3]].tolist() == [-INF] * 3
    torch.testing.assert_close(two_derivatives(result[1], src), two_derivatives(expected[0], src))


def test_softmax(device):
    src, index = minus_infinities(device)
    result, expected = compat.scatter_softmax(src, index), src[[1, 4]].softmax(0)
    assert result.isnan().tolist() == [True, False, True, False, False]
    torch.testing.assert_close(*(torch.autograd.grad(y, src) for y in (result[1], expected[0])))


def test_the_eps_of_log_softmax_joins_the_shifted_sum(device):
    src = torch.tensor([1.0, 3], dtype=torch.float64, device=device, requires_grad=True)

    def function(src):
        return compat.scatter_log_softmax(src, torch.zeros(2, device=device).long(), -1, 0.5)

    torch.testing.assert_close(function(src), src - 3 - math.log(math.exp(-2) + 1.5))
    assert torch.autograd.gradcheck(function, src)


@pytest.mark.parametrize("unbiased", [False, True])
def test_std_of_one_row_and_of_equal_rows(device, unbiased):
    src = torch.tensor([5, 2, 2, 1, 4, 9], device=device).double().requires_grad_()
    index = torch.tensor([0, 2, 2, 3, 3, 3], device=device)
    result = compat.scatter_std(src, index, unbiased=unbiased)
    expected = src[3:].std(unbiased) * math.sqrt((3 - unbiased) / (3 - unbiased + 1e-6))
    torch.testing.assert_close(result, torch.cat([src.new_zeros(3), expected[None]]))
    torch.testing.assert_close(two_derivatives(result.sum(), src), two_derivatives(expected, src))


def test_std_of_integers_of_large_values_and_with_out(device):
    src, index = (torch.tensor(x, device=device) for x in ([10**6, 10**6 + 4], [1, 1]))
    expected = torch.tensor([[0.0, 8], [4, 9]], device=device).sqrt()
    out = torch.tensor([4.0, 1], device=device)
    assert compat.scatter_std(src.float(), index, out=out) is out
    torch.testing.assert_close(torch.stack([compat.scatter_std(src, index), out]), expected)
