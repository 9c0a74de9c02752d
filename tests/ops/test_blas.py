"""matmul, addmm and baddbmm, beyond PyTorch's own samples."""

import pytest
import torch

import torch_ext as tx


@pytest.mark.parametrize(
    "shapes", [[(4,), (4,)], [(4,), (2, 4, 3)], [(2, 3, 4), (4,)], [(3, 4), (4, 5)]]
)
def test_matmul_into_an_empty_out(device, shapes):
    a, b = (torch.randn(shape, device=device) for shape in shapes)
    out = a.new_empty(0)
    assert tx.matmul(a, b, out=out) is out
    torch.testing.assert_close(out, a @ b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(("function", "batch"), [(tx.addmm, ()), (tx.baddbmm, (2,))])
def test_tensor_scalars(device, dtype, function, batch):
    c, a, b = (torch.randn(*batch, 3, 3, dtype=dtype, device=device) for _ in range(3))
    alpha, beta = torch.tensor([2.0, -3.0], device=device)
    torch.testing.assert_close(function(c, a, b, alpha=alpha, beta=beta), 2 * a @ b - 3 * c)


def test_addmm_accumulates_in_fp32(device):
    a, total = torch.ones(4, 301, device=device).bfloat16(), torch.ones(4, 4, device=device)
    assert (tx.addmm(total, a, a.T, torch.float32, out=total) == 302).all()


def test_integers_go_to_pytorch():
    x = torch.arange(4).view(2, 2)
    assert torch.equal(tx.matmul(x, x), x @ x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tx.matmul(x, x[0, 0, 0]), r"matmul: expected input and other .* and \[\]"),
        (lambda x: tx.addmm(x, x, x), r"addmm: expected mat1 and mat2 .* \[2, 2, 2\]"),
        (lambda x: tx.baddbmm(x, x, x[:1]), r"baddbmm: expected batch1 .* and \[1, 2, 2\]"),
    ],
)
def test_wrong_ranks_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 2, 2))


@pytest.mark.parametrize("function", [tx.matmul, lambda a, b, out: tx.addmm(b[0], a, b, out=out)])
def test_a_refused_call_leaves_an_empty_out_as_it_was(device, function):
    out = torch.empty(0, 7, device=device)
    with pytest.raises(RuntimeError, match="expected b of shape"):
        function(out.new_ones(2, 4), out.new_ones(5, 3), out=out)
    assert out.shape == (0, 7)


# Dynamo breaks the graph to resize an out, for PyTorch's own functions too.
@pytest.mark.parametrize("is_empty", [False, True])
def test_out_compiles(is_empty):
    def products(a, b, c):
        first, second = (a.new_empty(0 if is_empty else 3), a.new_empty(0 if is_empty else (3, 5)))
        return tx.matmul(a, b[:, 0], out=first), tx.addmm(c, a, b, out=second), tx.addmm(c, a, b)

    a, b, c = torch.randn(3, 4), torch.randn(4, 5), torch.randn(5)
    torch.compiler.reset()
    compiled = torch.compile(products, fullgraph=not is_empty, backend="aot_eager")
    torch.testing.assert_close(compiled(a, b, c), (a @ b[:, 0], a @ b + c, a @ b + c))


@pytest.mark.parametrize("function", [tx.addmm, tx.baddbmm])
def test_an_operand_that_is_no_tensor_is_named(function):
    with pytest.raises(TypeError, match="list"):
        function(torch.ones(1), [[1.0]], torch.ones(1, 1))
