"""The reductions under opcheck, torch.compile and CUDA graphs, and past 2^31 elements."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.segments import DIFFERENTIABLE_OPS, make_lengths, to_offsets
from tests.helpers.support import capture, no_synchronisation

ops = torch.ops.torch_ext
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("op", ["mean", "max", "argmin"])
def test_opcheck_of_reductions(device, op):
    x = torch.randn(6, 3, device=device, requires_grad=op != "argmin")
    offsets = torch.tensor([0, 2, 5], device=device)
    torch.library.opcheck(ops.reduce, (x, op))
    torch.library.opcheck(ops.segment_reduce, (x, op), {"lengths": offsets.diff()})
    arguments = (x, op, offsets[:-1], offsets[1:], 0, None, None, None, False)
    torch.library.opcheck(ops._segment_reduce, arguments)


def test_opcheck_of_the_rest(device):
    x = torch.randn(6, 3, device=device, requires_grad=True)
    ids = torch.tensor([0, 0, 1, 3, 3, 5], device=device)
    torch.library.opcheck(ops.segment_softmax, (x,), {"segment_ids": ids, "num_segments": 6})
    torch.library.opcheck(ops.segment_expand, (x,), {"segment_ids": ids})
    torch.library.opcheck(ops._splitk_reduce, (x, x[0].detach(), None, None, 2.0, 3.0, 0, None))


def pipeline(x, offsets, ids):
    count = offsets.shape[0] - 1
    weights = tx.segment_softmax(x, segment_ids=ids, num_segments=count)
    pooled = [
        tx.segment_reduce(weights * x, op, offsets=offsets, empty_value=0)
        for op in DIFFERENTIABLE_OPS
    ]
    pooled.append(
        tx.segment_reduce(x, "max", offsets=offsets[:-1], ends=offsets[1:], empty_value=0)
    )
    spread = tx.segment_expand(
        tx.splitk_reduce(torch.stack(pooled)), lengths=offsets.diff(), size=x.shape[0]
    )
    return tx.reduce(spread, "mean") + tx.reduce(spread, "logsumexp")


def make_inputs(rows, count, device, dtype=torch.float32):
    ids = torch.randint(0, count, (rows,), device=device).sort().values
    x = torch.randn(rows, 4, dtype=dtype, device=device, requires_grad=True)
    return x, to_offsets(torch.bincount(ids, minlength=count)), ids


def value_and_gradient(function, x, *segments):
    value = function(x, *segments)
    return value, torch.autograd.grad(value, x)[0]


def test_one_compiled_graph_serves_all_sizes(device):
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=True)
    for rows, count in [(30, 8), (90, 21)]:
        inputs = make_inputs(rows, count, device, torch.float64)
        with torch.compiler.set_stance("default" if rows == 30 else "fail_on_recompile"):
            torch.testing.assert_close(
                *(value_and_gradient(f, *inputs) for f in (compiled, pipeline))
            )


def test_sizes_that_come_from_the_data_compile(device):
    def function(x, offsets, ids):
        return tx.segment_expand(tx.segment_reduce(x, segment_ids=ids), offsets=offsets)

    inputs = make_inputs(90, 3, device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), function(*inputs))


def test_repeats_without_synchronising(cuda):
    inputs = make_inputs(300_000, 500, cuda)
    with no_synchronisation():
        results = [value_and_gradient(pipeline, *inputs) for _ in range(2)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_graph_follows_changed_segments(cuda):
    x, offsets, ids = make_inputs(50_000, 3125, cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph, results = capture(lambda: value_and_gradient(pipeline, x, offsets, ids))
    torch.cuda.synchronize()
    offsets.copy_(to_offsets(make_lengths("giant", 50_000)).clamp(max=50_000))
    offsets[-1] = 50_000
    ids.copy_(torch.repeat_interleave(offsets.diff()))
    graph.replay()
    fresh = x.detach().requires_grad_()
    torch.testing.assert_close(
        results, value_and_gradient(pipeline, fresh, offsets, ids), rtol=0, atol=0
    )


def test_workspace_does_not_grow_with_the_input(cuda):
    def workspace(rows):
        x, offsets = torch.ones(rows, 16, device=cuda), torch.arange(0, rows + 1, 4, device=cuda)
        torch.cuda.reset_peak_memory_stats()
        result = tx.segment_softmax(x, offsets=offsets), tx.segment_reduce(x, offsets=offsets)
        assert result[1][-1, -1] == 4
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert workspace(1 << 23) <= 4 << 20


@pytest.mark.parametrize("width", [1, 64])
def test_more_than_2_to_the_31_elements(roomy_cuda, width):
    rows = 2**31 // width + 1000
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device=roomy_cuda)
    x[-5, -1] = 3
    assert tx.reduce(x, "argmax") == (rows - 4) * width - 1
    offsets = torch.tensor([0, 7, rows - 2, rows], device=roomy_cuda)
    assert tx.segment_reduce(x, "argmax", offsets=offsets)[:, -1].tolist() == [0, rows - 12, 0]
    maxima = tx.segment_reduce(x.requires_grad_(), "max", offsets=offsets)
    assert torch.autograd.grad(maxima.sum(), x)[0][-6:, -1].tolist() == [0, 1, 0, 0, 0.5, 0.5]
    assert tx.splitk_reduce(x.detach().expand(2, rows, width))[-5, -1] == 6


def test_a_row_past_the_limit_is_refused(roomy_cuda):
    x = torch.empty(1, 2**32, dtype=torch.bfloat16, device=roomy_cuda)
    with pytest.raises(RuntimeError, match=r"expected at most 429\d{7} "):
        tx.segment_reduce(x, offsets=torch.tensor([0, 1], device=roomy_cuda))
