"""The private operator that quantises gives the recipe's bits on every device."""

import pytest
import torch

from tests.helpers.fp8 import BLOCK, FAINT, quantized
from tests.helpers.support import INF, NAN, guarded, kernel_names
from torch_ext._library import ops

ROW, WHOLE_BLOCK, SHARED = 1, 2, 3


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
