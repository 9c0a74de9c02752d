"""Products that run in parts, since a copy of their unaligned operands would be too large."""

from functools import partial

import pytest
import torch

import torch_ext as tx
from benchmarks.harness.timing import peak_bytes_of
from tests.helpers.support import LAYOUTS, check_gemm, guarded, kernel_names, operands
from torch_ext._ops.plan import forced

# (batch, M, N, K), for a cut along the sum, the sides, both, and the batch.
SIZES = [((), 517, 391, 40_001), ((), 2051, 2309, 9001), ((), 1500, 1027, 30_001)]
SIZES += [((3, 5), 515, 387, 3001)]


@pytest.fixture(autouse=True)
def without_light_kernels(hopper):
    with forced(hopper=True):
        yield


def extra_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("batch", "m", "n", "k"), SIZES)
def test_the_whole_epilogue_within_the_allowance(hopper, batch, m, n, k, layout, dtype):
    a, b = operands(m, n, k, dtype, hopper, layout, batch, aligned=False)
    c = guarded((*batch, m, n), dtype, hopper, transposed=layout[0] == "t")
    bias, alpha = guarded((1, n), dtype, hopper)[0], torch.tensor(0.5, device=hopper)
    out = check_gemm(a, b, c, alpha=alpha, beta=2, bias=bias, activation="relu")
    check_gemm(a, b, c.clone(), out=torch.empty_like(c))
    assert sum("pack_kernel" in name for name in kernel_names(lambda: tx.gemm(a, b))) > 1
    assert extra_bytes(lambda: tx.gemm(a, b, out=out)) <= (16 << 20) + out.nbytes / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "n"), [(218, 4821), (4821, 218)])
def test_a_thin_copy_beside_a_large_result_stays_within_the_allowance(hopper, m, n, dtype):
    a, b = operands(m, n, 50_001, dtype, hopper, aligned=False)
    out = check_gemm(a, b)
    assert extra_bytes(lambda: tx.gemm(a, b, out=out)) <= (16 << 20) + out.nbytes / 2


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("m", [517, 2309])
def test_the_same_bits_and_the_right_gradient_when_alpha_learns(hopper, m, activation):
    a, b = operands(m, 777, 40_001, torch.bfloat16, hopper, aligned=False)
    alpha = torch.tensor(0.01, device=hopper)
    plain = tx.gemm(a, b, alpha=alpha, activation=activation)
    result = tx.gemm(a, b, alpha=alpha.requires_grad_(), activation=activation)
    assert torch.equal(result, plain)
    exact = alpha.double() * (a.double() @ b.double())
    if activation:
        exact = torch.nn.functional.silu(exact)
    ours, wanted = (torch.autograd.grad(y, alpha, plain.to(y.dtype)) for y in (result, exact))
    torch.testing.assert_close(ours, wanted, rtol=2**-8, atol=0)


@pytest.mark.parametrize("split_k", [1, 3])
def test_rows_stay_batch_invariant(hopper, split_k):
    a, b = operands(1027, 901, 30_001, torch.bfloat16, hopper, aligned=False)
    everything = check_gemm(a, b, split_k=split_k)
    assert torch.equal(tx.gemm(a[500:517], b[:, :99], split_k=split_k), everything[500:517, :99])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(16384, 256, 4096), (4096, 4096, 8192)])
def test_operands_between_two_boundaries_keep_the_bits_and_the_allowance(
    hopper, m, n, k, layout, dtype
):
    def moved(x):
        storage = x.new_full((x.untyped_storage().nbytes() // x.itemsize + 8,), torch.nan)
        return storage.as_strided(x.shape, x.stride(), 3).copy_(x)

    a, b = operands(m, n, k, dtype, hopper, layout)
    plan = tx.gemm_plan(a, b)
    expected = check_gemm(a, b)
    for pair in [(moved(a), b), (a, moved(b)), (moved(a), moved(b))]:
        out = torch.full_like(expected, torch.nan)
        extra = extra_bytes(partial(tx.gemm, *pair, out=out))
        assert torch.equal(out, expected)
        assert plan.stream_k or plan.sums_in_cluster or extra <= (16 << 20) + out.nbytes / 2


def test_an_expanded_batch_of_few_rows_is_not_copied(hopper):
    a, b = operands(8, 64, 2048, torch.bfloat16, hopper)
    out = a.new_empty(4000, 8, 64)
    assert peak_bytes_of(lambda: tx.gemm(a.expand(4000, -1, -1), b, out=out)) <= 16 << 20
    torch.testing.assert_close(out[-1], tx.gemm(a, b))


def test_the_gradient_of_a_left_weight_copies_no_operand(hopper):
    weight = torch.randn(16, 16, dtype=torch.bfloat16, device=hopper, requires_grad=True)
    x = torch.randn(4096, 16, 256, dtype=torch.bfloat16, device=hopper)
    result = tx.gemm(weight, x)
    assert peak_bytes_of(lambda: result.backward(x)) < x.nbytes
