"""Values of gemm against fp64."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import (
    FLOATS,
    HALVES,
    LAYOUTS,
    NAN,
    check_gemm,
    guarded,
    operands,
    poisoned,
)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("aligned", [True, False])
def test_layouts_and_tails(gemm_device, dtype, layout, aligned):
    for m, n, k in [(1, 1, 1), (1, 40, 70), (33, 1, 9), (7, 9, 1), (128, 256, 64), (300, 523, 333)]:
        a, b = operands(m, n, k, dtype, gemm_device, layout, aligned=aligned)
        check_gemm(a, b, out=poisoned((m, n), dtype, gemm_device, aligned=aligned))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("wide_c", [False, True])
@pytest.mark.parametrize("wide_out", [False, True])
@pytest.mark.parametrize("n", [264, 77])
def test_epilogue_types(gemm_device, dtype, wide_c, wide_out, n):
    addend_dtype = torch.float32 if wide_c else dtype
    check_gemm(
        *operands(150, n, 72, dtype, gemm_device),
        guarded((150, n), addend_dtype, gemm_device),
        alpha=0.5,
        beta=-1.5,
        bias=guarded((n,), addend_dtype, gemm_device),
        out_dtype=torch.float32 if wide_out else None,
    )


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "c_shape"),
    [
        ((3,), (3,), (3, 20, 24)),
        ((3,), (), (20, 24)),
        ((), (3,), (24,)),
        ((2, 1), (1, 3), (2, 1, 20, 1)),
        ((2, 1, 4), (3, 1), ()),
        ((2, 1, 2, 1), (1, 3, 1, 2), (1, 24)),
    ],
)
def test_broadcasting(gemm_device, a_batch, b_batch, c_shape):
    shapes = [(*a_batch, 20, 40), (*b_batch, 40, 24), c_shape]
    check_gemm(*(guarded(shape, torch.bfloat16, gemm_device) for shape in shapes), beta=2)


def test_batch_that_merges_with_rows(gemm_device):
    a = torch.randn(4, 5, 30, 64, dtype=torch.bfloat16, device=gemm_device)
    b = torch.randn(64, 48, dtype=torch.bfloat16, device=gemm_device)
    check_gemm(a, b, out=a.new_full((4, 5, 30, 48), NAN))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("b_batch", [(), (3, 1)])
def test_a_long_batch_of_few_rows_that_does_not_merge(gemm_device, dtype, b_batch):
    a = guarded((3, 4, 300, 72), dtype, gemm_device).transpose(1, 2)
    b, c = (guarded(shape, dtype, gemm_device) for shape in [(*b_batch, 72, 40), (4, 40)])
    check_gemm(a, b, c, beta=2, bias=c[0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_plain_product_into_fp32(gemm_device, dtype):
    check_gemm(*operands(24, 32, 40, dtype, gemm_device), out_dtype=torch.float32)


def test_attention_views(gemm_device):
    q, k = torch.randn(2, 3, 50, 4, 32, dtype=torch.float16, device=gemm_device).transpose(2, 3)
    check_gemm(q, k.mT)


@pytest.mark.parametrize("scalar_dtype", FLOATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_two_tensor_scalars_each_scale_their_own_term(gemm_device, scalar_dtype, dtype):
    a, b = operands(40, 48, 56, dtype, gemm_device)
    c = guarded((40, 48), dtype, gemm_device)
    alpha, beta = torch.tensor([0.3, -7.0], dtype=scalar_dtype, device=gemm_device)
    check_gemm(a, b, c, alpha=alpha, beta=beta.view(1, 1))
    check_gemm(a, b, c, alpha=alpha, beta=2)
    check_gemm(a, b, c, alpha=2, beta=beta.cpu())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_term_scaled_by_zero_is_left_out(gemm_device, dtype, as_tensor):
    zero = torch.zeros((), device=gemm_device) if as_tensor else 0
    a, b = operands(40, 48, 56, dtype, gemm_device)
    check_gemm(a, b, poisoned((40, 48), dtype, gemm_device), alpha=2, beta=zero)
    check_gemm(a.fill_(NAN), b, guarded((40, 48), dtype, gemm_device), alpha=zero, beta=3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_empty_k_gives_the_bias(gemm_device, dtype):
    bias = guarded((4,), dtype, gemm_device)
    assert torch.equal(
        check_gemm(*operands(3, 4, 0, dtype, gemm_device), bias=bias), bias.expand(3, 4)
    )


@pytest.mark.parametrize(("batch", "m", "n"), [(2, 0, 4), (2, 3, 0), (0, 3, 4)])
def test_empty_result(device, batch, m, n):
    a, b = operands(m, n, 8, torch.bfloat16, device, batch=(batch,))
    assert tx.gemm(a, b).shape == (batch, m, n)


@pytest.mark.parametrize("split_k", [None, 1, 2, 3, 7, 64, 256])
def test_partials_are_not_rounded_to_16_bits(gemm_device, split_k):
    ones = torch.ones(24, 8648, dtype=torch.float16, device=gemm_device)
    assert (tx.gemm(ones, ones.T, out_dtype=torch.float32, split_k=split_k) == 8648).all()
    assert (tx.gemm(ones, ones.T, split_k=split_k) == 8648).all()


def test_65536_small_products(gemm_device):
    a = torch.randn(65536, 8, 64, dtype=torch.bfloat16, device=gemm_device)
    check_gemm(a, torch.randn_like(a).view(65536, 64, 8))


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("dim", range(3))
def test_stride_zero(gemm_device, operand, dim):
    inputs = [guarded((3, 40, 40), torch.bfloat16, gemm_device) for _ in range(3)]
    inputs[operand] = inputs[operand].narrow(dim, 0, 1).expand(3, 40, 40)
    check_gemm(*inputs)


@pytest.mark.parametrize("shifted", range(5))
def test_one_tensor_starts_two_bytes_into_its_storage(gemm_device, shifted):
    a, b, c, bias, out = (
        torch.randn(64 * 64 + 1, dtype=torch.bfloat16, device=gemm_device)
        .narrow(0, int(i == shifted), 64 * 64)
        .view(64, 64)
        .detach()
        for i in range(5)
    )
    expected = check_gemm(a.clone(), b.clone(), c.clone(), bias=bias[0].clone())
    assert torch.equal(tx.gemm(a, b, c, bias=bias[0], out=out), expected)


def test_steps_and_overlapping_rows(gemm_device):
    a = guarded((60, 144), torch.float16, gemm_device)[::2, ::3]
    b = guarded((400,), torch.float16, gemm_device).unfold(0, 24, 8)
    bias = guarded((48,), torch.float16, gemm_device)[::2]
    check_gemm(a, b, bias=bias, out=poisoned((60, 48), torch.float16, gemm_device)[::2, ::2])


@pytest.mark.parametrize("aligned", [True, False])
def test_column_major_out(gemm_device, aligned):
    a, b = operands(200, 136, 72, torch.bfloat16, gemm_device)
    out = poisoned((200, 136), a.dtype, gemm_device, transposed=True, aligned=aligned)
    c, bias = (guarded(shape, a.dtype, gemm_device) for shape in [(200, 136), (136,)])
    check_gemm(a, b, c, bias=bias, out=out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("split_k", [None, 2])
def test_accumulation_in_place(gemm_device, dtype, split_k):
    total = guarded((300, 520), dtype, gemm_device)
    version = total._version
    a, b = operands(300, 520, 136, torch.bfloat16, gemm_device, "tn")
    check_gemm(a, b, total, out=total, split_k=split_k)
    assert total._version > version


def test_out_may_interleave_with_an_input(device):
    buffer = torch.randn(32, 64, device=device)
    a, b = buffer[:, :32], torch.randn(32, 32, device=device)
    expected = check_gemm(a, b)
    torch.testing.assert_close(tx.gemm(a, b, out=buffer[:, 32:]), expected)


def test_operators_called_directly(device):
    op = torch.ops.torch_ext.gemm
    a, b, c = torch.randn(3, 16, 16, device=device)
    three = torch.tensor(3.0, device=device)
    assert torch.equal(op(a, b), tx.gemm(a, b))
    for alpha in (2, three):
        for beta in (0.5, three):
            expected = check_gemm(a, b, c, alpha=alpha, beta=beta)
            assert torch.equal(op(a, b, c, alpha=alpha, beta=beta), expected)
            out = torch.full_like(c, NAN)
            assert op(a, b, c, alpha=alpha, beta=beta, out=out) is out
            assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("split_k", [1, 3, 20])
def test_an_explicit_split_is_batch_invariant(gemm_device, dtype, split_k):
    layer = tx.nn.Linear(2600, 520, device=gemm_device, dtype=dtype, split_k=split_k)
    x = torch.randn(3, 500, 2600, dtype=dtype, device=gemm_device)
    residual = torch.randn(1500, 520, device=gemm_device)

    def unrounded(rows):
        options = {
            "alpha": 0.3,
            "beta": 0.7,
            "activation": "silu",
            "out_dtype": torch.float32,
            "split_k": split_k,
        }
        return tx.linear(
            x.flatten(0, 1)[rows], layer.weight, layer.bias, residual=residual[rows], **options
        )

    with torch.no_grad():
        everything, wide = layer(x), unrounded(slice(None))
        for rows in [slice(0, 1), slice(7, 20), slice(100, 164), slice(33, 400)]:
            assert torch.equal(layer(x[0, rows]), everything[0, rows])
            assert torch.equal(unrounded(rows), wide[rows])


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_is_widened_exactly(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    # Tensor cores may flush what is subnormal in fp32.
    values = values[~(values.float().abs() < 2**-125)]
    weight = values[:, None].expand(-1, 2).contiguous()
    x = torch.full((1, 2), 0.5, dtype=dtype, device=device)
    result = tx.linear(x, weight, out_dtype=torch.float32, split_k=1)[0]
    torch.testing.assert_close(result, values.float(), rtol=0, atol=0, equal_nan=True)
