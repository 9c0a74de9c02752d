"""Gradients of gemm and linear, and the layer."""

import copy

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from benchmarks.harness.timing import peak_bytes_of
from tests.helpers.support import HALVES, NAN, assert_rounded, leaves, operands


def full_gemm(a, b, c, bias, alpha, beta):
    return tx.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias)


def reference_gemm(a, b, c, bias, alpha, beta):
    return alpha * (a @ b) + beta * c + bias


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4, 2), (3, 2)],
        [(2, 3, 4), (4, 2), (2,)],
        [(3, 2), (2, 2, 2), (2, 3, 1)],
        [(2, 1, 3, 2), (2, 2, 2), ()],
        [(2, 1, 3, 2), (1, 2, 2, 2, 2), ()],
        [(3, 0), (0, 2), (3, 2)],
        [(0, 3, 2), (2, 2), (3, 2)],
    ],
)
@pytest.mark.parametrize("at_zero", [False, True])
def test_gradcheck(device, shapes, at_zero):
    inputs = leaves([*shapes, (2,), (), (1,)], device)
    if at_zero:
        inputs[-2:] = [torch.zeros_like(x, requires_grad=True) for x in inputs[-2:]]
    assert gradcheck(full_gemm, inputs)
    assert gradgradcheck(full_gemm, inputs)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (3,), (4,), (5,), (0, 4), (1, 4)])
def test_gradients_of_some_inputs(device, wanted):
    inputs = leaves([(2, 3, 4), (4, 2), (3, 2), (2,), (), ()], device)
    assert gradcheck(full_gemm, [x.requires_grad_(i in wanted) for i, x in enumerate(inputs)])


def test_gradcheck_with_numbers_and_transposed_operands(device):
    def function(a, b, c):
        return tx.gemm(a.mT, b.mT, c, alpha=0.5, beta=-2)

    inputs = leaves([(2, 4, 3), (2, 4), (3, 2)], device)
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


def test_beta_without_c_has_zero_gradient(device):
    a, beta = leaves([(2, 2), ()], device)
    assert torch.autograd.grad(tx.gemm(a, a, beta=beta).sum(), beta)[0] == 0


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("gate", [0.0, 0.7])
def test_16_bit_gradients_are_rounded_once(gemm_device, dtype, gate):
    inputs = leaves([(3, 100, 136), (136, 200), (3, 100, 200), (200,)], gemm_device, dtype)
    inputs += [torch.tensor(x, device=gemm_device, requires_grad=True) for x in (gate, 1.5)]
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    upstream = torch.randn_like(inputs[2])
    actual = torch.autograd.grad(full_gemm(*inputs), inputs, upstream)
    exact = torch.autograd.grad(reference_gemm(*exact_inputs), exact_inputs, upstream.double())
    for got, wanted, x in zip(actual, exact, inputs, strict=True):
        assert got.dtype == x.dtype
        # The scalars' gradients are fp32 sums of 10^4 terms or more, which cancel.
        tolerance = torch.finfo(dtype).eps / 2 if x.dim() else 1e-4
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("wanted", [(2,), (0, 2), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 9, 8), (9, 1, 8), (1, 2, 40)])
def test_alphas_gradient_from_whichever_matrix_is_small(device, wanted, m, n, k):
    inputs = leaves([(m, k), (k, n), ()], device)
    inputs = [x.requires_grad_(i in wanted) for i, x in enumerate(inputs)]
    for check in gradcheck, gradgradcheck:
        assert check(lambda a, b, alpha: tx.gemm(a, b, alpha=alpha), inputs)


@pytest.mark.parametrize("size", [(8, 8192, 4096), (8192, 8, 4096), (64, 64, 1 << 19)])
def test_the_gradient_of_a_gate_alone_takes_little_memory(cuda, size):
    m, n, k = size
    a, b = (torch.randn(shape, dtype=torch.bfloat16, device=cuda) for shape in [(m, k), (k, n)])
    (gate,) = leaves([()], cuda, torch.float32)
    assert peak_bytes_of(lambda: tx.gemm(a, b, alpha=gate).sum().backward()) < 16 << 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(1, 70, 300), (8, 1001, 520), (200, 264, 4096), (300, 1, 99)])
@pytest.mark.parametrize("value", [0.0, 1.0, -0.7])
def test_a_gate_that_learns_alone_keeps_the_product(gemm_device, dtype, size, value):
    m, n, k = size
    a, b = operands(m, n, k, dtype, gemm_device)
    c, bias, upstream = (
        torch.randn(shape, device=gemm_device).to(dtype) for shape in [(m, n), n, (m, n)]
    )
    gate = torch.tensor(value, device=gemm_device, requires_grad=True)
    for addends in [{}, {"c": c, "bias": bias}]:
        result = tx.gemm(a, b, alpha=gate, **addends)
        assert torch.equal(result, tx.gemm(a, b, alpha=gate.detach(), **addends))
        with FlopCounterMode(display=False) as counter:
            (found,) = torch.autograd.grad(result, gate, upstream)
        assert counter.get_total_flops() == 0
        exact, magnitude = (
            (f(a.double()) @ f(b.double()) * f(upstream)).sum() for f in (torch.clone, torch.abs)
        )
        assert_rounded(found, exact, magnitude, torch.float32)


@pytest.mark.parametrize("batches", [[(3, 1), (1, 4)], [(), (5,)], [(3, 4), (4,)]])
@pytest.mark.parametrize("size", [(40, 50, 6), (6, 5, 50)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_broadcast_operands_gradient_is_rounded_once(gemm_device, batches, size, transposed):
    m, n, k = size
    a, b = leaves([(*batches[0], m, k), (*batches[1], k, n)], gemm_device, torch.bfloat16)
    inputs = [x.mT.contiguous().mT if transposed else x for x in (a, b)]
    exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
    result = tx.gemm(*inputs, alpha=3)
    upstream = torch.randn_like(result)
    actual = torch.autograd.grad(result, inputs, upstream)
    exact = torch.autograd.grad(3 * torch.matmul(*exact_inputs), exact_inputs, upstream.double())
    for got, wanted in zip(actual, exact, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("batch", [(2, 90), (90, 2), (3, 2, 40), (1, 50)])
@pytest.mark.parametrize("width", [5, 200])
@pytest.mark.parametrize("is_left", [False, True])
def test_a_weights_gradient_beside_a_transposed_batch(gemm_device, batch, width, is_left):
    x, weight = leaves([(*batch, 24), (24, width)], gemm_device, torch.bfloat16)
    exact_inputs = [each.detach().double().requires_grad_() for each in (x, weight)]

    def product(matmul, x, weight):
        x = x.transpose(0, -2)
        return matmul(weight.T, x.mT).mT if is_left else matmul(x, weight)

    result = product(tx.gemm, x, weight)
    upstream = torch.randn(result.shape).to(result)
    actual = torch.autograd.grad(result, (x, weight), upstream)
    exact = product(torch.matmul, *exact_inputs)
    for got, wanted in zip(
        actual, torch.autograd.grad(exact, exact_inputs, upstream.double()), strict=True
    ):
        torch.testing.assert_close(got.double(), wanted, rtol=2**-8, atol=1e-4)


def test_unread_c_does_not_spoil_gradients(device):
    a, b, alpha = leaves([(3, 4), (4, 2), ()], device)
    c = torch.full((3, 2), NAN, dtype=a.dtype, device=device, requires_grad=True)
    tx.gemm(a, b, c, alpha=alpha, beta=0).sum().backward()
    assert all(x.grad.isfinite().all() for x in (a, b, alpha))
    assert (c.grad == 0).all()


def test_inputs_that_no_gradient_needs_may_change(device):
    a, b, c = leaves([(2, 2)] * 3, device)
    residual = c * 1
    result = tx.gemm(a, b, residual)
    residual.zero_()
    result.relu_().sum().backward()
    assert torch.equal(c.grad, (result > 0).double())


@pytest.mark.parametrize("bias_shape", [(), (1,), (1, 4), (1, 1), (5, 4), (5, 1), (2, 1, 4)])
def test_a_bias_broadcasts_as_in_pytorch(device, bias_shape):
    inputs = leaves([(2, 5, 6), (4, 6), bias_shape], device)
    layer = tx.nn.Linear(6, 4)
    del layer.weight, layer.bias
    _, layer.weight, layer.bias = inputs
    expected = inputs[0] @ inputs[1].T + inputs[2]
    for result in (layer(inputs[0]), tx.linear(*inputs, beta=3)):
        upstream = torch.randn_like(result)
        grads = [torch.autograd.grad(y, inputs, upstream, True) for y in (result, expected)]
        torch.testing.assert_close((result, grads[0]), (expected, grads[1]))


def test_a_layer_takes_a_vector_for_its_input_or_its_weight(device):
    stock = torch.nn.Linear(6, 4, device=device)
    stock.bias = torch.nn.Parameter(stock.bias[None])
    x = torch.randn(3, 6, device=device)
    torch.testing.assert_close(tx.nn.convert(copy.deepcopy(stock))(x[0]), stock(x[0]))
    stock.weight, stock.bias = torch.nn.Parameter(stock.weight[0]), None
    torch.testing.assert_close(tx.nn.convert(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.parametrize("shape", [(6,), (5, 6), (2, 5, 6), (0, 6)])
@pytest.mark.parametrize("bias", [False, True])
def test_layer_matches_torch(device, shape, bias):
    stock = torch.nn.Linear(6, 4, bias, device, torch.float64)
    ours = tx.nn.Linear(6, 4, bias, device, torch.float64)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, torch.nn.Linear)
    (x,) = leaves([shape], device)
    results = []
    for layer in (copy.deepcopy(ours), stock):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)
    assert results[0][2].is_contiguous()


def test_linear_with_a_vector_for_a_weight(device):
    x, weight, bias, residual = leaves([(2, 3, 4), (4,), (), (2, 3)], device)
    actual = tx.linear(x, weight, bias, residual=residual)
    torch.testing.assert_close(actual, x @ weight + bias + residual)


def test_linear_with_a_gated_residual(device):
    def function(x, weight, residual, gate):
        return tx.linear(x, weight, residual=residual, alpha=gate, beta=0.5)

    x, weight, residual, gate = inputs = leaves([(2, 3, 4), (5, 4), (2, 3, 5), ()], device)
    torch.testing.assert_close(function(*inputs), gate * x @ weight.T + 0.5 * residual)
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast(device, dtype):
    x, weight, bias, gate = inputs = leaves([(9, 16), (8, 16), (8,), ()], device, torch.float32)
    with torch.autocast(device, dtype):
        results = [
            tx.linear(x, weight, bias, alpha=gate),
            tx.gemm(x, weight.T, bias=bias, alpha=gate),
        ]
        assert tx.linear(x.double(), weight.double()).dtype == torch.float64
    expected = tx.linear(x.to(dtype), weight.to(dtype), bias, alpha=gate)
    expected_grads = torch.autograd.grad(expected.sum(), inputs)
    for result in results:
        torch.testing.assert_close(result, expected)
        grads = torch.autograd.grad(result.sum(), inputs)
        # The operands' gradients skip the rounding that the explicit casts above impose.
        assert not torch.equal(grads[0], expected_grads[0])
        rounded = [grad.to(dtype).float() for grad in grads[:2]]
        torch.testing.assert_close((*rounded, *grads[2:]), expected_grads)
