"""Bad arguments and malformed segments."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import run_python

MALFORMED = [
    ({"offsets": [0, 2, 0]}, r"offsets that do not decrease, got offsets\[2\] = 0 after 2"),
    ({"offsets": [-1, 2]}, r"offsets from 0 to the number of rows, 4, got offsets\[0\] = -1"),
    ({"offsets": [0, 2, 5]}, r"offsets from 0 to the number of rows, 4, got offsets\[2\] = 5"),
    ({"offsets": []}, "offsets to have one more entry than there are segments, got an empty"),
    ({"offsets": [0, 3], "ends": [1, 2]}, r"ends\[1\] from its offset, 3, to .* 4, got 2"),
    ({"offsets": [0], "ends": [5]}, r"ends\[0\] from its offset, 0, to .* 4, got 5"),
    ({"lengths": [2, -1]}, r"lengths that are not negative, got lengths\[1\] = -1"),
    ({"lengths": [2, 3]}, r"at most the number of rows, 4, got lengths\[1\] = 3 with 2 rows left"),
    ({"segment_ids": [0, 1, 0, 1]}, r"sorted segment_ids, got segment_ids\[2\] = 0 after 1"),
    ({"segment_ids": [-1, 0, 0, 0]}, r"not negative, got segment_ids\[0\] = -1"),
    ({"segment_ids": [0, 1, 2, 2], "num_segments": 2}, r"segments, 2, got segment_ids\[2\] = 2"),
    ({"segment_ids": [0, 1]}, "segment_ids to have one entry for each of the 4 rows, got 2"),
    ({"offsets": [0, 1], "ends": [1]}, "ends to have the 2 entries of offsets, got 1"),
    ({"lengths": [4], "ends": [1]}, "expected offsets with ends"),
    ({"lengths": [4], "offsets": [0, 4]}, "exactly one of offsets, lengths and segment_ids, got 2"),
    ({}, "exactly one of offsets, lengths and segment_ids, got 0"),
    ({"lengths": [4], "num_segments": 2}, "num_segments to be None or the 1 segments given, got 2"),
    ({"lengths": [[4]]}, r"lengths to have 1 dimension, got shape \[1, 1\]"),
]


@pytest.mark.parametrize(("segments", "message"), MALFORMED)
def test_malformed_segments(device, segments, message):
    segments = {
        name: torch.tensor(value, dtype=torch.long, device=device)
        if isinstance(value, list)
        else value
        for name, value in segments.items()
    }
    with pytest.raises(RuntimeError, match="segment_reduce: .*" + message):
        tx.segment_reduce(torch.ones(4, device=device), **segments, validate=device != "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"op": "median"}, "expected op to be one of sum, mean, .* got 'median'"),
        ({"x": torch.ones(4).bool()}, "expected x to be float16, .* int64, got torch.bool"),
        ({"x": torch.ones(4).int(), "op": "mean"}, "expected a floating x for op 'mean'"),
        ({"x": torch.ones(())}, "expected x to have at least 1 dimension"),
        ({"dim": 1}, r"expected dim in \[-1, 0\] for x of shape \[4\], got 1"),
        ({"op": "argmax", "initial": 1}, "expected initial only with op sum, prod, min or max"),
        (
            {"x": torch.ones(4).int(), "initial": 0.5},
            "expected initial to be an integer .* got 0.5",
        ),
        ({"x": torch.ones(4).int(), "op": "max", "empty_value": 2**40}, "fits torch.int32"),
        ({"out_dtype": torch.long}, "expected out_dtype to be floating .* got torch.int64"),
        ({"lengths": torch.ones(4)}, "expected lengths to be int32 or int64, got torch.float32"),
        ({"x": torch.ones(4, device="meta")}, "expected lengths on the device of x, meta, got cpu"),
    ],
)
def test_bad_argument(changes, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        tx.segment_reduce(**{"x": torch.ones(4), "lengths": torch.tensor([4])} | changes)


def test_softmax_and_expand_check_their_arguments():
    x, offsets = torch.ones(2), torch.tensor([0, 1, 3])
    with pytest.raises(RuntimeError, match=r"segment_softmax: .* got offsets\[2\] = 3"):
        tx.segment_softmax(x, offsets=offsets)
    with pytest.raises(RuntimeError, match="segment_softmax: expected x to be float16"):
        tx.segment_softmax(x.int(), offsets=offsets)
    with pytest.raises(RuntimeError, match=r"segment_expand: .* got offsets\[2\] = 3"):
        tx.segment_expand(x, offsets=offsets, size=2)
    with pytest.raises(
        RuntimeError, match="expected y to have one entry for each of the 2 segments"
    ):
        tx.segment_expand(x[:1], offsets=offsets)


@pytest.mark.parametrize(
    "call",
    [
        "offsets[70001] = 5; tx.segment_reduce(x, offsets=offsets)",
        "offsets[300] = 10**12; tx.segment_softmax(x, offsets=offsets)",
        "offsets[offsets % 50 == 48] = -(10**9); tx.segment_softmax(x, offsets=offsets)",
        "tx.segment_reduce(x, offsets=offsets[:-1] - 1, ends=offsets[1:])",
        "offsets[9] = 0; tx.segment_reduce(x, segment_ids=offsets[:-1], num_segments=len(x))",
    ],
)
def test_the_kernel_asserts_on_malformed_segments(cuda, call):
    # A failed assertion ends the CUDA context, hence a process of its own.
    process = run_python(f"""
        import torch, torch_ext as tx
        x, offsets = torch.ones(100000, device="cuda"), torch.arange(100001, device="cuda")
        {call}
        torch.cuda.synchronize()
    """)
    assert "device-side assert" in process.stderr
    assert "torch_ext: segment" in process.stderr


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_private_operators_check_their_arguments(device):
    ops, x = torch.ops.torch_ext, torch.ones(4, device=device)
    offsets = torch.tensor([0, 1, 4], device=device)
    with pytest.raises(RuntimeError, match=r"expected op to be one of min, .* got 'sum'"):
        ops._segment_gradient(x[:2], x, "sum", offsets, None, 0, None)
    with pytest.raises(RuntimeError, match=r"expected grad to broadcast to .* \[2\], got \[4\]"):
        ops._segment_gradient(x, x, "max", offsets, None, 0, None)
    with pytest.raises(RuntimeError, match="expected a length for each of the 5 segments, got 3"):
        ops._segment_offsets(offsets, True, 5, 9, False, "segment_reduce")
