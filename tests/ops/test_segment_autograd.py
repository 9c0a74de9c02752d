"""Gradients of the reductions, and segment_softmax and segment_expand."""

import itertools

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck

import torch_ext as tx
from tests.helpers.segments import (
    DIFFERENTIABLE_OPS,
    DISTRIBUTIONS,
    assert_near,
    make_lengths,
    make_values,
    poison_free_memory,
    reference,
    to_offsets,
)
from tests.helpers.support import FLOATS, INF, NAN, assert_rounded

SMALL_SEGMENTS = [
    {"offsets": [1, 3, 3, 4, 7, 7]},
    {"offsets": [4, 0, 2, 1], "ends": [7, 3, 2, 6]},
    {"segment_ids": [0, 0, 0, 2, 2, 3, 3, 3]},
]


def on(device, segments):
    return {name: torch.tensor(values, device=device) for name, values in segments.items()}


def check_derivatives(function, x):
    assert gradcheck(function, x)
    assert gradgradcheck(function, x)
    # With create_graph the gradient comes from another formula.
    upstream = torch.randn_like(function(x))
    torch.testing.assert_close(
        *(grad(function(x), x, upstream, create_graph=keep) for keep in (False, True))
    )


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("segments", SMALL_SEGMENTS, ids=lambda s: "-".join(s))
def test_gradcheck(device, op, segments):
    x = torch.randn(2, 8, 2, dtype=torch.float64, device=device, requires_grad=True)
    options = on(device, segments) | {"dim": -2, "empty_value": 0}
    if op not in ("mean", "logsumexp"):
        options["initial"] = 0.5
    check_derivatives(lambda x: tx.segment_reduce(x, op, **options), x)


def test_gradcheck_of_products_with_zeros(device):
    x = torch.tensor([2.0, 0, 3, 0, 0, 5, 0, 0, 0, 7], dtype=torch.float64, device=device)
    lengths = torch.tensor([3, 3, 4], device=device)
    check_derivatives(lambda x: tx.segment_reduce(x, "prod", lengths=lengths), x.requires_grad_())


def test_gradcheck_of_softmax_and_expand(device):
    segments = on(device, SMALL_SEGMENTS[0])
    x, y = (
        torch.randn(2, n, 2, dtype=torch.float64, device=device, requires_grad=True) for n in (8, 5)
    )
    check_derivatives(lambda x: tx.segment_softmax(x, **segments, dim=1), x)
    check_derivatives(lambda y: tx.segment_expand(y, **segments, size=8, dim=1), y)


def check_gradient(op, dtype, width, starts, ends, /, **segments):
    device = starts.device.type
    x = make_values((int(ends.max()) + 2, width), op, dtype, device).requires_grad_()
    result = tx.segment_reduce(x, op, **segments)
    upstream = torch.randn_like(result)
    poison_free_memory(device)
    (actual,) = grad(result, x, upstream)
    wide = x.detach().double().requires_grad_()
    (exact,) = grad(reference(wide, op, starts, ends), wide, upstream.double())
    # A product has a rounding for each factor.
    assert_near(actual, exact, roundings=int((ends - starts).max()) / 8 if op == "prod" else 2)


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_gradients_against_fp64(device, op, dtype, width):
    offsets = to_offsets(make_lengths("power", 10000), first=3).to(device)
    check_gradient(op, dtype, width, offsets[:-1], offsets[1:], offsets=offsets)


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("width", [1, 8])
def test_gradients_of_overlapping_segments(device, op, width):
    starts = torch.randint(5, 5000, (300,), device=device)
    ends = starts + torch.randint(0, 40, (300,), device=device)
    starts[7], ends[7] = 100, 4000
    check_gradient(op, torch.float32, width, starts, ends, offsets=starts, ends=ends)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, FLOATS[2]), (5, FLOATS[1]), (8, FLOATS[0]), (67, FLOATS[3]), (264, FLOATS[2])],
)
def test_softmax_and_expand_against_fp64(device, distribution, width, dtype):
    lengths = make_lengths(distribution, (2_000_000 if device == "cuda" else 100_000) // width)
    offsets = to_offsets(lengths, first=3).to(device)
    ids = torch.repeat_interleave(lengths).to(device)
    x = make_values((len(ids) + 5, width), "sum", dtype, device)
    x[:3] = x[-2:] = NAN
    upstream = torch.randn_like(x)

    def by_row(values, op):
        return reference(values, op, offsets[:-1], offsets[1:])[ids]

    def padded(rows):
        return torch.nn.functional.pad(rows, (0, 0, 3, 2))

    poison_free_memory(device)
    softmax = tx.segment_softmax(x.requires_grad_(), offsets=offsets)
    weights = padded((x[3:-2].double() - by_row(x, "max")).exp())
    assert_near(softmax, padded(weights[3:-2] / by_row(weights, "sum")), roundings=2)
    p, g = softmax.detach().double(), upstream.double()
    exact = padded(p[3:-2] * (g[3:-2] - by_row(p * g, "sum")))
    # The difference cancels, so its error is relative to the terms.
    magnitude = padded(p[3:-2] * (g[3:-2].abs() + by_row(p * g.abs(), "sum")))
    assert_rounded(
        grad(softmax, x, upstream)[0], exact, magnitude, torch.promote_types(dtype, torch.float32)
    )

    y = torch.randn(len(lengths), width, dtype=dtype, device=device)
    poison_free_memory(device)
    assert torch.equal(tx.segment_expand(y, offsets=offsets, size=len(x)), padded(y[ids]))


def test_softmax_of_large_and_masked_logits(device):
    x = torch.tensor([1e4, 1e4 + 1, -INF, -3e38, 3e38], device=device)
    result = tx.segment_softmax(x, lengths=torch.tensor([3, 2], device=device))
    torch.testing.assert_close(result, torch.cat([x[:3].softmax(0), x[3:].softmax(0)]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_expand_finds_its_size_and_copies_integers(device, dtype):
    y = torch.tensor([-1, 5, torch.iinfo(dtype).max, 2139095041], dtype=dtype, device=device)
    lengths = torch.tensor([2, 0, 1, 3], device=device)
    ids = torch.repeat_interleave(lengths)
    for segments in [{"lengths": lengths}, {"offsets": to_offsets(lengths)}, {"segment_ids": ids}]:
        assert torch.equal(tx.segment_expand(y, **segments), y[ids])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("values", "op", "offsets", "expected"),
    [
        ([5, 5], "max", [0, 2], [-0.5, -0.5]),
        ([-INF, -INF], "max", [0, 2], [-0.5, -0.5]),
        ([1] * 8, "mean", [0, 3, 7], [-1 / 3] * 3 + [-1 / 4] * 4 + [0]),
        ([1, 2, 3], "max", [0, 3, 3, 3], [0, 0, -1]),
        ([1, 2, 3], "mean", [0, 3, 3, 3], [-1 / 3] * 3),
        ([1, NAN, 3], "min", [0, 3], [0, -1, 0]),
        ([NAN, 2, 3], "prod", [1, 3], [0, -3, -2]),
    ],
)
def test_known_gradients(device, create_graph, values, op, offsets, expected):
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    result = tx.segment_reduce(x, op, offsets=torch.tensor(offsets, device=device))
    (actual,) = grad(result, x, -torch.ones_like(result), create_graph=create_graph)
    assert actual.tolist() == pytest.approx(expected)


def test_an_extreme_rounded_on_its_way_out_still_gets_its_gradient(device):
    x = torch.tensor([1.0, 1.001], device=device, requires_grad=True)
    assert grad(tx.reduce(x, "max", out_dtype=torch.bfloat16), x)[0].tolist() == [0, 1]


def test_second_derivative_of_squared_sums(device):
    lengths = torch.tensor([2, 3], device=device)
    hessian = torch.autograd.functional.hessian(
        lambda x: tx.segment_reduce(x, lengths=lengths).square().sum(),
        torch.randn(5, device=device),
    )
    assert torch.equal(hessian.cpu(), 2 * torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)))


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_gradcheck_of_reduce(device, op, shape):
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    check_derivatives(lambda x: tx.reduce(x.t(), op), x)


def test_arg_results_have_no_gradient(device):
    assert not tx.reduce(torch.ones(3, device=device, requires_grad=True), "argmax").requires_grad


@pytest.mark.parametrize("way", ["plain", "create_graph", "ends", "whole"])
def test_the_gradient_of_a_product_beside_special_values(device, way):
    rows = list(itertools.product([NAN, INF, -INF, 0.0, -2.0, 3.0], repeat=3))
    x = torch.tensor(rows, device=device).requires_grad_()
    offsets = torch.arange(0, x.numel() + 1, 3, device=device)
    segments = {"offsets": offsets[:-1], "ends": offsets[1:]} if way == "ends" else {}
    if way == "whole":
        products = torch.stack([tx.reduce(row, "prod") for row in x])
    else:
        products = tx.segment_reduce(x.flatten(), "prod", **(segments or {"offsets": offsets}))
    (grad,) = torch.autograd.grad(products.sum(), x, create_graph=way == "create_graph")
    others = x.roll(1, 1) * x.roll(2, 1)
    torch.testing.assert_close(grad, others, rtol=0, atol=0, equal_nan=True)
