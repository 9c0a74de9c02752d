"""Converted graph layers under torch.jit.trace, and where PyG goes by a module's exact class."""

import copy

import pytest
import torch

import torch_ext as tx
from tests.convert.test_graphs import FUSED, OTHERS, case
from tests.helpers.graphs import EDGES, HEADS, WIDTH, check, edge_list, features, operators, results

pyg = pytest.importorskip("torch_geometric")
gnn = pyg.nn
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*can be accelerated via", "ignore::torch.jit.TracerWarning", "ignore:`torch.jit"
)


def test_a_trace_of_the_simplest_layer_follows_the_number_of_nodes(device):
    stock, edges = gnn.SimpleConv(), torch.tensor([[0, 1, 2], [1, 2, 3]], device=device)
    small, large = features(device, 4), features(device, 6)
    traced = torch.jit.trace(tx.nn.convert(gnn.SimpleConv()), (small, edges))
    assert "torch_ext::_edge_reduce" in str(traced.inlined_graph)
    torch.testing.assert_close(traced(large, edges + 2), stock(large, edges + 2))


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_a_trace_serves_other_graphs(device, name):
    stock, x, edges, *extra = case(name, device)
    example = x[:7], edges[:, :30] % 7, *(each[:30] for each in extra)
    traced = torch.jit.trace(tx.nn.convert(copy.deepcopy(stock.to(device))), example)
    assert "torch_ext::_edge_reduce" in str(traced.inlined_graph)
    torch.testing.assert_close(traced(x, edges, *extra), stock(x, edges, *extra))


@pytest.mark.parametrize("outer", [gnn.aggr.fused.FusedAggregation, gnn.MultiAggregation])
def test_converted_aggregations_can_be_fused(device, outer):
    def parts():
        names = ["sum", "mean", "min", "max", "var", "std"]
        return [gnn.resolver.aggregation_resolver(name) for name in names]

    stock, ours = outer(parts()), outer([tx.nn.convert(part) for part in parts()])
    args = features(device, EDGES), edge_list(device)[1]
    assert getattr(ours, "is_fused_aggr", None) == getattr(stock, "is_fused_aggr", None)
    expected = results(stock, torch.float64, *args)
    torch.testing.assert_close(results(ours, torch.float64, *args), expected)
    torch.testing.assert_close(results(tx.nn.convert(ours), torch.float64, *args), expected)


def test_a_sequential_keeps_its_own_steps_when_another_is_built():
    steps = [(torch.nn.Linear(4, 8), "x -> x"), torch.nn.ReLU(), torch.nn.Linear(8, 4)]
    model, x = gnn.Sequential("x", steps), torch.randn(3, 4)
    expected = model(x)
    tx.nn.convert(model)
    gnn.Sequential("x", [(torch.nn.Linear(4, 8), "x -> x")])
    torch.testing.assert_close(model(x), expected)


def test_a_fused_mean_counts_past_256_in_bf16(device):
    ours = tx.nn.convert(gnn.MultiAggregation(["sum", "mean", "max"]))
    x = torch.ones(1024, 1, dtype=torch.bfloat16, device=device)
    result = ours(x, torch.zeros(1024, dtype=torch.long, device=device))
    assert (result.dtype, result.tolist()) == (torch.bfloat16, [[1024, 1, 1]])


@pytest.mark.parametrize(("aggr", "weighted"), [("max", False), ("sum", True)])
def test_the_input_may_take_the_result_in_place(device, aggr, weighted):
    x, edges = features(device).requires_grad_(), edge_list(device)
    weights = [torch.rand(EDGES, dtype=x.dtype, device=device, requires_grad=True)] * weighted

    def gradients(layer):
        hidden = x.clone()
        hidden += layer(hidden, edges, *weights)
        return torch.autograd.grad(hidden.square().sum(), [x, *weights])

    stock = gnn.SimpleConv(aggr)
    torch.testing.assert_close(gradients(tx.nn.convert(copy.deepcopy(stock))), gradients(stock))


def test_a_trace_of_the_segment_functions_follows_their_sizes(device):
    def function(x, ids, like):
        sizes = {"segment_ids": ids, "num_segments": like.size(0)}
        sums = tx.segment_reduce(tx.segment_softmax(x, **sizes), **sizes)
        return sums, tx.segment_expand(sums, lengths=torch.ones_like(like), size=x.size(0))

    def inputs(rows, count):
        ids = torch.arange(rows, device=device) * count // rows
        return torch.randn(rows, device=device), ids, ids.new_zeros(count)

    traced, larger = torch.jit.trace(function, inputs(4, 2)), inputs(9, 5)
    torch.testing.assert_close(traced(*larger), function(*larger))


@pytest.mark.parametrize("width", [WIDTH, -1])
def test_a_copy_keeps_our_linear_layers(width):
    layer = tx.nn.convert(gnn.GATConv(width, 5, HEADS))
    twin = copy.deepcopy(layer)
    assert type(twin.lin) is type(layer.lin) and twin.lin.weight is not layer.lin.weight
    args = features("cpu"), edge_list("cpu")
    twin(*args)
    assert "mm" not in operators(twin, *args).names


def test_a_registered_layer_has_its_configuration():
    from torch_geometric import config_store
    from torch_geometric.config_mixin import ConfigMixin

    @config_store.register(with_target=True)
    class Configured(gnn.SimpleConv, ConfigMixin):
        def __init__(self, aggr: str):
            super().__init__(aggr)

    try:
        assert tx.nn.convert(Configured("max")).config() == Configured("max").config()
    finally:
        config_store.clear_config_store()


def test_sequential(device):
    layers = [(gnn.GCNConv(WIDTH, 8), "x, edges -> x"), torch.nn.ReLU(), gnn.Linear(8, 3)]
    stock, args = gnn.Sequential("x, edges", layers), (features(device), edge_list(device))
    ours = check(stock, *args)
    assert repr(ours) == repr(stock) and operators(ours, *args).widest == 1


def test_a_node_whose_weights_add_up_to_0_gets_finite_gradients(device):
    x, edges = features(device).double(), edge_list(device)
    weights = torch.rand(EDGES, dtype=torch.float64, device=device)
    is_cut = edges[1] == 1
    stock = gnn.GCNConv(WIDTH, 7, add_self_loops=False).to(device, torch.float64)
    ours = tx.nn.convert(copy.deepcopy(stock))
    y, of_x, of_weights, *rest = results(ours, torch.float64, x, edges, weights * ~is_cut)
    assert is_cut.any() and not of_weights[is_cut].any()
    # Without those edges the node has the degree 0 too, and PyG's NaN has nowhere to go.
    expected = results(stock, torch.float64, x, edges[:, ~is_cut], weights[~is_cut])
    torch.testing.assert_close([y, of_x, of_weights[~is_cut], *rest], expected)
