"""gemm under opcheck and torch.compile."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import NAN, leaves

ops = torch.ops.torch_ext
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def make_inputs(rows, device, dtype=torch.bfloat16, requires_grad=True):
    shapes = [(2, rows, 16), (16, 24), (rows, 24), (24,), (), ()]
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=requires_grad) for s in shapes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_opcheck(device, dtype):
    a, b, c, bias, alpha, beta = make_inputs(5, device, dtype)
    torch.library.opcheck(
        ops._gemm, (a, b, c, bias, alpha, beta, 1.0, 1.0, torch.float32, None, "gelu")
    )
    torch.library.opcheck(ops.gemm.default, (a, b))
    torch.library.opcheck(ops.gemm.tensor_beta, (a, b, c), {"alpha": 2, "beta": beta})


def test_opcheck_with_out(device):
    a, b, c, bias, alpha, _ = make_inputs(5, device, requires_grad=False)
    out = a.new_zeros(2, 5, 24)
    torch.library.opcheck(
        ops._gemm_out, (a, b, c, bias, alpha, None, 1.0, 2.0, None, None, None, out)
    )


def test_one_graph_serves_all_sizes_and_scalars(device):
    def function(a, b, c, bias, alpha, beta):
        y = tx.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation="silu")
        return ops.gemm(tx.linear(y, b), b, y, alpha=2, beta=beta)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows in (5, 9, 40):
        inputs = make_inputs(rows, device, torch.float64)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            results = [f(*inputs) for f in (compiled, function)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in results))


@pytest.mark.parametrize("gemm", [tx.gemm, ops.gemm])
def test_compiled_accumulation_in_place(device, gemm):
    def accumulate(a, b, total):
        return gemm(a, b, total, out=total) + 1

    a, b, total = torch.randn(3, 16, 16, device=device).unbind()
    expected = tx.gemm(a, b, total)
    total = total.clone()
    result = torch.compile(accumulate, fullgraph=True, dynamic=True)(a.clone(), b.clone(), total)
    torch.testing.assert_close((total, result), (expected, expected + 1))


def test_compiled_autograd(device):
    a, b, c, bias, alpha, _ = inputs = make_inputs(5, device, torch.float64)

    def loss():
        return tx.gemm(a, b, c, alpha=alpha, beta=0.5, bias=bias, activation="gelu").square().sum()

    expected = torch.autograd.grad(loss(), inputs[:5])
    value = loss()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        value.backward()
    torch.testing.assert_close([x.grad for x in inputs[:5]], expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_pass_of_an_odd_width(device, dynamic):
    def function(x, weight):
        return tx.linear(x, weight, activation="gelu")

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for n in (7, 8, 13) if dynamic else (7,):
        inputs = leaves([(5, 6), (n, 6)], device, torch.float32)
        grads = [
            torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled, function)
        ]
        torch.testing.assert_close(*grads)


def test_a_transposed_out_compiles_whole(device):
    def function(x, product, total):
        tx.gemm(x[0], x[1], out=product.T)
        tx.addmm(product.T, x[0], x[1], out=product.T)
        return tx.splitk_reduce(x, out=total.T) + 1

    x = torch.randn(3, 8, 8, device=device)
    results = []
    for f in (torch.compile(function, fullgraph=True), function):
        outs = [torch.full_like(x[0], NAN) for _ in range(2)]
        results.append([f(x, *outs), *outs])
    torch.testing.assert_close(*results)
