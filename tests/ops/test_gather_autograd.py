"""Gradients of the reductions over gathered and weighted rows, and of take_rows."""

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck

import torch_ext as tx
from tests.helpers.gathered import GIVEN, WAYS, Graph, skewed, skewed_lengths, small_graph
from tests.helpers.segments import (
    DIFFERENTIABLE_OPS,
    INTEGERS,
    make_lengths,
    make_values,
    poison_free_memory,
)
from tests.helpers.support import FLOATS, INF, NAN, assert_rounded, leaves
from torch_ext._ops.edges import take_rows


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("way", ["offsets", "targets"])
def test_gradients_against_fp64(device, op, dtype, way):
    for given in GIVEN:
        graph = small_graph(way, device, given)
        for width in (3, 16):
            graph.check(op, dtype, [width], gradients=True)


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("way", WAYS)
def test_gradients_of_every_form_of_graph(device, op, way):
    for given in [*GIVEN, "neither"]:
        graph = small_graph(way, device, given, index_dtype=torch.int32, step=2)
        graph.check(op, torch.float32, [4], gradients=True)


@pytest.mark.parametrize("width", [1, 3, 4, 16, 100, 128, 130, 520])
@pytest.mark.parametrize("op", ["sum", "max"])
def test_gradients_with_a_hub_on_either_side(device, width, op):
    edges = min(400_000, (4_000_000 if device == "cuda" else 60_000) // width)
    lengths = make_lengths("giant", edges)
    for way, given, dtype in [
        ("offsets", "index", torch.float32),
        ("targets", "both", torch.float32),
        ("ends", "both", torch.bfloat16),
    ]:
        graph = Graph(lengths, edges // 8, way, device, given)
        graph.check(op, dtype, [width], gradients=True, whole=True)


@pytest.mark.parametrize("shape", [(4,), (1, 8), (4, 8), (3, 5), (8, 2), (2, 3, 4), (5, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_with_heads(device, shape, dtype):
    for way, given, op in [
        ("offsets", "both", "sum"),
        ("targets", "both", "mean"),
        ("targets", "both", "max"),
        ("ends", "weights", "logsumexp"),
    ]:
        graph = Graph(skewed_lengths(40, 400), 50, way, device, given)
        graph.check(op, dtype, shape, gradients=True, heads=True)


@pytest.mark.parametrize("op", ["mean", "max"])
@pytest.mark.parametrize("way", ["offsets", "targets"])
def test_one_gradient_alone_is_the_same(device, op, way):
    graph = small_graph(way, device)
    inputs = graph.inputs(op, torch.float32, [8])

    def gradients(*wanted):
        x, weights = each = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(inputs)]
        # The gradient of a sum arrives with strides of 0.
        return grad(graph.reduce(x, op, weights, empty_value=0).sum(), [each[i] for i in wanted])

    both = gradients(0, 1)
    graph.assert_gradients(both, inputs[0], op, inputs[1], inputs[0].new_ones(graph.count, 8))
    torch.testing.assert_close((*gradients(0), *gradients(1)), both, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["sum", "max", "logsumexp"])
def test_gradients_of_a_result_in_another_type(device, op):
    graph = small_graph("targets", device)
    for dtype, out_dtype in [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]:
        x, weights = inputs = [t.requires_grad_() for t in graph.inputs(op, dtype, [8])]
        result = graph.reduce(x, op, weights, out_dtype=out_dtype)
        upstream = torch.randn_like(result, dtype=torch.bfloat16).to(out_dtype)
        graph.assert_gradients(grad(result, inputs, upstream), x, op, weights, upstream)


def check_derivatives(function, inputs, forward=True):
    assert gradcheck(function, inputs, check_forward_ad=forward, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=forward, fast_mode=True)
    # With create_graph the gradients come from other formulas.
    upstream = torch.randn_like(function(*inputs))
    torch.testing.assert_close(
        *(grad(function(*inputs), inputs, upstream, create_graph=keep) for keep in (False, True))
    )


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize(
    ("way", "given"),
    [("offsets", "both"), ("ends", "both"), ("targets", "both"), ("targets", "weights")],
)
def test_gradcheck(device, op, way, given):
    graph = Graph(torch.tensor([2, 0, 1, 4, 0]), 5, way, device, given)
    options = {"dim": -3, "empty_value": 0}
    if op not in ("mean", "logsumexp"):
        options["initial"] = 0.5
    inputs = leaves([(2, graph.rows, 2, 3), (graph.edges, 2)], device)

    def function(x, weights):
        return graph.reduce(x, op, weights, **options)

    has_forward_mode = way != "ends" or op in ("sum", "mean")
    check_derivatives(function, inputs, has_forward_mode)
    if not has_forward_mode:
        with pytest.raises(NotImplementedError, match="with ends has no forward-mode"):
            torch.func.jvp(function, tuple(inputs), tuple(inputs))


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("way", ["offsets", "ends", "targets"])
def test_create_graph_ignores_what_is_in_no_segment(device, op, way):
    graph = Graph(skewed_lengths(20, 60), 30, way, device)
    x, weights = inputs = [t.requires_grad_() for t in graph.inputs(op, torch.float64, [2])]
    result = graph.reduce(x, op, weights)
    upstream = torch.randn_like(result)
    actual = grad(result, inputs, upstream, create_graph=True)
    graph.assert_gradients([t.detach() for t in actual], x, op, weights, upstream)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("op", "options", "x", "weights", "of_x", "of_weights"),
    [
        # The index is [0, 1, 0].
        ("max", {}, [2, 4], [2, 1, 2], [4 / 3, 1 / 3], [2 / 3, 4 / 3, 2 / 3]),
        ("max", {}, [2, 4], [0, -1, 0], [0, 0], [1, 0, 1]),
        ("min", {}, [2, 4], [0, -1, 0], [0, -1], [0, 4, 0]),
        ("max", {"initial": 9}, [2, 4], [1, 1, 1], [0, 0], [0, 0, 0]),
        ("max", {}, [-INF, -INF], None, [2 / 3, 1 / 3], None),
        ("min", {}, [1, NAN], None, [0, 1], None),
        ("prod", {"initial": 2}, [3, 0], [1, 5, 2], [0, 180], [0, 0, 0]),
        ("prod", {}, [3, 2], [0, 5, 2], [0, 0], [180, 0, 0]),
        ("prod", {}, [0, 2], [1, 5, 2], [0, 0], [0, 0, 0]),
    ],
)
def test_known_gradients(device, create_graph, op, options, x, weights, of_x, of_weights):
    def leaf(values):
        return torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)

    inputs = {"x": leaf(x)} | ({"weights": leaf(weights)} if weights else {})
    index, lengths = (torch.tensor(t, device=device) for t in ([0, 1, 0], [3]))
    result = tx.segment_reduce(**inputs, op=op, lengths=lengths, index=index, **options)
    actual = grad(result, list(inputs.values()), create_graph=create_graph)
    assert torch.cat(actual).tolist() == pytest.approx(of_x + (of_weights or []))


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
@pytest.mark.parametrize("way", ["offsets", "ends", "targets"])
def test_the_gradient_of_an_empty_segment_goes_nowhere(device, op, way):
    graph = Graph(torch.tensor([0, 5, 0, 3, 0]), 6, way, device)
    x, weights = inputs = [t.requires_grad_() for t in graph.inputs(op, torch.float32, [4])]
    upstream = torch.randn(5, 4, device=device)
    spoiled = upstream.clone()
    spoiled[::2] = NAN
    actual = grad(graph.reduce(x, op, weights), inputs, spoiled)
    graph.assert_gradients(actual, x, op, weights, upstream)


def test_arg_results_have_no_gradient(device):
    graph = small_graph("targets", device)
    x, weights = (t.requires_grad_() for t in graph.inputs("argmax", torch.float32, [2]))
    assert not graph.reduce(x, "argmax", weights).requires_grad


@pytest.mark.parametrize("name", ["index", "offsets", "targets"])
def test_a_graph_changed_before_the_backward_pass_is_an_error(device, name):
    graph = small_graph("targets" if name == "targets" else "offsets", device, "index")
    x, _ = graph.inputs("sum", torch.float32, [2])
    result = graph.reduce(x.requires_grad_(), "sum")
    (graph.segments | {"index": graph.index})[name].add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("index_dtype", INTEGERS)
def test_the_gradient_of_take_rows(device, dtype, index_dtype):
    index = skewed(300, 200_000 if device == "cuda" else 4000).to(device, index_dtype)[::2]
    for shape, dim in [((301,), 0), ((301, 3), 0), ((2, 301, 8), -2)]:
        x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        rows = take_rows(x, index, dim)
        upstream = make_values(rows.shape, "max", dtype, device)
        poison_free_memory(device)
        exact = x.new_zeros(shape, dtype=torch.float64).index_add_(dim, index, upstream.double())
        # Sums of whole numbers are exact until they are stored.
        assert_rounded(grad(rows, x, upstream)[0], exact, 0, torch.float32)


def test_gradcheck_of_take_rows(device):
    index = torch.tensor([3, 0, 3, 3, 1], device=device)
    check_derivatives(lambda x: take_rows(x, index, 1), leaves([(2, 5, 3)], device))


@pytest.mark.parametrize(
    ("op", "x", "weights", "expected"),
    [
        ("max", [1 + 2**-12, 1 + 2**-11], [1 + 2**-12, 1], [1 + 2**-12, 0]),
        ("logsumexp", [2.0**100, 1], [2.0**40, 1], [2**40, 0]),
    ],
)
def test_terms_that_only_an_fp64_result_tells_apart(device, op, x, weights, expected):
    x, weights, offsets = (torch.tensor(values, device=device) for values in (x, weights, [0, 2]))
    options = {"offsets": offsets, "weights": weights, "out_dtype": torch.float64}
    for create_graph in (False, True):
        result = tx.segment_reduce(x.requires_grad_(), op, **options)
        assert grad(result, x, create_graph=create_graph)[0].tolist() == expected


def test_the_formulas_give_the_same_bits_on_several_threads(device):
    index, x = torch.randint(50, (100_000,), device=device), torch.randn(50, 8, device=device)
    offsets, upstream = torch.arange(0, 100_001, 100, device=device), x.repeat(20, 1)

    def loss(x):
        return (tx.segment_reduce(x, offsets=offsets, index=index) * upstream).sum()

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    first, *others = (torch.func.grad(loss)(x) for _ in range(5))
    torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)
