"""Activations, and the backward pass through the epilogue."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torch_ext as tx
from tests.helpers.support import (
    ACTIVATIONS,
    FLOATS,
    HALVES,
    INF,
    NAN,
    check_gemm,
    count_our_products,
    guarded,
    kernel_names,
    leaves,
    operands,
)

every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


@every_activation
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n", "split_k"), [(150, 264, None), (150, 131, 3), (3, 200, None)])
def test_with_bias_and_c(gemm_device, activation, dtype, m, n, split_k):
    a, b = operands(m, n, 200, dtype, gemm_device)
    c, bias = (guarded(shape, dtype, gemm_device) for shape in [(m, n), (n,)])
    check_gemm(a, b, c, alpha=0.1, beta=-1, bias=bias, activation=activation, split_k=split_k)
    check_gemm(a, b, activation=activation, out_dtype=torch.float32, split_k=split_k)


@every_activation
@pytest.mark.parametrize("k", [0, 8])
def test_value_and_slope_over_the_whole_range(gemm_device, activation, k):
    tails = torch.logspace(-30, 12, 500)
    x = torch.cat([torch.linspace(-12, 12, 5001), tails, -tails]).to(gemm_device).requires_grad_()
    a, b = (torch.zeros(shape, device=gemm_device) for shape in [(1, k), (k, len(x))])
    y = tx.gemm(a, b, bias=x, activation=activation)[0]
    exact_x = x.detach().double().requires_grad_()
    exact = ACTIVATIONS[activation](exact_x)
    # A square has one rounding, but is not of its argument's size.
    size = x.abs().clamp(min=1) if activation == "relu2" else 1
    assert ((y - exact).abs() <= 4e-7 * x.abs() * size).all()
    slope, exact_slope = torch.autograd.grad([y.sum(), exact.sum()], [x, exact_x])
    assert (slope - exact_slope).abs().max() < 2e-6


@every_activation
def test_nan_and_huge_values(gemm_device, activation):
    bias = torch.tensor([NAN, 1e38, -1e38, INF], device=gemm_device)
    zeros = torch.zeros(4, 4, device=gemm_device)
    y = tx.gemm(zeros, zeros, bias=bias, activation=activation)[0]
    assert y[0].isnan()
    assert y[1:3].tolist() == [INF if activation == "relu2" else bias[1], 0]
    assert not y[3].isfinite()


@every_activation
@pytest.mark.parametrize("c_shape", [(2, 3, 2), (3, 1)])
@pytest.mark.parametrize("at_zero", [False, True])
def test_gradcheck(device, activation, c_shape, at_zero):
    def function(a, b, c, bias, alpha, beta):
        return tx.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation=activation)

    inputs = leaves([(2, 3, 4), (4, 2), c_shape, (2,), (), ()], device)
    if at_zero:
        inputs[-2:] = [torch.zeros_like(x, requires_grad=True) for x in inputs[-2:]]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(("rows", "n"), [(1, 8), (700, 264), (333, 77), (2000, 1)])
@pytest.mark.parametrize("wide", [False, True])
def test_gradients_against_fp64(device, activation, dtype, rows, n, wide):
    out_dtype = torch.float32 if wide else dtype
    inputs = leaves([(2, rows, 40), (n, 40)], device, dtype)
    inputs += leaves([(n,), (2, rows, n)], device, out_dtype)
    inputs += [torch.tensor(x, device=device, requires_grad=True) for x in (0.2, 0.7)]
    x, weight, bias, residual, alpha, beta = inputs
    options = {"alpha": alpha, "beta": beta, "activation": activation, "out_dtype": out_dtype}
    y = tx.linear(x, weight, bias, residual=residual, **options)
    with torch.no_grad():
        assert torch.equal(y, tx.linear(x, weight, bias, residual=residual, **options))

    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    x, weight, bias, residual, alpha, beta = exact_inputs
    exact = ACTIVATIONS.get(activation, torch.clone)(alpha * x @ weight.T + beta * residual + bias)
    # Like the result, so that the sums do not cancel.
    upstream = guarded(y.shape, y.dtype, device, transposed=n == 77).copy_(y.detach() + 1)
    if activation == "relu2":
        upstream /= 64  # Sums of cubes would overflow fp16.
    actual = torch.autograd.grad(y, inputs, upstream)
    expected = torch.autograd.grad(exact, exact_inputs, upstream.double())
    # Three roundings (pre-activation, its gradient, result), and the random walk of an fp32 sum.
    tolerance = 1.5 * torch.finfo(dtype).eps + (2 * rows + n + 40) ** 0.5 * 2**-24
    for got, wanted, x in zip(actual, expected, inputs, strict=True):
        assert got.dtype == x.dtype
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@every_activation
def test_a_plain_residual_and_an_empty_batch(device, activation):
    def function(x, weight, residual):
        return tx.linear(x, weight, residual=residual, activation=activation)

    assert gradcheck(function, leaves([(3, 4), (5, 4), (3, 5)], device))
    x, weight, bias = leaves([(0, 4), (5, 4), (5,)], device)
    tx.linear(x, weight, bias, activation=activation).sum().backward()
    assert not weight.grad.any()
    assert not bias.grad.any()


@pytest.mark.parametrize(
    ("activation", "requires_grad", "results"),
    [("gelu", True, 2), ("gelu", False, 1), ("relu", True, 1), (None, True, 1)],
)
def test_the_pre_activation_is_kept_only_when_needed(hopper, activation, requires_grad, results):
    x = torch.randn(512, 64, dtype=torch.bfloat16, device=hopper, requires_grad=requires_grad)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert len(kernel_names(lambda: tx.linear(x, x, activation=activation))) == 1
    assert torch.cuda.max_memory_allocated() - before == results * 512 * 512 * 2


@pytest.mark.parametrize("fused", [False, True])
def test_backward_reads_the_gradient_at_most_once_besides_its_products(hopper, fused):
    shapes = [(2048, 256), (512, 256), (512,), (2048, 512), ()]
    x, weight, bias, residual, beta = inputs = leaves(shapes, hopper, torch.bfloat16)
    options = {"bias": bias, "beta": beta, "activation": "silu"} if fused else {}
    y = tx.linear(x, weight, residual=residual, **options)
    names = kernel_names(lambda: torch.autograd.grad(y, inputs, y, allow_unused=True))
    # The others add up partial sums.
    passes = [name for name in names if "sum_slices" not in name]
    assert count_our_products(passes) == 2
    assert len(passes) == 2 + fused


def test_an_unknown_activation_is_refused():
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match=r"expected activation to be None, 'relu'.*got 'tanh'"):
        tx.gemm(x, x, activation="tanh", out=x.clone())


@every_activation
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("way", ["plain", "create_graph", "torch.func"])
def test_the_gradient_far_from_zero(device, activation, dtype, way):
    """In fp16 the pre-activation overflows, and in fp32 its square does."""
    side = 300 if dtype == torch.float16 else 1e15
    x = torch.full((1, 1), side, dtype=dtype, device=device)
    weight = torch.tensor([[-side], [side]], dtype=dtype, device=device)

    def loss(bias):
        return tx.linear(x, weight, bias, activation=activation).sum()

    bias = x.new_zeros(2).requires_grad_()
    if way == "torch.func":
        grad = torch.func.grad(loss)(bias)
    else:
        (grad,) = torch.autograd.grad(loss(bias), bias, create_graph=way == "create_graph")
    slope = 2 * (x * x) if activation == "relu2" else 1
    assert grad.tolist() == [0, slope]
