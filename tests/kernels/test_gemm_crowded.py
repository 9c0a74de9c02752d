"""Blocks that start late, and launches that run side by side, change no bit."""

import gc

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import capture, check_gemm, operands
from torch_ext._ops.plan import Plan, forced

PLANS = [
    Plan(64, 128),
    Plan(64, 128, pingpong=True, cluster_rows=2),
    Plan(64, 128, cluster_rows=2, cluster_cols=2),
    Plan(64, 128, cluster_cols=2, stream_k=True),
    Plan(64, 128, split_k=3),
    Plan(64, 128, cluster_cols=2, split_k=2, sums_in_cluster=True),
    Plan(64, 32, pingpong=True, compact=True),
]


def hold_sms(count):
    """Each of these tiles keeps an SM for several milliseconds, on a stream of its own."""
    deep = torch.ones(128, 1 << 20, dtype=torch.bfloat16, device="cuda").expand(count, -1, -1)
    torch.cuda.synchronize()
    with forced(Plan(64, 128)), torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        return deep, tx.gemm(deep, deep.mT)


def product(plan, dtype=torch.bfloat16):
    """A call with many claims for each worker, and its result on an idle card."""
    a, b = operands(3100, 4200, 1000, dtype, "cuda")

    def multiply():
        with forced(plan):
            return tx.gemm(a, b, out=a.new_full((3100, 4200), float("nan")))

    with forced(plan):
        return multiply, check_gemm(a, b)


@pytest.mark.parametrize("held", [16, 101])
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_while_another_kernel_holds_sms(hopper, plan, held):
    multiply, expected = product(plan)
    holder = hold_sms(held)
    results = [multiply() for _ in range(5)]
    torch.cuda.synchronize()
    del holder
    assert all(torch.equal(result, expected) for result in results)


def test_converters_follow_the_same_tiles(hopper):
    multiply, expected = product(PLANS[1], torch.float32)
    holder = hold_sms(16)
    assert torch.equal(multiply(), expected)
    torch.cuda.synchronize()
    del holder


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_streams_and_graphs_side_by_side(hopper, plan):
    """The graphs are all captured on one stream, which also runs products of its own."""
    multiply, expected = product(plan)
    graphs = [capture(multiply) for _ in range(3)]
    streams = [torch.cuda.Stream() for _ in graphs] + [torch.cuda.graph.default_capture_stream]
    holder, wrong = hold_sms(60), []
    for _ in range(6):
        for stream, (graph, result) in zip(streams, [*graphs, (None, None)], strict=True):
            with torch.cuda.stream(stream):
                if graph:
                    graph.replay()
                    wrong.append((result != expected).any())
                wrong.append((multiply() != expected).any())
    torch.cuda.synchronize()
    del holder
    assert not any(wrong)


def test_a_graph_with_two_branches_outlives_many_others(hopper):
    multiply, expected = product(PLANS[1])
    side = torch.cuda.Stream()

    def branches():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = multiply()
        second = multiply()
        torch.cuda.current_stream().wait_stream(side)
        return first, second

    graph, results = capture(branches)
    for _ in range(5):
        other, result = capture(multiply)
        with torch.cuda.stream(side):
            other.replay()
        graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(each, expected) for each in (*results, result))
        del other
        gc.collect()
