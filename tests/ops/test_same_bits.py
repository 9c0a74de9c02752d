"""What must not change a result's bits: addresses, other rows, and requires_grad."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import ACTIVATIONS, FLOATS
from torch_ext._ops.edges import scatter_reduce


def moved(tensor):
    """The same values and strides, one element further into a storage."""
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def assert_address_is_immaterial(function, *tensors):
    expected = function(*tensors)
    for i, tensor in enumerate(tensors):
        actual = function(*tensors[:i], moved(tensor), *tensors[i + 1 :])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=f"argument {i}")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(64, 64, 8200), (136, 200, 4104), (8, 1000, 4104), (520, 1032, 2056), (30, 70, 4098)],
)
def test_a_product_ignores_addresses(gemm_device, dtype, m, n, k):
    if gemm_device == "cpu":
        pytest.skip("BLAS makes no such promise")
    shapes = [(m, k), (n, k), (m, n), (n,), (m, n)]

    def product(a, b, c, bias, out):
        return tx.gemm(a, b.T, c, bias=bias, out=out).clone()

    tensors = (torch.randn(shape, dtype=dtype, device=gemm_device) for shape in shapes)
    assert_address_is_immaterial(product, *tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [1, 8, 64])
def test_reductions_and_their_gradients_ignore_addresses(device, dtype, width):
    offsets = torch.tensor([0, 3, 3, 700, 5000], device=device)

    def reductions(x, upstream):
        x = x.detach().requires_grad_()
        wide = {"out_dtype": torch.float32}
        logsumexp = tx.segment_reduce(x, "logsumexp", offsets=offsets)
        softmax = tx.segment_softmax(x, offsets=offsets)
        bias = x.new_zeros(width, dtype=torch.float32, requires_grad=True)
        return [
            tx.reduce(x, **wide),
            tx.splitk_reduce(x, **wide),
            tx.segment_reduce(x, offsets=offsets, **wide),
            torch.autograd.grad(logsumexp, x, upstream[:4]),
            torch.autograd.grad(softmax, x, upstream),
            torch.autograd.grad(tx.gemm(x, x[:width], bias=bias), bias, upstream),
        ]

    x, upstream = (torch.randn(5000, width, dtype=dtype, device=device) for _ in range(2))
    assert_address_is_immaterial(reductions, x, upstream)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [1, 8, 64])
def test_gathered_reductions_and_their_gradients_ignore_addresses(device, dtype, width):
    def reductions(x, weights, upstream, index, targets):
        inputs = x, weights = [t.detach().requires_grad_() for t in (x, weights)]
        results = [
            scatter_reduce(x, op, targets, 4, index=index, weights=weights)
            for op in ("sum", "logsumexp")
        ]
        return results, [torch.autograd.grad(result, inputs, upstream) for result in results]

    shapes = [(50, width), (3000,), (4, width)]
    floats = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    edges = [torch.randint(count, (3000,), device=device) for count in (50, 4)]
    assert_address_is_immaterial(reductions, *floats, *edges)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("n", "k"), [(10, 10), (1, 33), (37, 1), (23, 1100)])
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_small_layer_is_batch_invariant(gemm_device, dtype, n, k, activation):
    shapes = [(300, k), (n, k), (n,), (300, n)]
    x, weight, bias, c = (torch.randn(s, dtype=dtype, device=gemm_device) for s in shapes)

    def layer(rows):
        options = {"alpha": 0.3, "beta": 0.7, "activation": activation, "split_k": 1}
        return tx.linear(x[rows], weight, bias, residual=c[rows], **options)

    alone = [layer(slice(row, row + 1)) for row in range(0, 300, 7)]
    assert torch.equal(torch.cat(alone), layer(slice(None))[::7])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("batched", [0, 1])
def test_requires_grad_changes_no_bit(gemm_device, dtype, activation, batched):
    a = torch.randn(40, *[3] * (batched == 0), 300, dtype=dtype, device=gemm_device).movedim(0, -2)
    b = torch.randn(*[3] * (batched == 1), 300, 5, dtype=dtype, device=gemm_device)
    expected = tx.gemm(a, b, activation=activation)
    for operand in (a, b):
        operand.requires_grad_()
        assert torch.equal(tx.gemm(a, b, activation=activation), expected)
        operand.requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_transform_keeps_the_bits_of_split_k(device, dtype):
    layer = tx.nn.Linear(700, 10, device=device, dtype=dtype, split_k=2)
    x = torch.randn(9, 700, dtype=dtype, device=device)
    assert torch.equal(torch.func.vmap(layer)(x), layer(x))
    assert torch.equal(torch.func.jvp(layer, (x,), (x,))[0], layer(x))
    weights = torch.stack([layer.weight, -layer.weight])
    each = torch.func.vmap(lambda weight: tx.linear(x, weight, split_k=2))(weights)
    assert torch.equal(each[1], -tx.linear(x, layer.weight, split_k=2))
