"""scatter and embedding_bag: copies, repeatable bits, synchronisation, compilation and records."""

import io
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers.support import capture, no_synchronisation
from torch_ext import compat
from torch_ext._embedding_bag import EmbeddingBag

GROUPS = 7


def scatter(form, src, index):
    result = getattr(compat, f"scatter_{form}")(src, index, 0, dim_size=GROUPS)
    return result[0] if isinstance(result, tuple) else result


def elementwise(form, src, index):
    return scatter(form, src, (index[:, None] + torch.arange(src.shape[1], device=src.device)) % 5)


def bags(mode, weight, input, **options):
    offsets = torch.arange(0, input.shape[0], 3, device=input.device)
    return compat.embedding_bag(input, weight, offsets, mode=mode, **options)


def weighted_bags(weight, input):
    return bags("sum", weight, input, per_sample_weights=weight[:, 0], padding_idx=1)


# Each takes values of [rows, width], and as many indices below GROUPS.
CALLS = {
    **{
        form: partial(scatter, form)
        for form in ("sum", "mul", "mean", "max", "softmax", "logsumexp", "log_softmax", "std")
    },
    "elementwise mean": partial(elementwise, "mean"),
    "elementwise min": partial(elementwise, "min"),
    "out": lambda src, index: compat.scatter_mean(src, index, 0, src[:GROUPS].clone()),
    "gather_coo": compat.gather_coo,
    "mean bags": partial(bags, "mean"),
    "max bags": partial(bags, "max", padding_idx=1),
    "weighted bags": weighted_bags,
    "bags by frequency": partial(bags, "mean", padding_idx=1, scale_grad_by_freq=True),
}


def make_inputs(rows, width, device, dtype=None):
    values = (1 + torch.randn(rows, width, dtype=dtype, device=device) / 64).requires_grad_()
    return values, torch.randint(GROUPS, (rows,), device=device)


def step(function, values, index):
    result = function(values, index)
    return result, *torch.autograd.grad(result, values, result.detach().sin())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, result))
        return result


@pytest.mark.parametrize("reduce", ["sum", "mul", "mean", "max", "logsumexp"])
@pytest.mark.parametrize("form", ["plain", "broadcast", "expanded"])
def test_an_index_of_one_dimension_reaches_the_kernel_without_a_copy(device, reduce, form):
    src = torch.randn(3, 40, 2, device=device).transpose(0, 2)
    index = torch.randint(GROUPS, (40, 2), device=device)[:, 1]
    broadcast = index[None, :, None]
    given = {"plain": index, "broadcast": broadcast, "expanded": broadcast.expand_as(src)}[form]
    with Recorder() as recorder:
        getattr(compat, f"scatter_{reduce}")(src, given, 1)
    (args,) = [args for op, args, _ in recorder.calls if op.name() == "torch_ext::_edge_reduce"]
    assert args[0].is_set_to(src)
    assert args[5].is_set_to(index)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_never_hold_the_gathered_rows(device, mode):
    weight = torch.randn(10, 8, device=device, requires_grad=True)
    input = torch.randint(10, (4, 100), device=device)
    factors = torch.randn(4, 100, device=device, requires_grad=True) if mode == "sum" else None
    with Recorder() as recorder:
        options = {"mode": mode, "per_sample_weights": factors, "padding_idx": 0}
        compat.embedding_bag(input, weight, **options).sum().backward()
    results = tree_leaves([result for _, _, result in recorder.calls])
    assert max(x.numel() for x in results if torch.is_tensor(x)) == input.numel()


@pytest.mark.parametrize("name", CALLS)
def test_the_bits_repeat(device, name):
    inputs = make_inputs(20_000, 4, device)
    first = step(CALLS[name], *inputs)
    for _ in range(2):
        torch.testing.assert_close(step(CALLS[name], *inputs), first, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_of_grad(device, name):
    values, index = make_inputs(30, 4, device, torch.float64)
    batch = torch.stack([values, values.flip(0)])

    def loss(values):
        return CALLS[name](values, index).sin().sum()

    (expected,) = torch.autograd.grad(sum(map(loss, batch)), batch)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)


@pytest.mark.parametrize("name", CALLS)
def test_nothing_synchronises(cuda, name):
    inputs = make_inputs(500, 4, cuda)
    with no_synchronisation():
        step(CALLS[name], *inputs)


@pytest.mark.parametrize("name", CALLS)
def test_a_cuda_graph_follows_its_index(cuda, name):
    values, index = make_inputs(500, 4, cuda)
    graph, result = capture(lambda: CALLS[name](values.detach(), index))
    index.random_(GROUPS)
    graph.replay()
    assert torch.equal(result, CALLS[name](values.detach(), index))


@pytest.mark.parametrize(
    "name",
    [
        *("softmax", "logsumexp", "log_softmax", "std", "elementwise min", "out"),
        *("max bags", "weighted bags", "bags by frequency"),
    ],
)
@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_size(device, name):
    function = CALLS[name]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, width in [(30, 4), (41, 6)]:
            inputs = make_inputs(rows, width, device)
            torch.testing.assert_close(step(compiled, *inputs), step(function, *inputs))


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_gives_the_same_results(cuda):
    def function(values, index):
        names = ["softmax", "elementwise min", "max bags", "weighted bags"]
        return torch.cat([CALLS[name](values, index) for name in names])

    # Gradients that meet from four calls may be added in another order, hence fp64.
    inputs = make_inputs(30, 4, cuda, torch.float64)
    compiled = torch.compile(function, fullgraph=True)
    torch.testing.assert_close(step(compiled, *inputs), step(function, *inputs))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_without_dim_size(device):
    compiled = torch.compile(compat.scatter, backend="aot_eager", fullgraph=True)
    src, index = make_inputs(30, 4, device)
    torch.testing.assert_close(compiled(src, index, 0), compat.scatter(src, index, 0))


@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiled_layer_applies_max_norm(device):
    layer = EmbeddingBag(GROUPS, 9, max_norm=0.5, device=device)
    input, weight = torch.randint(GROUPS, (2, 3), device=device), layer.weight.detach().clone()
    result = torch.compile(layer, backend="aot_eager", fullgraph=True)(input)
    expected = torch.nn.functional.embedding_bag(input, weight, max_norm=0.5)
    torch.testing.assert_close((result, layer.weight), (expected, weight))


def test_export(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = EmbeddingBag(GROUPS, 4, mode="max", padding_idx=0, device=device)

        def forward(self, src, index):
            forms = ("max", "std", "log_softmax", "logsumexp")
            return *(scatter(form, src, index) for form in forms), self.bags(index)

    model, (src, index) = Model(), make_inputs(30, 4, device)
    rows = {0: torch.export.Dim("rows")}
    example = (src, index[:, None].expand_as(src))
    program = torch.export.export(model, example, dynamic_shapes=(rows, rows))
    assert "torch_ext.segment_reduce" in str(program.graph)
    # Unlike the example's, this index differs from column to column.
    inputs = torch.randn(11, 4, device=device), torch.randint(GROUPS, (11, 4), device=device)
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


# Each takes what those of CALLS take. The number of groups follows the rows, or the index.
SIZED = {
    "dim_size": lambda src, index: compat.scatter_std(src, index, 0, dim_size=src.size(0)),
    "no dim_size": lambda src, index: compat.scatter(src, index, 0, reduce="max"),
    "segment_coo": lambda src, index: compat.segment_coo(src, index.sort().values),
    "batched coo": lambda src, index: compat.segment_coo(
        src.T, index.sort().values.repeat(src.size(1), 1), None, src.size(0), "mean"
    ),
    "gather_csr": lambda src, index: compat.gather_csr(src[1:], index.cumsum(0) - index[0]),
    "batched csr": lambda src, index: compat.segment_csr(
        src.T, index.sort().values.repeat(src.size(1), 1)
    ),
    "lengths": lambda src, index: compat.segment_reduce(src, "max", lengths=index * 0 + 1),
    "square bags": lambda src, index: compat.embedding_bag(index.repeat(src.size(1), 1), src),
}


@pytest.mark.parametrize("name", CALLS | SIZED)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_a_trace_serves_other_sizes(device, name):
    function, stored = (CALLS | SIZED)[name], io.BytesIO()
    values, index = make_inputs(9, 4, device)
    torch.jit.save(torch.jit.trace(lambda *args: function(*args), (values, index % 3)), stored)
    traced, inputs = torch.jit.load(io.BytesIO(stored.getvalue())), make_inputs(41, 6, device)
    torch.testing.assert_close(step(traced, *inputs), step(function, *inputs))
