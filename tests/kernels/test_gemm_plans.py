"""Every instance and schedule of the Hopper kernel, forced in turn."""

import itertools

import pytest
import torch

import torch_ext as tx
from benchmarks.harness.timing import peak_bytes_of
from tests.helpers.support import (
    ACTIVATIONS,
    HALVES,
    LAYOUTS,
    check_gemm,
    guarded,
    kernel_names,
    operands,
    poisoned,
)
from torch_ext._ops.plan import Plan, Shape, forced, ranked_plans

KINDS = [(dtype, "half") for dtype in HALVES] + [(torch.float32, "tf32"), (torch.float32, "fp32")]
KERNELS = [
    (dtype, math, consumer)
    for dtype, math in KINDS
    for consumer in torch.ops.torch_ext._gemm_consumer_shapes(math)
]
CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
SPLITS = [{}, {"split_k": 3}, {"stream_k": True}]


def operands_for(request, math, *args, **kwargs):
    """For tf32, values whose products and sums are exact, so that the usual bound applies."""
    a, b = operands(*args, **kwargs)
    if math == "tf32":
        request.getfixturevalue("allow_tf32")
        return a.mul_(16).round_().div_(16), b.mul_(16).round_().div_(16)
    return a, b


def plans(consumer, math):
    both = (False, True)
    for pingpong, cluster, swapped, split in itertools.product(both, CLUSTERS, both, SPLITS):
        if consumer[1] % (8 * cluster[0]):
            continue
        for compact in (
            both if math == "half" and consumer[0] * consumer[1] <= 64 * 64 else (False,)
        ):
            yield Plan(*consumer, pingpong, *cluster, swapped, **split, compact=compact)


@pytest.mark.parametrize(("dtype", "math", "consumer"), KERNELS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_plan(request, hopper, dtype, math, consumer, layout):
    # Several tiles per SM, tails in M, N and K, and more k blocks than large tiles have stages.
    batch, m, n, k = 25, 531, 568, 395
    a, b = operands_for(request, math, m, n, k, dtype, hopper, layout, batch=(batch,))
    out_dtype = torch.float32 if layout[0] == "t" else dtype
    c = guarded((batch, m, n), out_dtype, hopper) if layout[1] == "t" else None
    bias = guarded((n,), dtype, hopper)
    activations = itertools.cycle([None, *ACTIVATIONS])
    for plan, activation in zip(plans(consumer, math), activations, strict=False):
        with forced(plan):
            try:
                check_gemm(
                    a,
                    b,
                    c,
                    alpha=0.5,
                    beta=2,
                    bias=bias,
                    activation=activation,
                    out_dtype=out_dtype,
                )
            except AssertionError as error:
                raise AssertionError(f"{plan}: {error}") from None


@pytest.mark.parametrize(
    ("dtype", "math", "consumer"),
    [each for each in KERNELS if each[2][0] * each[2][1] <= 128 * 160],
    ids=str,
)
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_sums_in_a_cluster(request, hopper, dtype, math, consumer, layout):
    """More clusters than run at once, with a short last slice and warps that have no rows."""
    batch, m, n, k = 3, 291, 331 if layout == "tn" else 328, 1480
    a, b = operands_for(request, math, m, n, k, dtype, hopper, layout, batch=(batch,))
    c, bias = (guarded(shape, dtype, hopper) for shape in [(batch, m, n), (n,)])
    activations = itertools.cycle([None, *ACTIVATIONS])
    both = (False, True)
    for pingpong, cluster, swapped, slices in itertools.product(both, CLUSTERS, both, (2, 4)):
        if consumer[1] % (8 * cluster[0]) or slices * cluster[0] * cluster[1] > 8:
            continue
        with forced(Plan(*consumer, pingpong, *cluster, swapped, slices, sums_in_cluster=True)):
            check_gemm(a, b, c, alpha=0.5, beta=2, bias=bias, activation=next(activations))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("n", [8, 200, 204, 211])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_swapped_result_stays_within_its_columns(hopper, out_dtype, n, aligned, split_k):
    a, b = operands(157, n, 72, torch.bfloat16, hopper)
    for consumer in [(64, 16), (64, 48), (64, 160), (128, 144)]:
        out = poisoned((157, n), out_dtype, hopper, aligned=aligned)
        with forced(Plan(*consumer, swapped=True, split_k=split_k)):
            check_gemm(a, b, out=out)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("consumer", torch.ops.torch_ext._gemm_consumer_shapes("half"), ids=str)
def test_a_plain_swapped_result_of_many_tiles(hopper, dtype, consumer):
    a, b = operands(531, 568, 72, dtype, hopper, batch=(2, 13))
    for pingpong, bias in [(False, None), (True, None), (True, guarded((568,), dtype, hopper))]:
        with forced(Plan(*consumer, pingpong, cluster_cols=1 + pingpong, swapped=True)):
            check_gemm(a, b, alpha=0.5, bias=bias)


@pytest.mark.parametrize("n", [2, 62, 202, 203])
@pytest.mark.parametrize(("start", "pitch"), [(2, 210), (1, 210), (2, 211), (8, 212)])
def test_a_result_whose_rows_hold_whole_pairs(hopper, n, start, pitch):
    a, b = operands(157, n, 72, torch.bfloat16, hopper)
    for consumer in [(64, 16), (64, 160), (128, 192)]:
        out = a.new_full((159, pitch), torch.nan)[1:-1, start : start + n]
        with forced(Plan(*consumer)):
            check_gemm(a, b, out=out)


def test_a_sum_in_a_cluster_takes_one_launch_and_no_workspace(hopper):
    a, b = operands(128, 512, 4096, torch.bfloat16, hopper)
    with forced(Plan(64, 128, split_k=4, sums_in_cluster=True)):
        out = check_gemm(a, b)
        assert tx.gemm_plan(a, b).sums_in_cluster
        assert len(kernel_names(lambda: tx.gemm(a, b, out=out))) == 1
        assert peak_bytes_of(lambda: tx.gemm(a, b, out=out)) == 0


@pytest.mark.parametrize(("dtype", "math"), KINDS, ids=str)
@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize(
    "size", [(1, 1, 700, 2000), (1, 40, 24, 9000), (3, 130, 100, 1100), (500, 9, 20, 30)]
)
def test_every_candidate_of_a_small_shape(request, hopper, dtype, math, layout, size):
    batch, m, n, k = size
    a, b = operands_for(request, math, m, n, k, dtype, hopper, layout, batch=(batch,))
    c, bias = (guarded(shape, dtype, hopper) for shape in [(m, n), (n,)])
    for plan in ranked_plans(Shape.of(size, layout, math)):
        with forced(plan):
            check_gemm(a, b, c, beta=-1, bias=bias)


def test_gemm_plan_reports_the_path(hopper):
    def plan(m, n, k, dtype=torch.bfloat16, **options):
        a, b = (torch.empty(rows, k, dtype=dtype, device=hopper) for rows in (m, n))
        return tx.gemm_plan(a, b.T, **options)

    large = plan(4096, 4096, 4096)
    assert (large.path, large.packs, large.split_k) == ("hopper", False, 1)
    assert plan(32, 32, 1 << 20).split_k > 16
    assert plan(4096, 4096, 4096, split_k=3).split_k == 3
    assert plan(4096, 4096, 4097).packs
    assert plan(2048, 2048, 2048, torch.float32).path == "hopper"
    assert plan(2048, 2048, 2048, torch.float64).path == "cublas"
    assert plan(64, 64, 0).path == "epilogue"


def test_workspace_is_bounded(hopper):
    a, b = operands(3000, 4000, 1024, torch.bfloat16, hopper)
    expected = check_gemm(a, b, split_k=8)
    out = torch.empty_like(expected)
    torch.cuda.reset_peak_memory_stats()
    tx.gemm(a, b, split_k=8, out=out)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 << 20
    assert torch.equal(out, expected)
