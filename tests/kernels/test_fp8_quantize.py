"""The private operators that quantise give the recipe's bits on every device."""

import itertools
from functools import partial

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import assert_same_bits, dirty_memory
from tests.helpers.fp8 import BLOCK, FAINT, quantized
from tests.helpers.support import ACTIVATIONS, INF, NAN, guarded, kernel_names
from torch_ext._library import ops
from torch_ext._ops.plan import Plan, forced

ROW, WHOLE_BLOCK, SHARED = 1, 2, 3
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def assert_layout(values, scales, x, grain):
    wanted, wanted_scales = quantized(
        x, 1 if grain == ROW else BLOCK, FAINT if grain == SHARED else None
    )
    wanted = wanted.flatten(2).flatten(0, 1)[: len(x)]
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values.float().cpu(), wanted.float(), **exactly)
    torch.testing.assert_close(
        scales.cpu(), wanted_scales.flatten(0, 1)[: len(x), :, 0].T, **exactly
    )


def check(x, plain=ROW, transposed=WHOLE_BLOCK, index=None, below=None, rows=None):
    results = ops._quantize(x, index, below, plain, transposed, False)
    rows = x if rows is None else rows
    assert_layout(*results[:2], rows, plain)
    assert_layout(*results[2:4], rows.T, transposed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(77, 100), (1, 1), (256, 384), (129, 520), (1, 300), (300, 1)])
@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"aligned": False}], ids=str)
def test_both_layouts(gemm_device, dtype, shape, layout):
    x = guarded(shape, dtype, gemm_device, **layout)
    x *= torch.empty(shape[0], 1, device=gemm_device).uniform_(-6, 6).exp()
    check(x)
    check(x, WHOLE_BLOCK, ROW)
    check(x, SHARED, SHARED)
    check(x.T, SHARED, SHARED)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_special_values(gemm_device, dtype):
    x = torch.randn(260, 260, device=gemm_device, dtype=dtype)
    x[0], x[1], x[2] = 0, x[1] * 1e-37, x[2] * 1e-39
    x[3, 3], x[4, 130], x[130, 5], x[131, 131] = torch.finfo(dtype).max, NAN, INF, -INF
    check(x)
    check(x, WHOLE_BLOCK, ROW)
    check(x, SHARED, SHARED)
    check(x.T, SHARED, SHARED)


def test_gathered_stacked_batched_and_repeated_rows(gemm_device):
    x, below = (guarded((128, 136), torch.bfloat16, gemm_device) for _ in range(2))
    index = torch.randint(-1, 128, (300,), device=gemm_device, dtype=torch.int32)
    check(x, index=index, rows=x[index] * (index >= 0)[:, None])
    for grains in (ROW, WHOLE_BLOCK), (WHOLE_BLOCK, ROW), (SHARED, SHARED):
        check(x, *grains, below=below, rows=torch.cat([x, below]))
    check(x[:1].expand(200, -1))
    check(x[:1, :1].expand(200, 130))
    batch = guarded((3, 130, 72), torch.float16, gemm_device)
    results = ops._quantize(batch, None, None, WHOLE_BLOCK, ROW, False)
    for i, matrix in enumerate(batch):
        assert_layout(results[0][i], results[1][i], matrix, WHOLE_BLOCK)
        assert_layout(results[2][i], results[3][i], matrix.T, ROW)


@pytest.mark.parametrize("dim", [0, 1])
def test_three_joined_matrices(gemm_device, dim):
    parts = [guarded((n, 75), torch.bfloat16, gemm_device).movedim(0, dim) for n in (256, 128, 128)]
    for grains in (ROW, WHOLE_BLOCK), (WHOLE_BLOCK, ROW):
        results = ops._quantize(parts[0], None, parts[1], *grains, False, parts[2], dim == 1)
        assert_layout(*results[:2], torch.cat(parts, dim), grains[0])
        assert_layout(*results[2:4], torch.cat(parts, dim).T, grains[1])
    with pytest.raises(RuntimeError, match="expected parts of whole blocks that fit together"):
        ops._quantize(parts[0], None, parts[1][1:, 1:], ROW, ROW, False, None, dim == 1)


@pytest.mark.parametrize("form", ["plain", "centred", "sum", "copy"])
@pytest.mark.parametrize("shape", [(2, 150, 264), (1, 8), (130, 8200), (77, 100), (0, 16)], ids=str)
@pytest.mark.parametrize(
    "dtypes",
    [(BF16, BF16), (FP16, FP16), (FP32, BF16), (FP32, FP16), (FP32, FP32), (FP16, BF16)],
    ids=str,
)
def test_a_norm_gives_the_bits_of_its_quantised_result(device, dtypes, shape, form):
    x, residual = (guarded(shape, dtypes[0], device).contiguous() + 1 for _ in range(2))
    weight, bias = (guarded(shape[-1:], dtypes[0], device) for _ in range(2))
    weight[3] = 1e-5
    arguments = {
        "plain": (None, None, None, 0.0, 0.0, False, False, False),
        "centred": (weight, bias, None, 1e-5, 1.0, True, False, False),
        "sum": (weight, None, residual.to(dtypes[1]), 1e-5, 0.0, False, False, False),
        "copy": (weight, None, None, 1e-5, 0.0, False, False, True),
    }[form]
    result, *second = ops._norm(x, *arguments, dtypes[1])
    with dirty_memory():
        *layouts, total = ops._quantize_norm(x, *arguments, dtypes[1], ROW, SHARED)
    assert_layout(*layouts[:2], result.flatten(0, -2), ROW)
    assert_layout(*layouts[2:], result.flatten(0, -2).T, SHARED)
    assert_same_bits(total, second[0] if second else None)


def hidden_layer(rows, inner, k, is_gated, activation, is_biased, device, dtype=BF16, keeps=True):
    """The operator's results, and those of a product and a pass."""
    x, weight = (
        torch.randn(rows, k, device=device),
        torch.randn(inner << is_gated, k, device=device),
    )
    weight *= (
        torch.empty(len(weight) // BLOCK, 1, device=device)
        .uniform_(0.02, 0.2)
        .repeat_interleave(BLOCK, 0)
    )
    a, b = (
        ops._quantize(y, None, None, g, 0, False)[:2] for y, g in [(x, ROW), (weight, WHOLE_BLOCK)]
    )
    bias = guarded((len(weight),), dtype, device) if is_biased else None
    ours = partial(ops._fp8_hidden_layer, *a, *b, bias, dtype, is_gated, activation, keeps)
    product = tx.gemm(a[0], b[0].T, a_scale=a[1].T, b_scale=b[1], bias=bias, out_dtype=dtype)
    values, scales = ops._quantize_hidden(product, is_gated, activation, None)
    return ours, (values, scales, product if keeps else None)


@pytest.mark.parametrize("is_gated", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cluster_rows": 2},
        {"cluster_cols": 2},
        {"cluster_rows": 2, "cluster_cols": 2},
        {"pingpong": True},
    ],
    ids=str,
)
def test_an_epilogue_gives_the_bits_of_a_product_and_a_pass(hopper, options, is_gated):
    sizes = itertools.cycle([(650, 384, 300), (1, 128, 128), (4203, 2176, 600), (130, 256, 1500)])
    with forced(Plan(64, 256, **options)):
        for i, (activation, size) in enumerate(zip([*ACTIVATIONS] * 2, sizes, strict=False)):
            ours, expected = hidden_layer(*size, is_gated, activation, i % 3, hopper, keeps=i != 2)
            with dirty_memory():
                found = ours()
            assert_same_bits(found[0].float(), expected[0].float())
            assert_same_bits(found[1:], expected[1:])
        assert ["HiddenLayer" in name for name in kernel_names(ours)] == [True]


def test_a_large_first_layer_takes_one_launch(hopper):
    ours, _ = hidden_layer(4096, 4096, 1024, True, "silu", False, hopper)
    assert ["HiddenLayer" in name for name in kernel_names(ours)] == [True]


@pytest.mark.parametrize("consumer", ops._gemm_consumer_shapes("fp8"), ids=str)
def test_a_product_may_trust_the_signs_of_shared_scales(hopper, consumer):
    grad, x = (torch.randn(1300, n, device=hopper) for n in (300, 900))
    x[200, 130], x[1299, 899], x[:128, 64] = 1e6, 1e5, x[:128, 64] * 1e-5
    a, b = (ops._quantize(y, None, None, 0, g, False)[2:4] for y, g in [(grad, ROW), (x, SHARED)])
    assert 0 < (b[1] < 0).sum() <= 3 * BLOCK
    arguments = (a[0], b[0].T, *[None] * 4, 1.0, 1.0, FP32, None, None, a[1].T, b[1], None, False)
    with forced(Plan(*consumer)):
        assert_same_bits(ops._shared_scales_gemm(*arguments), ops._scaled_gemm(*arguments))


def test_one_kernel_writes_both_layouts(hopper):
    x = torch.randn(300, 200, device=hopper)
    names = kernel_names(lambda: ops._quantize(x, None, None, ROW, ROW, False))
    assert ["quantize_kernel" in name for name in names] == [True]


def test_more_than_2_to_the_31_values(roomy_cuda, hopper):
    x = torch.zeros(2**17 + 3, 2**14, dtype=torch.bfloat16, device=roomy_cuda)
    corner = x[-3:, -BLOCK:].normal_()
    values, scales, turned, turned_scales, _ = ops._quantize(x, None, None, ROW, ROW, False)
    assert_layout(values[-3:, -BLOCK:], scales[-1:, -3:], corner, ROW)
    assert_layout(turned[-BLOCK:, -BLOCK:], turned_scales[-1:, -BLOCK:], corner.T, ROW)
