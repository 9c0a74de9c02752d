"""The planner and the tile schedulers, which run on the host."""

import itertools
import math
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_ext as tx
from benchmarks.refit.models import HOPPER
from tests.helpers.support import LAYOUTS
from torch_ext._ops.plan import Plan, Shape, ranked_plans

BLOCK_K = 64
MAX_WORKSPACE = 64 << 20
WHOLE_TILE = -1


def ranked(size, layout, split_k=0, **others):
    return ranked_plans(Shape.of(size, layout, **others), split_k)


def check_coverage(plan, outer, inner, m, n, k, sm_count):
    """Every k block of every tile once, and a slot for each partial, in the order of k."""
    if plan.swapped:
        m, n = n, m
    size = (outer, inner, m, n, k)
    pieces = defaultdict(list)
    work = torch.ops.torch_ext._list_gemm_work([int(field) for field in plan], size, sm_count)
    for launch, *tile, k_begin, k_first, k_end, slot, first_slot, end_slot in work:
        assert k_begin <= k_first < k_end
        pieces[tuple(tile)].append((k_begin, k_end, launch, slot, range(first_slot, end_slot)))

    def starts(extent, tile, cluster):
        return range(0, math.ceil(extent / (tile * cluster)) * tile * cluster, tile)

    rows, cols = (
        starts(m, plan.tile[0], plan.cluster_rows),
        starts(n, plan.tile[1], plan.cluster_cols),
    )
    assert set(pieces) == set(itertools.product(range(outer), range(inner), rows, cols))
    cluster_size = plan.cluster_rows * plan.cluster_cols
    users = defaultdict(int)
    for tile_pieces in pieces.values():
        begins, ends, launches, slots, finished = zip(*sorted(tile_pieces), strict=True)
        assert (*begins, math.ceil(k / BLOCK_K)) == (0, *ends)
        assert all(begin < end for begin, end in zip(begins, ends, strict=True))
        assert len(set(launches)) == 1
        if plan.sums_in_cluster:
            assert slots == (WHOLE_TILE,) * plan.split_k
        elif slots != (WHOLE_TILE,):
            assert list(slots) == list(finished[0])
            assert (slots[-1] + 1) * cluster_size * math.prod(plan.tile) * 4 <= MAX_WORKSPACE
            for slot in slots:
                users[launches[0], slot] += 1
    assert set(users.values()) <= {cluster_size}


sides = st.floats(0, math.log(1500)).map(lambda x: round(math.exp(x)))


@given(st.data())
def test_candidates_cover_every_tile_and_slice_once(data):
    draw = data.draw
    outer, inner = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    m, n, k = draw(sides), draw(sides), draw(sides) * draw(st.sampled_from([1, 37]))
    sm_count = draw(st.sampled_from([7, 78, 114, 132]))
    split_k = draw(st.sampled_from([0, 0, 0, 1, 5]))
    plans = ranked(
        (outer * inner, m, n, k), draw(st.sampled_from(LAYOUTS)), split_k, sm_count=sm_count
    )
    for plan in [plans[0], draw(st.sampled_from(plans))]:
        assert not split_k or (plan.split_k, plan.stream_k) == (split_k, False)
        check_coverage(plan, outer, inner, m, n, k, sm_count)


@pytest.mark.parametrize("k", [1, 700, 5000])
@pytest.mark.parametrize(
    "split", [{}, {"stream_k": True}, {"split_k": 2}, {"split_k": 30}], ids=str
)
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2), (2, 2), (1, 4)])
def test_schedules_of_many_waves_and_rounds(k, split, cluster):
    check_coverage(Plan(64, 256, False, *cluster, **split), 1, 2, 2700, 1800, k, 132)


def test_stream_k_workers_start_at_the_same_k():
    tiles, k_blocks, workers = 7, 100, 16
    share = math.ceil(tiles * k_blocks / workers)
    plan = [int(field) for field in Plan(64, 256, stream_k=True)]
    size = (1, 1, 128 * tiles, 256, k_blocks * BLOCK_K)
    work = torch.ops.torch_ext._list_gemm_work(plan, size, workers)
    starts = {}
    for *_, row, _, _, k_first, _, slot, _, _ in work:
        starts.setdefault(slot - row // 128, k_first)
    assert len(starts) == workers
    # The last share is shorter.
    assert all(starts[worker] % share == 0 for worker in range(workers - 1))


def test_only_a_tf32_b_that_needs_transposing_swaps_many_rows():
    def swaps(layout, math):
        return any(plan.swapped for plan in ranked((1, 4096, 4096, 4096), layout, math=math))

    assert [layout for layout in LAYOUTS if swaps(layout, "tf32")] == ["nn"]
    assert not swaps("nn", "half")


def test_a_short_m_may_become_the_columns_of_the_tiles():
    assert any(plan.swapped for plan in ranked((1, 290, 2464, 4096), "nn"))
    assert not any(plan.swapped for plan in ranked((1, 24640, 296, 4096), "nn"))


def test_a_result_of_few_waves_may_be_swapped():
    assert any(plan.swapped for plan in ranked((1, 2464, 296, 4096), "nn"))


def test_faster_memory_shortens_only_what_it_bounds():
    def gain(*size):
        plan = ranked(size, "nt")[0]
        rows = torch.tensor(
            [Shape(*size, gigabytes_per_second=speed) + plan for speed in (2000, 3000)]
        )
        slow, fast = HOPPER.times(rows, HOPPER.constants())
        return slow / fast

    assert gain(1, 16, 32768, 8192) > 1.4
    assert gain(1, 4096, 4096, 4096) < 1.01


def test_the_largest_split_fits_the_workspace():
    check_coverage(ranked((1, 512, 512, 16384), "nt", split_k=256)[0], 1, 1, 512, 512, 16384, 132)


def test_the_plan_follows_the_sm_count():
    few, many = (ranked((1, 64, 64, 1 << 20), "tn", sm_count=count)[0] for count in (16, 132))
    assert 1 < few.split_k <= 16 < many.split_k


def test_a_large_product_is_not_split():
    plan = ranked((1, 8192, 8192, 8192), "nt")[0]
    assert plan.split_k == 1
    assert math.prod(plan.tile) >= 128 * 128


@pytest.mark.parametrize("size", [(8192, 2048, 8192), (8192, 16384, 1024), (1031, 50257, 4099)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("split_k", [0, 1, 3])
def test_a_product_at_the_power_limit_gets_large_tiles_that_share_loads(size, layout, split_k):
    plan = ranked((1, *size), layout, split_k)[0]
    assert math.prod(plan.tile) >= 128 * 128
    assert plan.cluster_rows * plan.cluster_cols > 1


@given(st.sampled_from(["tf32", "fp32"]), sides, sides, sides, st.sampled_from([0, 1, 256]))
def test_32_bit_candidates_have_a_kernel(math, m, n, k, split_k):
    plans = ranked((1, m, n, 50 * k), "nn", split_k, math=math)
    kernels = torch.ops.torch_ext._gemm_consumer_shapes(math)
    assert plans
    assert all(list(plan[:2]) in kernels and not plan.compact for plan in plans)


def test_gemm_plan_on_the_cpu():
    assert tx.gemm_plan(torch.ones(2, 2), torch.ones(2, 2)).path == "aten"
