"""Values of the reductions over gathered and weighted rows, against fp64."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.gathered import GIVEN, WAYS, Graph, skewed, skewed_lengths, small_graph
from tests.helpers.segments import (
    DISTRIBUTIONS,
    INTEGERS,
    OPS,
    TYPED_OPS,
    make_lengths,
    make_values,
)
from tests.helpers.support import FLOATS, INF, NAN
from torch_ext._ops.edges import scatter_reduce, take_rows

SORTED_OR_NOT = ["offsets", "targets"]


@pytest.mark.parametrize(("op", "dtype"), TYPED_OPS)
@pytest.mark.parametrize("way", SORTED_OR_NOT)
def test_every_operator_and_type(device, op, dtype, way):
    for given in GIVEN:
        graph = small_graph(way, device, given)
        for width in (3, 16):
            graph.check(op, dtype, [width])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("index_dtype", INTEGERS)
@pytest.mark.parametrize("step", [1, 3])
def test_every_form_of_graph(device, way, index_dtype, step):
    for given in [*GIVEN, "neither"]:
        graph = small_graph(way, device, given, index_dtype=index_dtype, step=step)
        for op in ("mean", "argmin"):
            graph.check(op, torch.float32, [4])


def test_index_and_segments_of_different_types(device):
    for way in WAYS:
        graph = small_graph(way, device)
        graph.index = graph.index.int()
        graph.check("max", torch.float32, [4], gradients=True)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("width", [1, 3, 4, 16, 100, 128, 130, 520])
def test_distributions_and_widths(device, distribution, width):
    edges = min(600_000, (4_000_000 if device == "cuda" else 60_000) // width)
    lengths = make_lengths(distribution, edges)
    for way, given, op, dtype in [
        ("offsets", "index", "sum", torch.float32),
        ("offsets", "both", "argmax", torch.bfloat16),
        ("targets", "both", "sum", torch.bfloat16),
        ("targets", "index", "argmin", torch.float32),
    ]:
        Graph(lengths, edges // 8, way, device, given).check(op, dtype, [width], whole=True)


@pytest.mark.parametrize("way", WAYS)
def test_long_runs_of_empty_segments(device, way):
    gap = torch.zeros(200_000 if device == "cuda" else 5000, dtype=torch.long)
    lengths = torch.cat([gap, torch.tensor([3000]), gap, skewed_lengths(50, 500), gap])
    graph = Graph(lengths, len(gap), way, device)
    for op in ("sum", "max"):
        graph.check(op, torch.float32, [4], gradients=True, whole=True)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_row_that_is_gathered_millions_of_times(device, weighted):
    """Equal terms all round the same way. One chain in each lane would be off by 2e-5."""
    x, edges = torch.randn(1, 64, device=device), 2**24
    index = torch.zeros(edges, dtype=torch.int32, device=device)
    weights = torch.ones(edges, device=device) if weighted else None
    offsets = torch.tensor([0, edges], device=device)
    total = tx.segment_reduce(x, offsets=offsets, index=index, weights=weights)
    exact = x.double() * edges
    assert (total - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("shape", [(4,), (1, 8), (4, 8), (3, 5), (8, 2), (2, 3, 4), (5, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32])
def test_a_weight_for_each_head(device, shape, dtype):
    for way, given, op in [
        ("offsets", "both", "sum"),
        ("targets", "both", "argmax"),
        ("ends", "weights", "min"),
    ]:
        Graph(skewed_lengths(40, 400), 50, way, device, given).check(op, dtype, shape, heads=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weight_dtype", FLOATS[:3])
def test_weights_of_another_type(device, dtype, weight_dtype):
    for way, op in [("offsets", "sum"), ("targets", "max")]:
        small_graph(way, device).check(op, dtype, [8], gradients=True, weight_dtype=weight_dtype)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dim", "shape"), [(0, []), (1, [3]), (1, [2, 4]), (-1, [2, 3])])
def test_any_dimension(device, way, dim, shape):
    for given, op in [("both", "sum"), ("index", "argmax"), ("weights", "logsumexp")]:
        small_graph(way, device, given).check(op, torch.float32, shape, dim, op != "argmax")


@pytest.mark.parametrize("way", SORTED_OR_NOT)
def test_heads_follow_dim(device, way):
    graph = small_graph(way, device)
    x, weights = graph.inputs("sum", torch.float32, [3, 2, 4], heads=True)
    # Two batches of 3 heads, with weights that are not contiguous.
    batched, transposed = x.movedim(2, 0).contiguous(), weights.T.contiguous().T
    result = graph.reduce(batched, "sum", transposed, dim=1)
    graph.assert_reduced(result.movedim(0, 2), x, "sum", weights)


@pytest.mark.parametrize("way", SORTED_OR_NOT)
def test_expanded_index_and_weights(device, way):
    x = torch.arange(6.0, device=device).view(3, 2)
    index, weights = torch.tensor(2, device=device).expand(5), x[0, 1:].add(1).expand(5)
    if way == "targets":
        result = scatter_reduce(x, "sum", index, 3, index=index, weights=weights)
    else:
        offsets = torch.tensor([0, 0, 0, 5], device=device)
        result = tx.segment_reduce(x, offsets=offsets, index=index, weights=weights)
    assert result.tolist() == [[0, 0], [0, 0], [40, 50]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize(
    ("lengths", "width"), [([], 4), ([0, 0, 0], 4), ([2, 0, 1], 0)], ids=["none", "empty", "narrow"]
)
def test_empty_tensors(device, way, given, lengths, width):
    graph = Graph(torch.tensor(lengths, dtype=torch.long), 3, way, device, given)
    for op in ("sum", "mean", "max", "argmax"):
        graph.check(op, torch.float32, [width], gradients=op != "argmax")


def test_no_rows_and_no_edges(device):
    x, nothing = torch.ones(0, 2, device=device), torch.zeros(0, dtype=torch.long, device=device)
    offsets = nothing.new_zeros(3)
    for result in [
        tx.segment_reduce(x.requires_grad_(), offsets=offsets, index=nothing),
        scatter_reduce(x, "sum", nothing, 2, index=nothing),
    ]:
        assert result.tolist() == [[0, 0], [0, 0]]
        assert torch.autograd.grad(result.sum(), x)[0].shape == (0, 2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_initial_and_empty_value(device, way, dtype):
    graph = Graph(torch.tensor([2, 0, 40_000]), 9, way, device)
    x = torch.full((9,), -1, dtype=dtype, device=device)
    weights = x.new_full((graph.edges,), -1)
    expected = {"sum": [5, 3, 40_003], "prod": [3, 3, 3], "min": [1, 3, 1], "max": [3, 3, 3]}
    for op, values in expected.items():
        assert graph.reduce(x, op, weights, initial=3).tolist() == values
    for op in OPS if dtype.is_floating_point else expected:
        assert graph.reduce(x, op, weights, empty_value=7)[1] == 7


@pytest.mark.parametrize("way", SORTED_OR_NOT)
def test_out_dtype_gets_the_unrounded_result(device, way):
    graph = Graph(torch.tensor([1001]), 5, way, device)
    x = torch.ones(5, 8, dtype=torch.bfloat16, device=device)
    weights = torch.full((graph.edges,), 1 + 2**-10, device=device)
    for dtype in (torch.float32, torch.float64):
        for op, value in [("sum", 1001 * (1 + 2**-10)), ("max", 1 + 2**-10)]:
            result = graph.reduce(x, op, weights, out_dtype=dtype)
            assert (result.dtype, result.tolist()) == (dtype, [[value] * 8])
    for op in ("sum", "argmax"):
        narrow = graph.reduce(x.long(), op, out_dtype=torch.int32)
        assert narrow.dtype == torch.int32
        assert torch.equal(narrow.long(), graph.reduce(x.long(), op))


def test_integer_products_are_exact(device):
    lengths = torch.tensor([2], device=device)
    big = torch.full((2,), 2**31 - 1, dtype=torch.int32, device=device)
    assert tx.segment_reduce(big, lengths=lengths, weights=big).item() == 2 * (2**31 - 1) ** 2
    odd, three = lengths.new_tensor([2**60 + 1, 2**60]), lengths.new_tensor([3, 3])
    assert tx.segment_reduce(odd, "max", lengths=lengths, weights=three).item() == 3 * 2**60 + 3


def test_weights_apply_before_the_comparison(device):
    x = torch.tensor([1.0, 5.0, -3.0], device=device)
    edges = {
        "lengths": torch.tensor([3, 3], device=device),
        "index": torch.tensor([0, 1, 2, 1, 2, 0], device=device),
        "weights": torch.tensor([1.0, -1, -1, 0, 1, 0], device=device),
    }
    expected = {"max": [3, 0], "argmax": [2, 0], "min": [-5, -3], "argmin": [1, 1]}
    assert {op: tx.segment_reduce(x, op, **edges).tolist() for op in expected} == expected


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("value", "weight"), [(NAN, 0), (INF, 0), (1, NAN)])
def test_nan_propagates_even_under_a_zero_weight(device, op, value, weight):
    x, weights = (torch.tensor(t, device=device) for t in ([2.0, value], [1.0, 1.0, weight]))
    targets, index = torch.tensor([[1, 0, 1], [0, 0, 1]], device=device)
    result = scatter_reduce(x, op, targets, 2, index=index, weights=weights)
    expected = [1, 2] if op.startswith("arg") else [2, NAN]
    assert result.tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
@pytest.mark.parametrize("index_dtype", INTEGERS)
def test_take_rows_copies_exactly(device, dtype, index_dtype):
    index = skewed(70, 1000).to(device, index_dtype)
    for shape, dim in [((70,), 0), ((70, 3), 0), ((70, 136), 0), ((2, 70, 8), 1), ((5, 70), -1)]:
        x = make_values(shape, "sum", dtype, device)
        x[..., 0] = -0.0 if dtype.is_floating_point else torch.iinfo(dtype).max
        for part in (index, index[1::3], index[:0]):
            result, expected = take_rows(x, part, dim), x.index_select(dim, part)
            assert torch.equal(result, expected)
            assert torch.equal(result.signbit(), expected.signbit())
