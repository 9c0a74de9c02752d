"""Random shapes, strides, offsets, types, scalars and segment layouts. Seeded.

TORCH_EXT_LONG_TESTS=1 runs 27,200 cases on each device.
"""

import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import torch_ext as tx
from tests.helpers.gathered import GIVEN, WAYS, Graph
from tests.helpers.segments import INTEGERS, TYPED_OPS, assert_reduced, make_values, to_offsets
from tests.helpers.support import (
    ACTIVATIONS,
    FLOATS,
    assert_only_view_written,
    assert_rounded,
    check_gemm,
    guarded,
    poisoned,
    scaled_reference,
)

SHARDS, EXAMPLES = (8, 850) if os.environ.get("TORCH_EXT_LONG_TESTS") == "1" else (1, 80)


def explore(check, shard):
    @seed(shard)
    @settings(max_examples=EXAMPLES, derandomize=False, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def run(data):
        torch.manual_seed(0)
        check(data.draw)

    run()


def draw_tensor(draw, make, shape, dtype, device):
    transposed, aligned = draw(st.tuples(st.booleans(), st.booleans()))
    return make(shape, dtype, device, transposed=transposed, aligned=aligned)


def draw_factor(draw, device):
    value = draw(st.sampled_from([1.0, 0.0, -0.75, 3.0]))
    dtype = draw(st.sampled_from([None, *FLOATS]))
    return value if dtype is None else torch.tensor(value, dtype=dtype, device=device)


def random_gemm(draw, device):
    m, n, k = (draw(st.integers(1, 300)) for _ in range(3))
    dtype = draw(st.sampled_from(FLOATS))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))

    def addend(make, shape):
        return draw_tensor(draw, make, shape, draw(st.sampled_from([dtype, torch.float32])), device)

    check_gemm(
        draw_tensor(draw, guarded, (*batch, m, k), dtype, device),
        draw_tensor(draw, guarded, (*batch[draw(st.integers(0, 2)) :], k, n), dtype, device),
        addend(guarded, draw(st.sampled_from([(m, n), (m, 1), (n,)])))
        if draw(st.booleans())
        else None,
        alpha=draw_factor(draw, device),
        beta=draw_factor(draw, device),
        bias=addend(guarded, (n,)) if draw(st.booleans()) else None,
        activation=draw(st.sampled_from([None, None, *ACTIVATIONS])),
        split_k=draw(st.sampled_from([None, 1, 3])),
        out=addend(poisoned, (*batch, m, n)),
    )


def random_splitk_reduce(draw, device):
    shape = draw(st.lists(st.integers(1, 70), min_size=1, max_size=2))
    dim = draw(st.integers(0, len(shape)))
    stacked = [*shape[:dim], draw(st.integers(1, 200)), *shape[dim:]]
    partials, c, out = (
        draw_tensor(draw, make, sizes, draw(st.sampled_from(FLOATS)), device)
        for make, sizes in [(guarded, stacked), (guarded, shape), (poisoned, shape)]
    )
    alpha, beta = draw_factor(draw, device), draw_factor(draw, device)
    tx.splitk_reduce(partials, c, alpha=alpha, beta=beta, dim=dim, out=out)
    terms = partials.double()
    exact, magnitude = scaled_reference(terms.sum(dim), terms.abs().sum(dim), c, alpha, beta)
    is_wide = torch.float64 in (partials.dtype, c.dtype, out.dtype)
    assert_rounded(out, exact, magnitude, torch.float64 if is_wide else torch.float32)
    assert_only_view_written(out)


def random_segment_reduce(draw, device):
    op, dtype = draw(st.sampled_from(TYPED_OPS))
    lengths = draw(st.lists(st.sampled_from([0, 0, 1, 2, 8, 9, 33, 600]), max_size=70))
    lengths = torch.tensor(lengths, dtype=torch.long, device=device)
    way = draw(st.sampled_from(["offsets", "ends", "lengths", "segment_ids"]))
    offsets = to_offsets(lengths, draw(st.integers(0, 2)) if way == "offsets" else 0)
    rows = int(offsets[-1]) + (0 if way == "segment_ids" else draw(st.integers(0, 2)))
    starts, ends = offsets[:-1], offsets[1:]
    if way == "ends":
        starts, ends = starts.flip(0) * 7 // 8, ends.flip(0)
    index_dtype = draw(st.sampled_from(INTEGERS))
    given_segments = {
        "offsets": {"offsets": offsets},
        "ends": {"offsets": starts, "ends": ends},
        "lengths": {"lengths": lengths},
        "segment_ids": {"segment_ids": torch.repeat_interleave(lengths)},
    }[way]
    segments = {name: tensor.to(index_dtype) for name, tensor in given_segments.items()}

    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8]), max_size=3))
    dim = draw(st.integers(0, len(shape)))
    x = make_values((rows, *shape), op, dtype, device)
    moved = x.movedim(0, dim)
    if draw(st.booleans()):
        moved, dim = moved.contiguous(), dim - x.dim()
    result = tx.segment_reduce(moved, op, dim=dim, num_segments=len(lengths), **segments)
    assert_reduced(result.movedim(dim, 0), x, op, starts, ends)


def random_gathered_reduce(draw, device):
    op, dtype = draw(st.sampled_from(TYPED_OPS))
    lengths = draw(st.lists(st.sampled_from([0, 0, 1, 2, 8, 9, 33, 200]), max_size=40))
    graph = Graph(
        torch.tensor(lengths, dtype=torch.long),
        draw(st.sampled_from([2, 9, 300])),
        draw(st.sampled_from(WAYS)),
        device,
        draw(st.sampled_from(GIVEN)),
        draw(st.sampled_from(INTEGERS)),
        step=draw(st.integers(1, 2)),
    )
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8]), max_size=3))
    heads = bool(shape) and draw(st.booleans())
    dim = 0 if heads else draw(st.integers(0, len(shape)))
    gradients = dtype.is_floating_point and not op.startswith("arg")
    graph.check(op, dtype, shape, dim, gradients, heads=heads)


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(
    "check", [random_gemm, random_splitk_reduce, random_segment_reduce, random_gathered_reduce]
)
def test_against_fp64(device, check, shard):
    explore(lambda draw: check(draw, device), shard)


@pytest.mark.parametrize("way", ["offsets", "ends", "lengths", "segment_ids"])
def test_arbitrary_indices_are_right_or_refused(way):
    def check(draw):
        extremes = st.sampled_from([-(2**63), -(2**31), 2**31 - 1, 2**32, 2**63 - 1])
        indices = draw(st.lists(st.integers(-1, 7) | extremes, min_size=6, max_size=6))
        indices = torch.tensor(sorted(indices) if draw(st.booleans()) else indices)
        segments = {way: indices} | ({"offsets": indices.flip(0) // 2} if way == "ends" else {})
        count = {"num_segments": 6} if way == "segment_ids" else {}
        x = torch.ones(6, 3, requires_grad=True)
        with (
            pytest.raises(RuntimeError, match="expected")
            if is_bad(segments)
            else contextlib.nullcontext()
        ):
            tx.segment_reduce(x, "max", **segments, **count).sum().backward()

    def is_bad(segments):
        values = segments[way].tolist()
        if way == "lengths":
            return min(values) < 0 or sum(values) > 6
        if way == "ends":
            pairs = zip(segments["offsets"].tolist(), values, strict=True)
            return not all(0 <= start <= end <= 6 for start, end in pairs)
        return values != sorted(values) or values[0] < 0 or values[-1] > 6 - (way == "segment_ids")

    explore(check, 0)
