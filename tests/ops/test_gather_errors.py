"""Bad arguments and indices out of range, for the gathered reductions."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_ext as tx
from tests.helpers.support import run_python
from torch_ext._ops.edges import scatter_reduce, take_rows

ops = torch.ops.torch_ext


def reduce_edges(x, index, offsets=None, ends=None, targets=None, count=2):
    """scatter_reduce has no `validate`, but its operator has."""
    options = (0, None, None, None, x.is_cuda)
    return ops._edge_reduce(x, index, None, offsets, ends, targets, count, "sum", *options)


@pytest.mark.parametrize("bad", [-1, 4, 2**32, -(2**63)])
@pytest.mark.parametrize(
    "segments",
    [
        {"offsets": [0, 1, 3]},
        {"offsets": [0, 1], "ends": [1, 3]},
        {"targets": [1, 0, 1]},
    ],
    ids="-".join,
)
def test_an_index_out_of_range(device, bad, segments):
    segments = {name: torch.tensor(values, device=device) for name, values in segments.items()}
    x, index = torch.ones(4, device=device), torch.tensor([3, 0, bad], device=device)
    with pytest.raises(RuntimeError, match=rf"index in \[0, 4\), got index\[2\] = {bad}"):
        reduce_edges(x, index, **segments)


@pytest.mark.parametrize("bad", [-1, 2, 2**32])
def test_a_target_out_of_range(device, bad):
    x, targets = torch.ones(3, device=device), torch.tensor([1, 0, 1], device=device)
    assert reduce_edges(x, None, targets=targets).tolist() == [1, 2]
    targets[1] = bad
    with pytest.raises(RuntimeError, match=rf"in \[0, 2\), got targets\[1\] = {bad}"):
        reduce_edges(x, None, targets=targets)
    targets[1] = 0
    assert reduce_edges(x, None, targets=targets).tolist() == [1, 2]


def test_validate_checks_only_the_edges_in_a_segment(device):
    x, index = torch.arange(4.0, device=device), torch.tensor([-1, 3, 9, 2, 4], device=device)
    starts = torch.tensor([3, 1], device=device)
    options = {"index": index, "validate": True}
    assert tx.segment_reduce(x, offsets=starts, ends=starts + 1, **options).tolist() == [2, 3]
    assert tx.segment_reduce(x, offsets=starts.new_tensor([1, 2]), **options).tolist() == [3]
    with pytest.raises(RuntimeError, match=r"segment_reduce: .*index\[2\] = 9"):
        tx.segment_reduce(x, offsets=starts.flip(0), **options)
    with pytest.raises(RuntimeError, match=r"segment_reduce: .* 5, got offsets\[1\] = 6"):
        tx.segment_reduce(x, offsets=starts.new_tensor([5, 6]), **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"index": torch.ones(3)}, "expected index to be int32 or int64, got torch.float32"),
        ({"index": torch.ones(3, 1).long()}, r"expected index to have 1 dimension, .*\[3, 1\]"),
        ({"weights": torch.ones(4)}, r"expected weights .*3.* got .*\[4\]"),
        ({"weights": torch.ones(3), "index": None}, r"expected weights .*4.* got .*\[3\]"),
        ({"weights": torch.ones(3, 5)}, r"expected weights .* got .*\[3, 5\]"),
        ({"weights": torch.ones(3, 2, 1)}, r"expected weights .* got .*\[3, 2, 1\]"),
        ({"weights": torch.ones(())}, r"expected weights .* got .*\[\]"),
        ({"weights": torch.ones(3, 2), "dim": 1}, r"expected weights .* got .*\[3, 2\]"),
        ({"weights": torch.ones(3).long()}, "expected weights .* got torch.int64"),
        ({"weights": torch.ones(3).double()}, "expected weights .* got torch.float64"),
        ({"x": torch.ones(4).int(), "weights": torch.ones(3)}, "weights .* got torch.float32"),
        ({"x": torch.ones(4).int(), "op": "mean"}, "expected a floating x for op 'mean'"),
        ({"x": torch.ones(4).bool()}, "expected x to be float16, .* int64, got torch.bool"),
        ({"x": torch.ones(())}, "expected x to have at least 1 dimension"),
        ({"op": "median"}, "expected op to be one of sum, mean, .* got 'median'"),
        ({"op": "argmax", "initial": 1}, "expected initial only with op sum, prod, min or max"),
        ({"dim": 2}, r"expected dim in \[-2, 1\] for x of shape \[4, 2\], got 2"),
        ({"out_dtype": torch.long}, "expected out_dtype to be floating .* got torch.int64"),
        ({"lengths": None, "segment_ids": torch.zeros(4).long()}, "segment_ids .* 3 .*got 4"),
    ],
)
def test_a_bad_argument(device, changes, message):
    arguments = {"x": torch.ones(4, 2), "index": torch.tensor([1, 0, 1]), "num_segments": 1}
    arguments |= {"lengths": torch.tensor([3])} | changes
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises((RuntimeError, IndexError), match="segment_reduce: .*" + message):
        tx.segment_reduce(**arguments)


X, INDEX = torch.ones(4, 2), torch.tensor([1, 0, 1])
HUGE = INDEX[:1].expand(2**31)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scatter_reduce(X, "sum", INDEX, 2), "expected targets .*4.* got .*3"),
        (lambda: scatter_reduce(X[:3, :1].expand(3, 2**29), "sum", INDEX, 0), "row of x to hold"),
        (lambda: scatter_reduce(X, "sum", INDEX, 2, index=INDEX[:2]), "targets .*2.* got .*3"),
        (lambda: scatter_reduce(X, "sum", X[:, 0], 2), "targets to be int32 or int64"),
        (lambda: scatter_reduce(X[:3], "sum", INDEX, -1), "expected .* got -1"),
        (lambda: scatter_reduce(X[:3], "sum", INDEX, 0), r"got targets\[0\] = 1"),
        (lambda: scatter_reduce(X, "sum", HUGE, 2, index=HUGE), "expected .* got 2147483648"),
        (lambda: scatter_reduce(X[:3], "sum", INDEX.to("meta"), 2), "targets on the device of x"),
        (lambda: tx.segment_reduce(X[:0], lengths=INDEX[:1], index=INDEX), r"got index\[0\] = 1"),
        (lambda: tx.segment_reduce(X, lengths=INDEX, index=INDEX.to("meta")), "index on the dev"),
        (lambda: tx.segment_reduce(X, lengths=INDEX, weights=X.to("meta")), "weights on the dev"),
        (lambda: reduce_edges(X, INDEX), "expected .*offsets.* targets"),
        (lambda: reduce_edges(X, INDEX, INDEX, None, INDEX), "expected .*offsets.* targets"),
        (lambda: take_rows(X, INDEX - 1), r"in \[0, 4\), got index\[1\] = -1"),
        (lambda: take_rows(X, INDEX + 3), r"in \[0, 4\), got index\[0\] = 4"),
        (lambda: take_rows(X, INDEX[None]), "expected index to have 1 dimension"),
        (lambda: take_rows(X, INDEX, 2), r"expected dim in \[-2, 1\]"),
    ],
)
def test_a_bad_call(call, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        call()


INDICES = st.lists(
    st.integers(0, 5) | st.sampled_from([-(2**63), -1, 6, 2**31, 2**32, 2**63 - 1]),
    min_size=2,
    max_size=2,
)


@given(INDICES, INDICES, st.sampled_from(["sum", "max"]))
def test_arbitrary_edges_are_right_or_refused(sources, targets, op):
    x, weights = torch.ones(6, 3, requires_grad=True), torch.ones(2, requires_grad=True)
    is_good = all(0 <= end < 6 for end in sources + targets)
    edges = {"index": torch.tensor(sources), "weights": weights}
    with contextlib.nullcontext() if is_good else pytest.raises(RuntimeError, match="expected"):
        result = scatter_reduce(x, op, torch.tensor(targets), 6, **edges, empty_value=0)
        result.sum().backward()
        assert x.grad.sum() == result.sum() == 3 * len(targets if op == "sum" else set(targets))


def test_the_kernels_assert_on_edges_out_of_range(cuda):
    calls = [
        "index[70001] = -1; tx.segment_reduce(x, offsets=offsets, index=index)",
        "index[-1] = len(x); tx.segment_reduce(x[:, :3], 'max', offsets=offsets, index=index)",
        "index[9] = 2**32; scatter_reduce(x, 'sum', offsets[1:] - 1, len(x), index=index)",
        "index[9] = -1; scatter_reduce(x, 'sum', index, len(x))",
        "for _ in range(2): scatter_reduce(x, 'sum', index, len(x)); index += 1",
        "index[300] = len(x); take_rows(x, index)",
    ]

    # A failed assertion ends the CUDA context, hence a process for each.
    def errors_of(call):
        return run_python(f"""
            import torch, torch_ext as tx
            from torch_ext._ops.edges import scatter_reduce, take_rows
            x, offsets = torch.ones(100000, 8, device="cuda"), torch.arange(100001, device="cuda")
            index = offsets[:-1].flip(0)
            {call}
            torch.cuda.synchronize()
        """).stderr

    with ThreadPoolExecutor(len(calls)) as pool:
        for call, errors in zip(calls, pool.map(errors_of, calls), strict=True):
            assert "device-side assert" in errors, call
            assert "torch_ext: " in errors, call
