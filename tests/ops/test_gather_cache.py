"""The kept sorts: a graph that is used again is not sorted again, and one that changed is."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_ext as tx
from tests.helpers.gathered import WAYS, Graph, skewed_lengths, small_graph
from tests.helpers.segments import INTEGERS, make_values
from torch_ext._ops.edges import scatter_reduce, take_rows

ops = torch.ops.torch_ext
ROWS, SEGMENTS, EDGES = 60, 50, 5003
CHANGES = {
    "one entry": lambda t: t[EDGES // 2].copy_((t[EDGES // 2] + 1) % SEGMENTS),
    "the last entry": lambda t: t[-1].copy_((t[-1] + 1) % SEGMENTS),
    "the order": lambda t: t.copy_(t.roll(1)),
    "two entries swapped": lambda t: t[:2].copy_(t[:2].flip(0)),
    "through data": lambda t: t.data.copy_(t.flip(0)),
}


@pytest.fixture(autouse=True)
def _empty_cache():
    tx.empty_cache()


def whole(*shape, device):
    return make_values(shape, "max", torch.float32, device)


def random_edges(device, dtype=torch.int64):
    """Sources and targets. The first two edges differ at both ends."""
    edges = torch.randint(SEGMENTS, (2, EDGES), dtype=dtype)
    edges[:, 0], edges[:, 1] = 1, 2
    return edges.to(device)


def assert_sums(function, sources, targets):
    """Whole numbers, so that both passes equal index_add's exactly."""
    x, upstream = whole(ROWS, 4, device=sources.device), whole(SEGMENTS, 4, device=sources.device)
    result = function(x.requires_grad_())
    assert torch.equal(result, torch.zeros_like(upstream).index_add_(0, targets, x[sources]))
    (gradient,) = torch.autograd.grad(result, x, upstream)
    assert torch.equal(gradient, torch.zeros_like(x).index_add_(0, sources, upstream[targets]))


def assert_scattered(sources, targets):
    assert_sums(
        lambda x: scatter_reduce(x, "sum", targets, SEGMENTS, index=sources), sources, targets
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("index_dtype", INTEGERS)
def test_a_graph_used_again_is_not_sorted_again(device, way, index_dtype):
    graph = small_graph(way, device, index_dtype=index_dtype)
    graph.check("sum", torch.float32, [4], gradients=True)
    sorts = ops._edge_sorts()
    assert sorts == (2 if way == "targets" else 1)
    for op, width in [("sum", 4), ("mean", 3), ("max", 16)]:
        graph.check(op, torch.bfloat16, [width], gradients=True)
    assert ops._edge_sorts() == sorts


def test_a_forward_pass_over_segments_sorts_nothing(device):
    small_graph("offsets", device).check("sum", torch.float32, [4])
    assert ops._edge_sorts() == 0


def test_new_views_of_one_tensor_are_one_graph(device):
    edges = random_edges(device)
    for _ in range(3):
        assert_scattered(edges[0], edges[1])
        assert ops._edge_sorts() == 2


def test_a_new_copy_of_a_dead_graph_is_not_sorted_again(device):
    edges = random_edges(device)
    for _ in range(4):
        assert_scattered(*edges.clone())
        assert ops._edge_sorts() == 2


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("end", [0, 1], ids=["index", "targets"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_results_follow_edges_changed_in_place(device, change, end, dtype):
    edges = random_edges(device, dtype)
    assert_scattered(*edges)
    sorts = ops._edge_sorts()
    CHANGES[change](edges[end])
    assert_scattered(*edges)
    assert ops._edge_sorts() > sorts


@pytest.mark.parametrize("way", ["offsets", "ends", "lengths", "segment_ids"])
@pytest.mark.parametrize("changed", ["index", "segments"])
def test_results_follow_segments_changed_through_data(device, way, changed):
    def describe(targets):
        lengths = torch.bincount(targets, minlength=SEGMENTS)
        ends = lengths.cumsum(0)
        return {
            "offsets": {"offsets": torch.cat([ends[:1] * 0, ends])},
            "ends": {"offsets": ends - lengths, "ends": ends},
            "lengths": {"lengths": lengths},
            "segment_ids": {"segment_ids": targets.clone(), "num_segments": SEGMENTS},
        }[way]

    sources, targets = random_edges(device)
    targets = targets.sort().values
    segments = describe(targets)
    for _ in range(2):
        assert_sums(lambda x: tx.segment_reduce(x, index=sources, **segments), sources, targets)
        if changed == "index":
            sources.data.copy_(sources.roll(1))
        else:
            targets = targets.roll(1).index_fill(0, targets.new_zeros(1), 0)
            for name in segments.keys() - {"num_segments"}:
                segments[name].data.copy_(describe(targets)[name])


def test_results_follow_changes_in_inference_mode(device):
    with torch.inference_mode():
        x, (sources, targets) = whole(ROWS, 4, device=device), random_edges(device)
        for _ in range(3):
            expected = x.new_zeros(SEGMENTS, 4).index_add_(0, targets, x[sources])
            assert torch.equal(scatter_reduce(x, "sum", targets, SEGMENTS, index=sources), expected)
            targets.copy_(targets.roll(1))
    # What was kept there serves a call that records gradients.
    del expected, x
    edges = torch.stack([sources, targets.roll(-1)])
    del sources, targets
    assert_scattered(*edges)


def test_the_gradient_of_take_rows_follows_its_index(device):
    x, upstream = whole(ROWS, 4, device=device).requires_grad_(), whole(EDGES, 4, device=device)
    index = random_edges(device)[0]
    for sorts in (1, 2):
        for _ in range(2):
            (gradient,) = torch.autograd.grad(take_rows(x, index), x, upstream)
            assert torch.equal(gradient, torch.zeros_like(x).index_add_(0, index, upstream))
            assert ops._edge_sorts() == sorts
        index.data.copy_(index.roll(1))


def test_another_graph_in_the_memory_of_a_dead_one(device):
    memory = random_edges(device)
    for _ in range(3):
        # A storage of its own at the same address, as when an allocator hands a block out again.
        edges = torch.from_dlpack(memory.copy_(random_edges(device)).__dlpack__())
        assert edges.data_ptr() == memory.data_ptr()
        assert_scattered(*edges)
        del edges
    for _ in range(3):
        assert_scattered(*random_edges(device))


def test_other_readings_of_one_memory_are_other_graphs(device):
    sources, targets = edges = random_edges(device)
    for pair in [
        (sources, targets),
        (targets, sources),
        (sources, sources),
        (sources[:2000], targets[:2000]),
        (sources[:4000:2], targets[:4000:2]),
        (sources[1:2001], targets[:2000]),
        edges.view(torch.int32)[:, :EDGES],
    ]:
        assert_scattered(*pair)
    x = torch.ones(EDGES, device=device)
    for count in (SEGMENTS, SEGMENTS + 9):
        counted = scatter_reduce(x, "sum", targets, count)
        assert torch.equal(counted.long(), torch.bincount(targets, minlength=count))


def test_at_most_64_sorts_are_kept(device):
    graphs = [Graph(skewed_lengths(5, 20 + i), 9, "targets", device, "index") for i in range(70)]
    x = torch.ones(9, device=device)
    for graph in graphs:
        assert graph.reduce(x, "sum").sum() == graph.edges
    assert ops._edge_sorts() == 64
    graphs[0].check("sum", torch.float32, [2], gradients=True)


def test_at_most_four_slices_of_one_tensor_are_kept(device):
    sources, targets = random_edges(device)
    for size in range(100, 110):
        assert_scattered(sources[:size], targets[:size])
    assert ops._edge_sorts() == 2 * 4


def test_two_graphs_that_are_rebuilt_in_turn_keep_their_sorts(device):
    sources, targets = random_edges(device)
    for size in [500, 700] * 3:
        assert_scattered(sources[:size].clone(), targets[:size].clone())
    assert ops._edge_sorts() == 2 * 2


def test_threads_share_a_graph(device):
    shared = random_edges(device)

    def work(_):
        for _ in range(5):
            assert_scattered(*shared)
            assert_scattered(*random_edges(device))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_what_is_kept_and_when_it_is_freed(cuda):
    rows, count = 100_000, 2_000_000
    x = torch.ones(rows, 4, device=cuda, requires_grad=True)
    before = torch.cuda.memory_allocated()
    sources, targets = edges = torch.randint(rows, (2, count), device=cuda)
    torch.autograd.grad(scatter_reduce(x, "sum", targets, rows, index=sources).sum(), x)
    kept = torch.cuda.memory_allocated() - before - edges.nbytes
    # The allocator rounds each block up, by less than 2 MiB.
    assert kept == pytest.approx(2 * (8 * count + 4 * rows), abs=8 << 20)
    del sources, targets, edges
    for _ in range(70):
        assert_scattered(*random_edges(cuda))
    assert torch.cuda.memory_allocated() - before < 2 << 20


def test_of_large_sorts_whose_tensors_are_gone_only_the_latest_stays(device):
    def scatter(edges):
        targets = torch.randint(9, (edges,), device=device)
        scatter_reduce(torch.ones(edges, device=device), "sum", targets, 9)

    scatter(100)
    before = torch.cuda.memory_allocated()
    for edges in range(2_200_000, 2_200_004):
        scatter(edges)
    assert ops._edge_sorts() == 1
    assert torch.cuda.memory_allocated() - before < 8 * edges + (2 << 20)
    tx.empty_cache()
    assert ops._edge_sorts() == 0
    assert torch.cuda.memory_allocated() <= before
