"""What converted layers of PyTorch Geometric compute."""

import copy

import pytest
import torch
from torch import nn

import torch_ext as tx
from tests.helpers.graphs import (
    EDGES,
    HEADS,
    NODES,
    WIDTH,
    check,
    check_rounding,
    edge_list,
    features,
    operators,
    results,
    unfused,
    weights,
)
from tests.helpers.support import HALVES, capture, no_synchronisation

pyg = pytest.importorskip("torch_geometric")
gnn = pyg.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*can be accelerated via")
ATTRIBUTES = 2


def gat(**options):
    return gnn.GATConv(WIDTH, 5, heads=HEADS, **options)


def attributes(device):
    return features(device, EDGES, ATTRIBUTES)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(), nn.Linear(8, 7))


# Each with what makes its third argument.
FUSED = {
    "gcn": (lambda **k: gnn.GCNConv(WIDTH, 7, **k), None),
    "gcn-weighted": (lambda **k: gnn.GCNConv(WIDTH, 7, improved=True, **k), weights),
    "gcn-improved": (lambda **k: gnn.GCNConv(WIDTH, 7, improved=True, **k), None),
    "gcn-no-loops": (lambda **k: gnn.GCNConv(WIDTH, 7, add_self_loops=False, **k), weights),
    "gcn-plain": (lambda **k: gnn.GCNConv(WIDTH, 7, normalize=False, **k), None),
    "sage": (lambda **k: gnn.SAGEConv(WIDTH, 7, **k), None),
    "sage-max": (lambda **k: gnn.SAGEConv(WIDTH, 7, "max", project=True, **k), None),
    "gin": (lambda **k: gnn.GINConv(mlp(), train_eps=True, **k), None),
    "graph": (lambda **k: gnn.GraphConv(WIDTH, 7, **k), weights),
    "graph-mean": (lambda **k: gnn.GraphConv(WIDTH, 7, "mean", **k), weights),
    "graph-min": (lambda **k: gnn.GraphConv(WIDTH, 7, "min", **k), weights),
    "gat": (gat, None),
    "gat-one-head": (lambda **k: gnn.GATConv(WIDTH, 7, add_self_loops=False, **k), None),
    "gat-edges": (lambda **k: gat(edge_dim=ATTRIBUTES, concat=False, **k), attributes),
    "gat-scalar-edges": (lambda **k: gat(edge_dim=1, residual=True, **k), weights),
    "appnp": (lambda **k: gnn.APPNP(2, 0.1, **k), weights),
    "cheb": (lambda **k: gnn.ChebConv(WIDTH, 7, 3, **k), weights),
    "tag": (lambda **k: gnn.TAGConv(WIDTH, 7, 2, **k), weights),
}
OTHERS = {
    "gine": (lambda: gnn.GINEConv(mlp(), edge_dim=ATTRIBUTES), attributes),
    "edge": (lambda: gnn.EdgeConv(nn.Linear(2 * WIDTH, 7)), None),
    "gatv2": (lambda: gnn.GATv2Conv(WIDTH, 5, HEADS, edge_dim=ATTRIBUTES), attributes),
    "transformer": (lambda: gnn.TransformerConv(WIDTH, 5, HEADS), None),
    "gen": (lambda: gnn.GENConv(WIDTH, 7, norm=None, learn_t=True), None),
    "several": (lambda: gnn.SAGEConv(WIDTH, 7, ["sum", "max"]), None),
}


def case(name, device, edges=None, **options):
    make, extra = (FUSED | OTHERS)[name]
    edges = edge_list(device) if edges is None else edges
    return make(**options), features(device), edges, *([extra(device)] if extra else [])


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_layer_writes_no_rows_for_its_edges(device, name, flow):
    stock, *args = case(name, device, flow=flow)
    seen = operators(check(stock, *args), *args)
    assert seen.widest <= HEADS < operators(stock.to(device), *args).widest
    assert not seen.atomic
    assert not seen.names & {"mm", "addmm"}


@pytest.mark.parametrize("name", OTHERS)
def test_other_layers_keep_their_messages_and_lose_their_atomics(device, name):
    stock, *args = case(name, device)
    assert not operators(check(stock, *args), *args).atomic
    assert operators(stock.to(device), *args).atomic


@pytest.mark.parametrize("order", [None, "row", "col"])
@pytest.mark.parametrize("name", ["gcn-weighted", "sage", "gin", "graph", "gat-one-head", "gatv2"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_edge_index(device, name, order):
    # Without repeats, for the sparse matrix that the stock GraphConv makes.
    pairs = torch.randperm(NODES * NODES, device=device)[:EDGES]
    edges = torch.stack([pairs // NODES, pairs % NODES])
    edges = pyg.EdgeIndex(edges, sparse_size=(NODES, NODES))
    stock, *args = case(name, device, edges.sort_by(order).values if order else edges)
    assert unfused(check(stock, *args), *args) == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.SAGEConv((WIDTH, 4), 7),
        lambda: gnn.GraphConv((WIDTH, 4), 7, "max"),
        lambda: gnn.GATConv((WIDTH, 4), 5, HEADS),
    ],
)
def test_bipartite_graphs_and_size(device, make):
    edges = edge_list(device, NODES, 9)
    sources, targets = features(device), features(device, 9, 4)
    check(make(), (sources, targets), edges)
    layer = check(make(), (sources, None), edges, size=(NODES, 9))
    assert unfused(layer, (sources, None), edges, size=(NODES, 9)) == []
    with pytest.raises(ValueError, match=r"size 9 in dimension .*, but expected size 10"):
        layer((sources, targets), edges[:, edges[1] < 9], size=(NODES, 10))


@pytest.mark.parametrize("name", ["gcn-weighted", "sage", "gat"])
def test_int32_edges_with_any_strides_give_the_same_bits(device, name):
    layer, x, edges, *extra = case(name, device)
    tx.nn.convert(layer.to(device))
    forms = edges, edges.int().T.contiguous().T
    actual, expected = (results(layer, torch.float32, x, each, *extra) for each in forms)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_pair_of_inputs_against_the_flow(device):
    stock = gnn.SAGEConv(WIDTH, 7, root_weight=False, flow="target_to_source")
    check(stock, (features(device), features(device)), edge_list(device))


@pytest.mark.parametrize("name", ["gcn-weighted", "sage-max", "graph"])
def test_a_batch_of_features_on_one_graph(device, name):
    stock, _, *args = case(name, device)
    x = torch.randn(2, NODES, WIDTH, device=device)
    assert unfused(check(stock, x, *args), x, *args) == []


@pytest.mark.parametrize("name", ["gcn-weighted", "gcn-no-loops", "sage-max", "gat-edges", "edge"])
def test_a_graph_without_edges(device, name):
    stock, x, edges, *extra = case(name, device)
    check(stock, x, edges[:, :0], *(values[:0] for values in extra))


def test_a_node_without_edges_gets_zero_from_max(device):
    layer, x = tx.nn.convert(gnn.SimpleConv("max")), -features(device).abs()
    result = layer(x, edge_list(device))
    assert (result[-1] == 0).all() and (result[0] < 0).all()


def test_tied_extremes_share_the_gradient_even_at_zero(device):
    x = torch.zeros(3, 1, device=device, requires_grad=True)
    edges = torch.tensor([[0, 1], [2, 2]], device=device)
    tx.nn.convert(gnn.SimpleConv("max"))(x, edges).sum().backward()
    assert x.grad.flatten().tolist() == [0.5, 0.5, 0]


def test_attention_weights_and_dropout(device):
    stock, x, edges = gat(dropout=0.4).to(device), features(device), edge_list(device)
    outputs = []
    for layer in (stock, tx.nn.convert(copy.deepcopy(stock))):
        torch.manual_seed(1)
        outputs.append(layer(x, edges, return_attention_weights=True))
    torch.testing.assert_close(*outputs)
    assert (outputs[1][1][1] == 0).any()
    check(stock.eval(), x, edges, return_attention_weights=True)


def test_large_scores_still_give_weights_that_sum_to_one(device):
    layer, x = tx.nn.convert(gat().to(device)), torch.full((NODES, WIDTH), 1e9, device=device)
    _, (edges, alpha) = layer(x, edge_list(device), return_attention_weights=True)
    totals = pyg.utils.scatter(alpha, edges[1])
    torch.testing.assert_close(totals, torch.ones_like(totals))


def test_the_last_of_repeated_loops_counts(device):
    stock, x = gnn.GCNConv(WIDTH, 7, cached=True), features("cpu", 2)
    edges, values = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 1]]), torch.tensor([5.0, 1, 2, 3])
    layer = tx.nn.convert(copy.deepcopy(stock).to(device))
    values_there = values.to(device, copy=True).requires_grad_()
    result = layer(x.to(device), edges.to(device), values_there)
    torch.testing.assert_close(result.cpu(), stock(x, edges, values))
    torch.testing.assert_close(
        layer._cached_edge_index, stock._cached_edge_index, check_device=False
    )
    result.square().sum().backward()
    assert (values_there.grad == 0).tolist() == [True, False, False, False]


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "softmax"])
def test_an_aggregation_on_its_own(device, name):
    stock, x = gnn.resolver.aggregation_resolver(name), features(device, EDGES)
    index, ptr = edge_list(device)[1], torch.tensor([0, 9, 9, EDGES], device=device)
    for groups in [{"index": index}, {"index": index, "dim_size": NODES}, {"ptr": ptr}, {}]:
        seen = operators(check(stock, x, **groups), x, **groups)
        assert not seen.atomic and "_segment_reduce_backward" not in seen.names
    check(stock, x.T, index, dim=1)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["gcn-weighted", "sage", "gat"])
def test_sixteen_bits(device, name, dtype, autocast):
    stock, *args = case(name, device)
    if name == "gat":
        stock.negative_slope = 1.0  # A score that rounds across the kink has another gradient.
    check_rounding(stock, dtype, *args, autocast=autocast)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_hub_is_summed_in_fp32(device, dtype):
    x, edges = torch.ones(1, 2, dtype=dtype, device=device), torch.zeros(2, 4096, device=device)
    assert tx.nn.convert(gnn.SimpleConv())(x, edges.long()).tolist() == [[4096, 4096]]


@pytest.mark.parametrize("name", ["gcn-weighted", "gat"])
def test_second_derivatives_and_transforms(device, name):
    stock, x, edges, *extra = case(name, device)
    stock, x, extra = stock.to(device).double(), x.double(), [e.double() for e in extra]

    def derivatives(layer):
        def loss(x):
            return layer(x, edges, *extra).square().sum()

        return torch.func.grad(loss)(x), torch.autograd.functional.hvp(loss, x, x)[1]

    torch.testing.assert_close(derivatives(tx.nn.convert(copy.deepcopy(stock))), derivatives(stock))


@pytest.mark.parametrize("name", ["gcn-weighted", "sage-max", "gat-edges", "transformer"])
def test_two_runs_give_the_same_bits(device, name):
    layer, _, _, *extra = case(name, device)
    nodes, copies = 300, 100
    edges = (torch.rand(2, copies * EDGES, device=device) ** 4 * nodes).long()
    extra = [torch.rand(copies * EDGES, *values.shape[1:], device=device) for values in extra]
    args = (torch.float32, features(device, nodes), edges, *extra)
    tx.nn.convert(layer.to(device))
    torch.testing.assert_close(results(layer, *args), results(layer, *args), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gcn-weighted", "sage", "gat-edges"])
def test_later_steps_sort_nothing_until_the_graph_changes(device, name):
    """Also where each of the three calls makes its own edges, to add loops."""
    stock, x, edges, *extra = case(name, device)
    layer = tx.nn.convert(copy.deepcopy(stock.to(device)))

    def sorts_after_a_step():
        sum(layer(x, edges, *extra).sum() for _ in range(3)).backward()
        return torch.ops.torch_ext._edge_sorts()

    x.requires_grad_()
    torch.ops.torch_ext._forget_edges()
    assert 0 < sorts_after_a_step() == sorts_after_a_step() == sorts_after_a_step()
    edges.copy_(edges.flip(0))
    torch.testing.assert_close(layer(x, edges, *extra), stock(x, edges, *extra))


@pytest.mark.parametrize("name", ["gcn-no-loops", "sage", "gat-one-head"])
def test_a_layer_that_adds_no_loops_never_synchronises(cuda, name):
    layer, *args = case(name, cuda)
    tx.nn.convert(layer.to(cuda))
    with no_synchronisation():
        layer(*args).sum().backward()
    with torch.no_grad():
        graph, result = capture(lambda: layer(*args))
        args[0].neg_()
        graph.replay()
        assert torch.equal(result, layer(*args))
