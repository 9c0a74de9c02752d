"""Which graph layers are fused, what stops a call from being fused, and what survives convert."""

import copy
import inspect
import pickle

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
    edge_list,
    features,
    operators,
    results,
    unfused,
    weights,
)
from tests.helpers.support import run_python

pyg = pytest.importorskip("torch_geometric")
gnn = pyg.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*can be accelerated via", "ignore:Sparse")
FACTOR = 1


class Weighted(gnn.MessagePassing):
    def forward(self, x, edge_index, strength):
        return self.propagate(edge_index=edge_index, h=x, strength=strength)

    def message(self, h_j, strength):
        return torch.mul(h_j, strength[:, None])


class Updating(Weighted):
    def update(self, inputs, h):
        return inputs.tanh() + h


class Doubling(gnn.GCNConv):
    def forward(self, x, edge_index, edge_weight):
        return 2 * super().forward(x, edge_index, edge_weight)


class OwnPropagate(gnn.GraphConv):
    def propagate(self, edge_index, size=None, **kwargs):
        return super().propagate(edge_index, size=size, **kwargs).sin()


class OwnMessage(gnn.GCNConv):
    def message(self, x_j, edge_weight):
        return edge_weight.view(-1, 1) * x_j.tanh()


class ReadsItself(Weighted):
    def message(self, h_j, strength):
        return h_j * strength.unsqueeze(1) if self.training else h_j


class ReadsAGlobal(Weighted):
    def message(self, h_j, strength):
        return h_j * strength.unsqueeze(FACTOR)


class OwnAggregate(Weighted):
    def aggregate(self, inputs, index, dim_size):
        return super().aggregate(inputs.square(), index, dim_size=dim_size)


class UpdatesByEdge(Weighted):
    def update(self, inputs, index):
        return inputs * index.max()


class Halved(gnn.SumAggregation):
    def reduce(self, *args, **kwargs):
        return super().reduce(*args, **kwargs) / 2


def inputs(device):
    return features(device), edge_list(device), weights(device)


@pytest.mark.parametrize(
    "make", [Weighted, Updating, lambda: Doubling(WIDTH, 7), lambda: OwnPropagate(WIDTH, 7)]
)
def test_a_layer_is_recognised_by_what_it_sends(device, make):
    gnn.GraphConv(1, 1)  # PyG generates a class's propagate for its first instance.
    args = inputs(device)
    seen = operators(check(make(), *args), *args)
    assert seen.widest == 1 and not seen.atomic


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OwnMessage(WIDTH, 7), "has a message of its own"),
        (ReadsItself, "has a message of its own"),
        (ReadsAGlobal, "has a message of its own"),
        (OwnAggregate, "has an aggregate of its own"),
        (UpdatesByEdge, "propagates in an unusual way"),
        (lambda: Weighted(Halved()), "has another aggregation"),
    ],
)
def test_a_layer_that_does_more_keeps_doing_it(device, make, reason):
    args = inputs(device)
    layer = check(make(), *args)
    assert unfused(layer, *args) == [reason]
    assert not operators(layer, *args).atomic


def test_decomposed_layers_send_their_messages_in_parts(device):
    args = inputs(device)
    assert operators(check(gnn.GCNConv(WIDTH, 8, decomposed_layers=2), *args), *args).widest == 4


def test_weights_of_other_shapes(device):
    class Channels(Weighted):
        def message(self, h_j, strength):
            return h_j * strength

    args = features(device), edge_list(device), features(device, EDGES)
    assert unfused(check(Channels(), *args), *args) == ["has weights that vary along a row"]
    args = *args[:2], weights(device)[:1]
    assert unfused(check(Weighted(), *args), *args) == []


def doubling_hook(module, inputs, output):
    return 2 * output


CHANGES = {
    "propagate": lambda layer: layer.register_propagate_forward_hook(doubling_hook),
    "message": lambda layer: layer.register_message_forward_hook(doubling_hook),
    "before message": lambda layer: layer.register_message_forward_pre_hook(
        lambda _, inputs: inputs[0] | {"x_j": inputs[0]["x_j"].sin()}
    ),
    "aggregate": lambda layer: layer.register_aggregate_forward_hook(doubling_hook),
    "edge_update": lambda layer: layer.register_edge_update_forward_hook(doubling_hook),
    "aggr_module": lambda layer: layer.aggr_module.register_forward_hook(doubling_hook),
    "lin_edge": lambda layer: layer.lin_edge.register_forward_hook(doubling_hook),
    "own message": lambda layer: setattr(layer, "message", lambda x_j, alpha: x_j),
    "new aggr_module": lambda layer: setattr(layer, "aggr_module", gnn.MeanAggregation()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_convert_takes_effect(device, change):
    stock, args = gnn.GATConv(WIDTH, 5, HEADS, edge_dim=1).to(device), inputs(device)
    layer, before = tx.nn.convert(copy.deepcopy(stock)), stock(*args)
    for each in (stock, layer):
        CHANGES[change](each)
    torch.testing.assert_close(layer(*args), stock(*args))
    assert not torch.allclose(layer(*args), before)


def test_a_global_hook_sees_every_module():
    stock, args, seen = gnn.GATConv(WIDTH, 5, HEADS, edge_dim=1), inputs("cpu"), []
    layer = tx.nn.convert(copy.deepcopy(stock))
    with nn.modules.module.register_module_forward_pre_hook(lambda m, _: seen.append(repr(m))):
        layer(*args), stock(*args)
    assert seen[:4] == seen[4:]


@pytest.mark.parametrize("target", ["gat_conv.softmax", "GATConv.edge_update", "GATConv.message"])
def test_a_patch_of_the_library_takes_effect(monkeypatch, target):
    stock, args = gnn.GATConv(WIDTH, 5, HEADS), inputs("cpu")[:2]
    layer, before = tx.nn.convert(copy.deepcopy(stock)), stock(*args)
    owner, name = target.split(".")
    original = getattr(getattr(gnn.conv, owner), name)
    monkeypatch.setattr(getattr(gnn.conv, owner), name, lambda *a, **k: 2 * original(*a, **k))
    torch.testing.assert_close([layer(*args), stock(*args)], [2 * before] * 2)


@pytest.mark.parametrize("kind", [gnn.GCNConv, gnn.SAGEConv, gnn.GATConv])
def test_a_sparse_adjacency_runs_as_before(device, kind):
    edges = pyg.utils.coalesce(edge_list(device))
    args = features(device), pyg.utils.to_torch_csr_tensor(edges, size=NODES)
    stock = kind(WIDTH, 7).to(device)
    layer = tx.nn.convert(copy.deepcopy(stock))
    with torch.no_grad():
        torch.testing.assert_close(layer(*args), stock(*args))
        assert unfused(layer, *args) == ["got no list of edges"]


def test_an_own_product_with_a_sorted_edge_index_is_kept():
    class OwnProduct(gnn.GraphConv):
        def message_and_aggregate(self, edge_index, x, edge_weight):
            return x[0].cos()

    check(OwnProduct(WIDTH, 7), features("cpu"), pyg.EdgeIndex(edge_list("cpu")).sort_by("col")[0])


@pytest.mark.parametrize("convert_first", [False, True])
def test_explaining_and_the_time_after(device, convert_first):
    masks = pyg.explain.algorithm.utils
    stock, (x, edges, mask) = gnn.GCNConv(WIDTH, 7).to(device), inputs(device)
    layer, gradients = copy.deepcopy(stock), []
    for each in (tx.nn.convert(layer) if convert_first else layer, stock):
        masks.set_masks(each, mask.requires_grad_(), edges)
        gradients.append(torch.autograd.grad(each(x, edges).square().sum(), mask))
        masks.clear_masks(each)
    torch.testing.assert_close(*gradients)
    assert operators(tx.nn.convert(layer), x, edges).widest == 1
    assert "_edge_reduce" not in operators(tx.nn.revert(layer), x, edges).names


def test_other_types_go_to_pytorch():
    edges = edge_list("cpu")
    for x in (torch.randint(9, (NODES, 2)), torch.randn(NODES, 2, dtype=torch.complex64)):
        stock = gnn.SimpleConv("sum" if x.is_complex() else "mean")
        layer = tx.nn.convert(copy.deepcopy(stock))
        assert torch.equal(layer(x, edges), stock(x, edges))


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("node", [-1, NODES])
def test_a_node_out_of_range_is_an_error(end, node):
    x, edges, _ = inputs("cpu")
    edges[end, 7] = node
    with pytest.raises(RuntimeError, match=f"{node}"):
        tx.nn.convert(gnn.SAGEConv(WIDTH, 7))(x, edges)


class Network(nn.Module):
    def __init__(self, width=WIDTH, loops=True):
        super().__init__()
        self.gcn = Doubling(width, 8, add_self_loops=loops)
        self.gat = gnn.GATConv(8, 4, HEADS, edge_dim=1, add_self_loops=loops)
        self.sage = gnn.SAGEConv(4 * HEADS, 7, "max")
        self.edge = gnn.EdgeConv(nn.Linear(14, 3), "mean")

    def forward(self, x, edges, values):
        x = self.gat(self.gcn(x, edges, values).tanh(), edges, values)
        return self.edge(self.sage(x, edges), edges)


def test_only_the_classes_change():
    model, asked = Network(), []
    classes, state = list(map(type, model.modules())), model.state_dict(keep_vars=True)
    description, signature = repr(model), inspect.signature(model.gat.forward)
    tx.nn.convert(model, lambda name, layer: asked.append(name), blocks=False)
    assert list(map(type, model.modules())) == classes and asked == ["edge.nn"]
    converted = list(map(type, tx.nn.convert(model, lambda _, x: x.in_features).modules()))
    assert all(
        a is not b and issubclass(a, b) for a, b in zip(converted[1:], classes[1:], strict=True)
    )
    assert list(map(type, tx.nn.convert(model).modules())) == converted
    assert (repr(model), inspect.signature(model.gat.forward)) == (description, signature)
    assert {k: id(v) for k, v in model.state_dict(keep_vars=True).items()} == {
        k: id(v) for k, v in state.items()
    }
    assert tx.nn.coverage(model, *inputs("cpu")).share == 1
    assert list(map(type, tx.nn.revert(model).modules())) == classes
    assert not {"_edge_reduce", "_take_rows"} & operators(model, *inputs("cpu")).names


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_of_a_lazy_model_stay_converted(duplicate):
    model, args = tx.nn.convert(Network(width=-1)), inputs("cpu")
    expected, twin = model(*args), duplicate(model)
    assert list(map(type, twin.modules())) == list(map(type, model.modules()))
    assert torch.equal(twin(*args), expected)
    assert unfused(twin, *args) == ["has a message of its own"]


def test_convert_does_not_import_pyg_and_a_pickle_loads_in_a_new_process(tmp_path):
    layer, args = tx.nn.convert(gnn.GATConv(WIDTH, 5, HEADS)), inputs("cpu")[:2]
    torch.save((layer, args, layer(*args)), tmp_path / "layer.pt")
    process = run_python(f"""
        import sys, torch, torch_ext as tx
        tx.nn.revert(tx.nn.convert(torch.nn.Sequential(torch.nn.Linear(2, 2))))
        assert "torch_geometric" not in sys.modules
        layer, args, expected = torch.load({str(tmp_path / "layer.pt")!r}, weights_only=False)
        assert torch.equal(layer(*args), expected) and not tx.nn.coverage(layer, *args).unfused
        torch.testing.assert_close(tx.nn.revert(layer)(*args), expected)
        assert type(layer).propagate.__module__.endswith("GATConv_propagate")
    """)
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(
    pyg.__version__.startswith("2.6."), reason="its to_hetero needs an older PyTorch"
)
@pytest.mark.parametrize("convert_first", [False, True])
def test_heterogeneous_models(device, convert_first):
    kinds = [("a", "to", "b"), ("b", "to", "a")]
    x = {"a": features(device), "b": features(device, 9)}
    edges = dict(
        zip(kinds, [edge_list(device, NODES, 9), edge_list(device, 9, NODES)], strict=True)
    )
    base = gnn.GraphSAGE(WIDTH, 8, 2).to(device)
    stock = gnn.to_hetero(base, (list(x), kinds))
    model = gnn.to_hetero(tx.nn.convert(base) if convert_first else base, (list(x), kinds))
    model.load_state_dict(stock.state_dict())
    model = model if convert_first else tx.nn.convert(model)
    torch.testing.assert_close(*(results(m, torch.float32, x, edges) for m in (model, stock)))
    assert operators(model, x, edges).widest <= 1


@pytest.mark.parametrize(
    ("loops", "wrap", "options"),
    [
        (True, torch.clone, {"fullgraph": True, "backend": "aot_eager"}),
        (True, torch.clone, {"backend": "eager"}),
        (False, pyg.EdgeIndex, {"fullgraph": True, "backend": "aot_eager"}),
    ],
)
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.usefixtures("fresh_compiler")
def test_a_converted_model_compiles(device, loops, wrap, options):
    model, (x, edges, values) = tx.nn.convert(Network(loops=loops).to(device)), inputs(device)
    args = torch.float32, x, wrap(edges), values
    actual = results(torch.compile(model, **options), *args)
    torch.testing.assert_close(actual, results(model, *args))


@pytest.mark.usefixtures("fresh_compiler")
def test_one_dynamic_graph_serves_every_size():
    model, (x, edges, values) = tx.nn.convert(Network(loops=False)), inputs("cpu")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    compiled(x.clone(), edges, values.clone())
    args = torch.randn(40, WIDTH), torch.randint(40, (2, 99)), torch.rand(99)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*args), model(*args))


def test_a_converted_model_exports(device):
    model, args = tx.nn.convert(Network(loops=False).to(device)), inputs(device)
    program = torch.export.export(model, args)
    assert "_edge_reduce" in str(program.graph) and "scatter_add" not in str(program.graph)
    assert torch.equal(program.module()(*args), model(*args))
