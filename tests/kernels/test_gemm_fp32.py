"""fp32 and tf32 on the tensor cores: accuracy, exactness and special values."""

import itertools

import pytest
import torch

import torch_ext as tx
from benchmarks.accuracy.fp32 import DISTRIBUTIONS, errors
from tests.helpers.support import INF, LAYOUTS, NAN, kernel_names, operands
from torch_ext._ops.plan import Plan, forced

LARGEST = torch.finfo(torch.float32).max


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("k", [16, 100, 1024, 8192, 65536])
@pytest.mark.parametrize(("m", "n"), [(1500, 1400), (128, 128), (40, 5000), (1, 5000), (3000, 8)])
def test_as_accurate_as_cublas(hopper, m, n, k, distribution):
    ours, cublas = errors(m, n, k, distribution)
    assert ours <= max(1.5 * cublas, 3e-7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split_k", [None, 3])
def test_the_identity_is_exact(gemm_device, layout, split_k):
    x, identity = operands(200, 200, 200, torch.float32, gemm_device, layout)
    identity.copy_(torch.eye(200))
    x.copy_(10 ** torch.empty(200, 200, dtype=torch.float64).uniform_(-30, 38.5) * x.sign().cpu())
    x[0, :4] = torch.tensor([LARGEST, -LARGEST, 1e-30, 1 - 2**-24])
    assert torch.equal(tx.gemm(x, identity, split_k=split_k), x)
    assert torch.equal(tx.gemm(identity, x, split_k=split_k), x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("k", [2, 100])
def test_infinities_and_nan_follow_ieee(gemm_device, layout, k):
    values = [INF, -INF, NAN, 0, 1, -1.5, 1 + 2**-8 + 2**-20, -3e-30, 1e3 / 3]
    pairs = torch.tensor(list(itertools.product(values, repeat=2)), device=gemm_device)
    a, b = operands(len(pairs), len(pairs), k, torch.float32, gemm_device, layout)
    a.zero_()[:, [0, -1]] = pairs
    b.zero_()[[0, -1]] = pairs.T
    exact = (a.double()[:, :, None] * b.double()).sum(1)
    torch.testing.assert_close(tx.gemm(a, b), exact.float(), equal_nan=True, rtol=1e-6, atol=1e-6)


def test_overflow_gives_infinity(gemm_device):
    x = torch.tensor([[1e30], [-1.37e25], [LARGEST], [1.9e19]], device=gemm_device)
    assert torch.equal(tx.gemm(x, x.T), x * x.T)


def test_a_nan_with_only_low_payload_bits_stays_nan(gemm_device):
    nan = torch.full((4, 4), 0x7F800001, dtype=torch.int32, device=gemm_device).view(torch.float32)
    assert tx.gemm(nan, torch.ones_like(nan)).isnan().all()
    assert tx.gemm(torch.ones_like(nan), nan).isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("allow_tf32")
def test_tf32_where_allowed_rounds_to_nearest(cuda, layout):
    a, b = (x.abs_() for x in operands(256, 256, 256, torch.float32, cuda, layout))
    error = tx.gemm(a, b) / (a.double() @ b.double()) - 1
    assert 1e-5 < error.abs().max() < 1e-3
    assert error.mean().abs() < 2e-5  # Truncation would give 7e-4.


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.usefixtures("allow_tf32")
def test_tf32_is_batch_invariant_whichever_operand_is_in_registers(hopper, layout, split_k):
    a, b = operands(1500, 520, 1000, torch.float32, hopper, layout)
    everything = tx.gemm(a, b, split_k=split_k)
    for rows, swapped in itertools.product([slice(4), slice(100, 400)], [False, True]):
        with forced(Plan(64, 128, swapped=swapped, split_k=split_k)):
            assert torch.equal(tx.gemm(a[rows], b, split_k=split_k), everything[rows])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splitting_takes_no_launch_and_no_memory(hopper, layout):
    a, b = operands(2048, 2048, 512, torch.float32, hopper, layout)
    out = tx.gemm(a, b)
    torch.cuda.reset_peak_memory_stats()
    (name,) = kernel_names(lambda: tx.gemm(a, b, split_k=1, out=out))
    assert "hopper::gemm_kernel" in name
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
