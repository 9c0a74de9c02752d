"""Values of segment_reduce against fp64."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.segments import (
    DISTRIBUTIONS,
    INTEGERS,
    OPS,
    TYPED_OPS,
    assert_reduced,
    make_lengths,
    make_values,
    poison_free_memory,
    to_offsets,
)
from tests.helpers.support import FLOATS, INF, NAN


def check(op, dtype, lengths, width, device):
    """The first 3 rows and the last 2 are in no segment, and hold NaN."""
    offsets = to_offsets(lengths, first=3).to(device)
    x = make_values((int(offsets[-1]) + 2, width), op, dtype, device)
    if dtype.is_floating_point:
        x[:3] = x[-2:] = NAN
    poison_free_memory(device)
    assert_reduced(tx.segment_reduce(x, op, offsets=offsets), x, op, offsets[:-1], offsets[1:])


@pytest.mark.parametrize(("op", "dtype"), TYPED_OPS)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_every_operator_and_type(device, op, dtype, width):
    check(op, dtype, make_lengths("power", 20000), width, device)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("width", [1, 2, 7, 8, 20, 33, 128, 520])
@pytest.mark.parametrize("op", ["sum", "argmax"])
def test_distributions_and_widths(device, distribution, width, op):
    elements = 4_000_000 if device == "cuda" else 400_000
    check(op, torch.float32, make_lengths(distribution, elements // width), width, device)


@pytest.mark.parametrize("index_dtype", INTEGERS)
@pytest.mark.parametrize("op", ["mean", "argmin"])
def test_four_ways_to_give_segments(device, index_dtype, op):
    lengths = torch.cat(
        [torch.zeros(40), make_lengths("mostly empty", 3000), torch.zeros(50)]
    ).long()
    x = make_values((int(lengths.sum()), 4), op, torch.float32, device)
    offsets, ids, lengths = (
        t.to(device, index_dtype)
        for t in (to_offsets(lengths), torch.repeat_interleave(lengths), lengths)
    )
    for segments in [
        {"offsets": offsets},
        {"offsets": offsets[:-1], "ends": offsets[1:]},
        {"lengths": lengths},
        {"segment_ids": ids, "num_segments": len(lengths)},
    ]:
        for validate in (False, True):
            result = tx.segment_reduce(x, op, **segments, validate=validate)
            assert_reduced(result, x, op, offsets[:-1], offsets[1:])
    assert len(tx.segment_reduce(x, op, segment_ids=ids)) == ids[-1] + 1


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [1, 8])
def test_gaps_overlaps_and_any_order(device, op, width):
    x = make_values((5000, width), op, torch.float32, device)
    starts = torch.randint(0, 5001, (300,), device=device)
    ends = (starts + torch.randint(0, 40, (300,), device=device)).clamp(max=5000)
    starts[7], ends[7] = 0, 5000
    assert_reduced(tx.segment_reduce(x, op, offsets=starts, ends=ends), x, op, starts, ends)


def test_values_that_start_inside_a_vector(device):
    x = torch.randn(8001, device=device)[1:].view(1000, 8)
    offsets = torch.tensor([0, 5, 700, 1000], device=device)
    assert_reduced(tx.segment_reduce(x, offsets=offsets), x, "sum", offsets[:-1], offsets[1:])


@pytest.mark.parametrize("rows", [0, 2])
def test_empty_segments(device, rows):
    x = torch.ones(rows, device=device)
    offsets = torch.zeros(3, dtype=torch.long, device=device)
    for op, value in zip(OPS, [0, NAN, 1, INF, -INF, -1, -1, -INF], strict=True):
        result = tx.segment_reduce(x, op, offsets=offsets)
        torch.testing.assert_close(result, torch.full_like(result, value), equal_nan=True)
        assert tx.segment_reduce(x, op, offsets=offsets, empty_value=7).tolist() == [7, 7]
        assert tx.segment_reduce(x, op, offsets=offsets[:1]).shape == (0,)
    for dtype in INTEGERS:
        assert tx.segment_reduce(x.to(dtype), "min", offsets=offsets)[0] == torch.iinfo(dtype).max
        assert tx.segment_reduce(x.to(dtype), "max", offsets=offsets)[0] == torch.iinfo(dtype).min
    assert tx.segment_reduce(x.new_ones(rows, 0), offsets=offsets).shape == (2, 0)
    assert tx.segment_reduce(x[:0], segment_ids=offsets[:0], num_segments=2).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_initial_is_folded_once(device, dtype):
    x = torch.ones(100_002, dtype=dtype, device=device)
    lengths = torch.tensor([2, 0, 100_000], device=device)
    expected = {"sum": [5, 3, 100_003], "prod": [3, 3, 3], "min": [1, 3, 1], "max": [3, 3, 3]}
    for op, values in expected.items():
        assert tx.segment_reduce(x, op, lengths=lengths, initial=3).tolist() == values


def test_integers_are_exact(device):
    lengths = torch.tensor([3], device=device)
    big = torch.full((3,), 2**31 - 1, dtype=torch.int32, device=device)
    assert tx.segment_reduce(big, lengths=lengths).item() == 3 * (2**31 - 1)
    odd = torch.tensor([2**60 + 1, 2**60 + 3, 2**60 + 2], device=device)
    assert tx.segment_reduce(odd, "min", lengths=lengths).item() == 2**60 + 1
    assert tx.segment_reduce(odd, lengths=lengths, initial=2**60 + 1).item() == 2**62 + 7


@pytest.mark.parametrize("length", [10, 50_000])
@pytest.mark.parametrize("dtype", FLOATS)
def test_infinities_and_nan(device, length, dtype):
    def reduce(x, op):
        by_segment = tx.segment_reduce(x, op, lengths=torch.tensor([length], device=device))
        torch.testing.assert_close(by_segment[0], tx.reduce(x, op), equal_nan=True)
        return by_segment.item()

    x = torch.full((length,), INF, dtype=dtype, device=device)
    assert (reduce(x, "argmin"), reduce(x, "min"), reduce(x, "argmax")) == (0, INF, 0)
    assert (reduce(-x, "logsumexp"), reduce(x, "logsumexp")) == (-INF, INF)
    x[length // 2] = x[-1] = NAN
    for op in OPS:
        expected = length // 2 if op.startswith("arg") else NAN
        assert reduce(x, op) == pytest.approx(expected, nan_ok=True)


def test_16_bit_values_accumulate_in_fp32(device):
    x = torch.ones(1001, 2, dtype=torch.bfloat16, device=device)
    lengths = torch.tensor([1000], device=device)
    assert tx.segment_reduce(x, lengths=lengths).tolist() == [[1000, 1000]]
    for dtype in (torch.float32, torch.float64):
        result = tx.segment_reduce(x, lengths=lengths + 1, out_dtype=dtype)
        assert (result.dtype, result.tolist()) == (dtype, [[1001, 1001]])


def test_two_million_segments(device):
    check("sum", torch.float32, torch.randint(0, 3, (2_000_000,)), 1, device)


def test_bits_do_not_depend_on_the_thread_count():
    lengths = make_lengths("giant", 600_000)
    x = torch.randn(int(lengths.sum()))
    threads = torch.get_num_threads()
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append((tx.segment_reduce(x, lengths=lengths), tx.reduce(x)))
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
