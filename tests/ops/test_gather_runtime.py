"""Gathered reductions under opcheck, torch.compile, export, torch.func, graphs and streams."""

import pytest
import torch
from torch import func

import torch_ext as tx
from tests.helpers.gathered import WAYS, Graph, skewed, skewed_lengths, small_graph
from tests.helpers.segments import DIFFERENTIABLE_OPS, to_offsets
from tests.helpers.support import capture, leaves, no_synchronisation
from torch_ext._ops.edges import scatter_reduce, take_rows

ops = torch.ops.torch_ext


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", ["mean", "max", "argmin"])
@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck(device, op):
    x, weights = (t.requires_grad_(op != "argmin") for t in leaves([(4, 2, 3), (6, 2)], device))
    index, targets = torch.tensor([[3, 0, 3, 1, 1, 0], [2, 0, 2, 1, 0, 2]], device=device)
    segments = {"lengths": index[:3].clamp(1, 2), "index": index, "weights": weights}
    torch.library.opcheck(ops.segment_reduce, (x, op), segments)
    arguments = (x, index, weights, None, None, targets, 3, op, 0, None, None, None, False)
    torch.library.opcheck(ops._edge_reduce, arguments)


@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck_of_take_rows(device):
    index = torch.tensor([3, 0, 3], device=device)
    torch.library.opcheck(ops._take_rows, (*leaves([(2, 4, 3)], device), index, 1))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", torch.bfloat16), ("sum", torch.int32), ("argmax", torch.float32)]
)
def test_meta_tensors_give_the_shape_and_type(way, op, dtype):
    graph = small_graph(way, "cpu")
    x, weights = graph.inputs(op, dtype, [2, 3])
    real = graph.reduce(x.movedim(0, 1), op, weights, dim=1)
    graph.index = graph.index.to("meta")
    graph.segments = {name: tensor.to("meta") for name, tensor in graph.segments.items()}
    meta = graph.reduce(x.movedim(0, 1).to("meta"), op, weights.to("meta"), dim=1)
    assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


def layers(x, weights, sources, targets, offsets, names=("sum", "max")):
    edges = {"index": sources, "weights": weights, "empty_value": 0}
    results = [take_rows(x, sources)]
    for op in names:
        results.append(scatter_reduce(x, op, targets, offsets.shape[0] - 1, **edges))
        results.append(tx.segment_reduce(x, op, offsets=offsets, **edges))
        results.append(tx.segment_reduce(x, op, offsets=offsets[:-1], ends=offsets[1:], **edges))
    return torch.cat(results)


def every_layer(*inputs):
    return layers(*inputs, names=DIFFERENTIABLE_OPS)


def make_inputs(rows, count, edges, device, dtype=torch.float32):
    x, weights = leaves([(rows, 2, 4), (edges, 2)], device, dtype)
    graph = skewed(rows, edges), skewed(count, edges), to_offsets(skewed_lengths(count, edges))
    return x, weights, *(t.to(device) for t in graph)


def both_passes(function, x, weights, *graph):
    inputs = [t.detach().requires_grad_() for t in (x, weights)]
    result = function(*inputs, *graph)
    return result.detach(), *torch.autograd.grad(result, inputs, result.detach().sin())


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_all_sizes(device):
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [(9, 6, 30), (20, 31, 90)]:
        inputs = make_inputs(*sizes, device, torch.float64)
        with torch.compiler.set_stance("default" if sizes[0] == 9 else "fail_on_recompile"):
            torch.testing.assert_close(*(both_passes(f, *inputs) for f in (compiled, layers)))


def test_an_exported_program_serves_all_sizes(device):
    class Layers(torch.nn.Module):
        def forward(self, x, weights, sources, targets, offsets):
            return layers(x, weights, sources, targets, offsets)

    sizes = [{0: torch.export.Dim.DYNAMIC}] * 5
    program = torch.export.export(Layers(), make_inputs(9, 6, 30, device), dynamic_shapes=sizes)
    inputs = make_inputs(20, 31, 90, device)
    assert_same_bits(program.module()(*inputs), layers(*inputs))


def test_autocast_changes_nothing(device):
    inputs = make_inputs(9, 6, 30, device)
    with torch.autocast(device, torch.bfloat16):
        actual = both_passes(every_layer, *inputs)
    assert_same_bits(actual, both_passes(every_layer, *inputs))


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
def test_torch_func_agrees_with_autograd(device, op):
    x, weights, *graph = make_inputs(4, 3, 7, device, torch.float64)
    batches = [torch.stack([t, t.cos()]).detach() for t in (x, weights)]

    def function(x, weights):
        return layers(x, weights, *graph, names=[op])

    def loss(x, weights):
        return function(x, weights).square().sum()

    def gradients(*inputs):
        return torch.autograd.functional.jacobian(loss, inputs)

    each = [gradients(*pair) for pair in zip(*batches, strict=True)]
    torch.testing.assert_close(
        func.vmap(func.grad(loss, (0, 1)))(*batches),
        tuple(map(torch.stack, zip(*each, strict=True))),
    )
    torch.testing.assert_close(
        func.vmap(function, (None, 0))(x, batches[1]),
        torch.stack([function(x, each) for each in batches[1]]),
    )
    if op in ("sum", "mean"):  # The others have no forward mode with ends.
        torch.testing.assert_close(func.jacfwd(loss, (0, 1))(x, weights), gradients(x, weights))


def test_vmap_over_graphs(device):
    x, weights, *first = make_inputs(4, 3, 7, device)
    second = make_inputs(4, 3, 7, device)[2:]

    def function(*graph):
        return layers(x, weights, *graph)

    torch.testing.assert_close(
        func.vmap(function)(*map(torch.stack, zip(first, second, strict=True))),
        torch.stack([function(*first), function(*second)]),
    )


def test_bits_depend_on_neither_the_cache_nor_the_threads(device):
    inputs = make_inputs(3000, 500, 300_000 if device == "cuda" else 30_000, device)
    names, threads, results = ["sum", "logsumexp"], torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        tx.empty_cache()
        results += [both_passes(layers, *inputs, names) for _ in range(2)]
    torch.set_num_threads(threads)
    assert_same_bits(results[1:], results[:-1])


def test_repeats_without_synchronising(cuda):
    inputs = make_inputs(3000, 500, 300_000, cuda)
    with no_synchronisation():
        results = [both_passes(every_layer, *inputs) for _ in range(2)]
    assert_same_bits(*results)


def test_the_host_does_not_wait_for_a_sort(cuda):
    """PyTorch's own check does not see a wait made through the CUDA runtime."""
    x, weights, *graph = make_inputs(3000, 500, 50_000, cuda)
    others = [t.clone() for t in make_inputs(3000, 500, 50_000, cuda)[2:]]
    for _ in range(2):
        both_passes(layers, x, weights, *graph)
    torch.cuda._sleep(2_000_000_000)
    (asleep := torch.cuda.Event()).record()
    for tensor, other in zip(graph, others, strict=True):
        tensor.copy_(other)
    actual = both_passes(layers, x, weights, *graph)
    assert not asleep.query()
    assert_same_bits(actual, both_passes(layers, x, weights, *others))


def test_a_cuda_graph_follows_changed_edges(cuda):
    inputs = make_inputs(3000, 500, 50_000, cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph, results = capture(lambda: both_passes(every_layer, *inputs))
    torch.cuda.synchronize()
    for _ in range(2):
        for tensor, other in zip(inputs, make_inputs(3000, 500, 50_000, cuda), strict=True):
            tensor.detach().copy_(other)
        graph.replay()
        assert_same_bits(results, both_passes(every_layer, *inputs))
        # The replay must need nothing that the cache holds.
        tx.empty_cache()
        torch.cuda.empty_cache()


def test_streams_do_not_use_a_sort_that_another_has_yet_to_make(cuda):
    inputs = make_inputs(3000, 500, 300_000, cuda)
    expected = both_passes(layers, *inputs)
    tx.empty_cache()
    torch.cuda.synchronize()
    results = []
    for delay in (200_000_000, 0, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(both_passes(layers, *inputs))
    torch.cuda.synchronize()
    assert_same_bits(results, [expected] * 3)


@pytest.mark.parametrize("op", ["sum", "max", "logsumexp"])
@pytest.mark.parametrize("way", ["offsets", "ends", "targets"])
def test_the_gathered_rows_are_never_written(cuda, op, way):
    edges, width = 1_000_000, 512
    graph = Graph(skewed_lengths(500, edges), 500, way, cuda)
    inputs = [t.requires_grad_() for t in graph.inputs(op, torch.float32, [width])]
    tx.empty_cache()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(graph.reduce(inputs[0], op, inputs[1]).sum(), inputs)
    # The rows would take 2048 bytes for each edge.
    assert torch.cuda.max_memory_allocated() - before <= 128 * edges


def test_rows_past_2_to_the_31_elements(roomy_cuda):
    rows = 2**31 // 64 + 1000
    x = torch.zeros(rows, 64, dtype=torch.bfloat16, device=roomy_cuda)
    x[-1, -1] = 3
    index = torch.tensor([rows - 1, 0, rows - 1], dtype=torch.int32, device=roomy_cuda)
    assert take_rows(x, index)[:, -1].tolist() == [3, 0, 3]
    for op, value, slope in [("sum", 6, 2), ("max", 3, 1)]:
        result = tx.segment_reduce(x.requires_grad_(), op, lengths=index[1:2] + 3, index=index)
        assert result[0, -1] == value
        assert torch.autograd.grad(result.sum(), x)[0][-2:, -1].tolist() == [0, slope]
