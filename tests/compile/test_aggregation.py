"""Gathers with the sum of their rows, in Dynamo's graph."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.helpers.lowering import blocks, check_fused, check_left, compare, rewritten
from tests.helpers.support import assert_as_accurate

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ROWS, COUNT, EDGES, HEADS, WIDTH = 11, 7, 53, 2, 6
SUM, WEIGHTED, ADDED = ["sum []"], ["sum [weights]"], ["sum [addend]"]


def graph(device, dtype=torch.float32, row=(WIDTH,), weight=(1,), rows=ROWS, edges=EDGES):
    """x, sources, targets and weights. The last target has no edges."""
    x, w = (torch.randn(s, device=device, dtype=dtype) for s in ((rows, *row), (edges, *weight)))
    sources, targets = (torch.randint(n, (edges,), device=device) for n in (rows, COUNT - 1))
    return [x.requires_grad_(), sources, targets, w.requires_grad_()]


def summed(rows, targets, dim=0):
    shape = [*rows.shape]
    shape[dim] = COUNT
    return rows.new_zeros(shape).index_add(dim, targets, rows)


def scattered(rows, targets):
    index = targets.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    return rows.new_zeros(COUNT, *rows.shape[1:]).scatter_add_(0, index, rows)


def weighted(x, i, t, w):
    return scattered(x[i] * w, t)


def check(function, inputs, expected, then="eager", dtype=torch.float32):
    check_fused(function, inputs, expected, rewritten(function, then), dtype)


def into_a_view(x, i, t, w):
    out = x.new_zeros(COUNT + 2, WIDTH)
    out[2:].index_add_(0, t, x[i])
    return out


def into_zeros_with_a_view(x, i, t, w):
    out = x.new_zeros(COUNT, WIDTH)
    flat = out.view(-1)
    out.index_add_(0, t, x[i])
    return flat


def twice(x, i, t, w):
    out = x.new_zeros(COUNT, WIDTH)
    out.index_add_(0, t, x[i])
    out.index_add_(0, t.flip(0), x[i])
    return out


def changes_operands_afterwards(x, i, t, w):
    out = summed(x[i] * w, t)
    return out.relu_() + x.mul_(2)[:COUNT]


FUSED = {
    "subscript": (lambda x, i, t, w: summed(x[i], t), SUM),
    "negative indices": (lambda x, i, t, w: summed(x[i - ROWS * (i % 2), :], t), SUM),
    "columns": (lambda x, i, t, w: summed(x.T[:, i] * w.T, t, 1), WEIGHTED),
    "ellipsis": (lambda x, i, t, w: summed(x[None][..., i, :] * w, t, -2), WEIGHTED),
    "index_select": (lambda x, i, t, w: scattered(w * x.index_select(-2, i), t), WEIGHTED),
    "int32": (lambda x, i, t, w: summed(torch.index_select(x, 0, i.int()), t.int()), SUM),
    "gather": (lambda x, i, t, w: scattered(x.gather(0, i[:, None].expand(-1, WIDTH)), t), SUM),
    "embedding": (lambda x, i, t, w: summed(F.embedding(i, x) * w, t), WEIGHTED),
    "one dimension": (lambda x, i, t, w: scattered(x[:, 0][i] * w[:, 0], t), WEIGHTED),
    "gathered weights": (lambda x, i, t, w: summed(x[:, :1][t] * x[i], t), WEIGHTED),
    "a mask for weights": (lambda x, i, t, w: summed(x[i] * (w > 0), t), WEIGHTED),
    "weights in place": (lambda x, i, t, w: summed(x[i].mul_(w.detach()), t), WEIGHTED),
    "alpha": (lambda x, i, t, w: torch.index_add(x, 0, t, x[i], alpha=-0.5), ADDED),
    "into its source": (lambda x, i, t, w: x.index_add_(0, t, x[i] * w), ["sum [weights, addend]"]),
    "into a view": (into_a_view, ADDED),
    "into zeros with a view": (into_zeros_with_a_view, ADDED),
    "twice": (twice, SUM + ADDED),
    "changes afterwards": (changes_operands_afterwards, WEIGHTED),
    "checkpoint": (lambda *args: checkpoint(weighted, *args, use_reentrant=False), WEIGHTED),
}


@pytest.mark.parametrize("name", FUSED)
def test_spellings(device, name):
    function, expected = FUSED[name]
    check(function, graph(device), expected, "aot_eager")


def test_a_function_that_pytorch_geometric_wraps(device):
    pytest.importorskip("torch_geometric")
    check(lambda x, i, t, w: summed(torch.index_select(x, 0, i), t), graph(device), SUM)


def test_heads(device):
    check(weighted, graph(device, row=(HEADS, WIDTH), weight=(HEADS, 1)), WEIGHTED)


def test_no_edges(device):
    check(weighted, graph(device, edges=0), WEIGHTED)


@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
    ],
)
def test_promotion(device, rows, weights):
    x, i, t, w = graph(device)
    coarser = max(rows, weights, key=lambda dtype: torch.finfo(dtype).eps)
    check(weighted, [x.to(rows), i, t, w.to(weights)], WEIGHTED, dtype=coarser)


def test_autocast_and_a_wider_sum(device):
    def function(x, i, t, w):
        with torch.autocast(device, torch.bfloat16):
            return scattered((x @ x[:WIDTH])[i].to(x.dtype) * w, t)

    check(function, graph(device), WEIGHTED, dtype=torch.bfloat16)


def test_only_the_result_must_fit_in_fp16(device):
    x = torch.full((2, 2), 2.0**15, dtype=torch.float16, device=device)
    i = torch.zeros(4, dtype=torch.int64, device=device)
    with blocks() as logged:
        result = rewritten(lambda: (x * 0).index_add(0, i, x[i], alpha=0.125))()
    assert (logged, result.tolist()) == (ADDED, [[2**14] * 2, [0] * 2])


@pytest.mark.parametrize("in_place", [False, True])
def test_the_result_keeps_its_layout(device, in_place):
    def function(x, i, t, w):
        out = torch.zeros_like(x.T.contiguous().T)
        return out.index_add_(0, t, x[i]) if in_place else out.index_add(0, t, x[i])

    inputs = graph(device)
    check(function, inputs, SUM)
    assert rewritten(function)(*inputs).stride() == function(*inputs).stride()


@pytest.mark.parametrize(
    ("gather", "bad"),
    [
        (lambda x, i: x[i], ROWS),
        (lambda x, i: x[i], -ROWS - 1),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.gather(0, i[:, None].expand(-1, WIDTH)), -1),
        (lambda x, i: F.embedding(i, x), -1),
    ],
)
def test_an_index_out_of_range_stays_an_error(gather, bad):
    x, i, t, _ = graph("cpu")
    i[3] = bad
    with blocks() as logged, pytest.raises(RuntimeError, match="index"):
        rewritten(lambda: x.index_add(0, t, gather(x, i)))()
    assert logged == ADDED


@pytest.mark.parametrize("bad", [-1, COUNT])
def test_a_target_out_of_range_stays_an_error(bad):
    x, i, t, w = graph("cpu")
    t[3] = bad
    with blocks() as logged, pytest.raises(RuntimeError, match="expected targets in"):
        rewritten(weighted)(x, i, t, w)
    assert logged == WEIGHTED


@pytest.mark.parametrize("source", [lambda x: x.double(), lambda x: x[:, :1]])
def test_a_source_of_another_type_or_width_stays_an_error(device, source):
    x, i, t, _ = graph(device)
    with blocks() as logged, pytest.raises(RuntimeError, match="source"):
        rewritten(lambda: x.index_add(0, t, source(x)[i]))()
    assert logged == []


def with_a_step_between(step):
    def function(x, i, t, w):
        rows = x[i]
        step(x, i, rows)
        return summed(rows, t)

    return function


def gathers_without_grad(x, i, t, w):
    with torch.no_grad():
        rows = x[i]
    return summed(rows * w, t)


def reads_rows_twice(x, i, t, w):
    rows = x[i]
    return summed(rows, t) + rows[:COUNT]


def with_a_tangent(x, i, t, w):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), 2 * x.detach())
        return forward_ad.unpack_dual(summed(dual[i], t)).tangent


def by_element(index):
    return (index[:, None] + torch.arange(WIDTH, device=index.device)) % COUNT


LEFT = {
    "another reader": (reads_rows_twice, "is also read by"),
    "changed rows": (with_a_step_between(lambda x, i, rows: rows[0].zero_()), "is also read by"),
    "changed x": (with_a_step_between(lambda x, i, rows: x[1:].neg_()), "may change"),
    "changed index": (with_a_step_between(lambda x, i, rows: i.clamp_(max=2)), "may change"),
    "grad mode": (gathers_without_grad, "comes between"),
    "integers": (lambda x, i, t, w: summed(x.long()[i], t), "floating"),
    "a tangent": (with_a_tangent, "_enter_dual_level"),
    "vmap": (lambda x, i, t, w: torch.vmap(lambda y: summed(y[i], t))(x[None]), "plain"),
    "degrees": (lambda x, i, t, w: scattered(torch.ones_like(w), t), None),
    "a weight for each element": (lambda x, i, t, w: summed(x[i] * w.repeat(1, WIDTH), t), None),
    "a weight for each column": (lambda x, i, t, w: summed(x[i] * x[0], t), None),
    "a narrower cast": (lambda x, i, t, w: summed(x.double()[i].float(), t), None),
    "a cast to integers": (lambda x, i, t, w: summed((x / 2)[i].long() * w, t), None),
    "padding_idx": (lambda x, i, t, w: summed(F.embedding(i, x, padding_idx=0), t), None),
    "max_norm": (lambda x, i, t, w: summed(F.embedding(i, x.detach(), max_norm=99.0), t), None),
    "another dimension": (lambda x, i, t, w: summed(x[i], t[:WIDTH], 1), None),
    "gather by element": (lambda x, i, t, w: summed(x.gather(0, by_element(i)), t), None),
    "gather of some columns": (lambda x, i, t, w: summed(x.gather(0, i[:, None]), t), None),
    "scatter by element": (lambda x, i, t, w: x.scatter_add(0, by_element(t), x[i]), None),
    "scatter of one column": (lambda x, i, t, w: x.scatter_add(0, t[:, None], x[i]), None),
    "scatter of some rows": (
        lambda x, i, t, w: x.scatter_add(0, t[:9, None].expand(-1, WIDTH), x[i]),
        None,
    ),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_alone(device, name):
    function, reason = LEFT[name]
    x, i, t, w = graph(device)
    # Small integers, whose atomic sums are the same in any order.
    x, w = ((4 * each).round() for each in (x, w))
    has_gradient = name not in ("changed index", "scatter of one column", "scatter of some rows")
    check_left(function, [x if has_gradient else x.detach(), i, t, w], reason)


def test_rows_that_leave_the_graph(device):
    x, i, t, _ = graph(device)
    with blocks() as logged:
        rows, _ = rewritten(lambda: (rows := x[i], summed(rows, t)))()
    assert len(logged) == 1 and "is an output" in logged[0] and torch.equal(rows, x[i])


def test_emulate_precision_casts(device):
    x, i, t, w = graph(device)
    with torch._inductor.config.patch(emulate_precision_casts=True):
        check_left(weighted, [x.round(), i, t, w.round()], "emulate_precision_casts")


def test_the_same_bits_on_each_run(device):
    x, i, t, w = graph(device, edges=20_000)
    compiled = rewritten(weighted, "aot_eager")
    outputs = [compiled(x, i, t, w) for _ in range(2)]
    runs = [[y, *torch.autograd.grad(y, [x, w], y.detach())] for y in outputs]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_reduce_overhead_follows_a_changed_graph(cuda):
    x, i, t, w = graph(cuda)

    def function(x, w):
        return weighted(x.sin(), i, t, w).cos()

    compiled = torch.compile(function, backend="torch_ext", mode="reduce-overhead")
    with blocks() as logged:
        for _ in range(4):
            i.random_(ROWS)
            compare(function, [x, w], compiled)
    assert logged == WEIGHTED


def test_one_graph_serves_all_sizes(device):
    compiled = rewritten(weighted, "aot_eager", dynamic=True)
    check_fused(weighted, graph(device), WEIGHTED, compiled, torch.float32)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_fused(weighted, graph(device, rows=30, edges=200), [], compiled, torch.float32)


def test_a_dynamic_width_beside_a_constant_one(device):
    def function(x, i, t, w):
        return torch.zeros(COUNT, WIDTH, dtype=x.dtype, device=device).index_add(0, t, x[i])

    check_fused(function, graph(device), SUM, rewritten(function, dynamic=True), torch.float32)


def test_too_many_edges():
    with blocks() as logged:
        rewritten(weighted)(*graph("meta", edges=2**31 - 1))
    assert logged == ["it is too large"]


def test_through_inductor(device):
    x, i, t, w = graph(device)
    with blocks() as logged:
        _, passes = run_and_get_code(compare, lambda x, w: weighted(x, i, t, w), [x, w])
    assert (logged, len(passes)) == (WEIGHTED, 2)
    assert all(f"({EDGES}, 1)" in code and f"({EDGES}, {WIDTH})" not in code for code in passes)


def recording(shapes):
    """A backend that notes the shapes in the graphs that Inductor would get, and runs them."""

    def note(module, inputs):
        values = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        shapes.extend(each.shape for each in values if torch.is_tensor(each) and all(each.stride()))
        return make_boxed_func(module)

    return aot_autograd(
        fw_compiler=note,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
    )


LAYERS = {
    "gcn": (lambda nn: nn.GCNConv(WIDTH, WIDTH), WEIGHTED),
    "sage": (lambda nn: nn.SAGEConv(WIDTH, WIDTH), SUM),
    "gin": (lambda nn: nn.GINConv(torch.nn.Linear(WIDTH, WIDTH)), SUM),
    "gat": (lambda nn: nn.GATConv(WIDTH, WIDTH, heads=HEADS), WEIGHTED),
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_of_pytorch_geometric(device, name, fullgraph):
    make, expected = LAYERS[name]
    layer = make(pytest.importorskip("torch_geometric.nn")).to(device)
    x, sources, targets, _ = graph(device)
    edges, upstream = torch.stack([sources, targets]), torch.randn(ROWS, 1, device=device)

    def step(function, layer, x):
        y = function(x, edges)
        return [y, *torch.autograd.grad((y * upstream).sum(), [x, *layer.parameters()])]

    shapes = []
    with blocks() as logged:
        ours = step(rewritten(layer, recording(shapes), fullgraph=fullgraph), layer, x)
    assert logged == expected
    exact = copy.deepcopy(layer).double()
    assert_as_accurate(ours, step(layer, layer, x), step(exact, exact, x.double()), torch.float32)
    rows = {str(shape[0]) for shape in shapes if len(shape) > 1 and str(shape[-1]) == str(WIDTH)}
    assert str(ROWS) in rows and all(each.isdigit() and int(each) < EDGES // 2 for each in rows)
