"""Reductions along inner dimensions, over views, and among mostly empty segments."""

import pytest
import torch

import torch_ext as tx
from benchmarks.harness.timing import peak_bytes_of
from tests.helpers.segments import (
    DIFFERENTIABLE_OPS,
    TYPED_OPS,
    assert_near,
    assert_reduced,
    make_values,
    poison_free_memory,
    reference,
)
from tests.helpers.support import FLOATS, NAN, assert_rounded, no_synchronisation

# (strands, rows, width, offsets). Some rows lie in no segment.
STRANDS = [
    (5000, 16, 1, [0, 8, 16]),
    (700, 45, 3, [2, 2, 3, 40, 44]),
    (33, 2000, 1, [0, 1999]),
    (40, 3, 40, [0, 0, 1, 1, 1, 3]),
]
VIEWS = {
    "columns": lambda x: x[..., :16],
    "odd columns": lambda x: x[..., 1:14],
    "one column": lambda x: x[..., 5],
    "every other row": lambda x: x[:, ::2],
    "every other column": lambda x: x[..., ::2],
    "permuted": lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "transposed": lambda x: x.mT.contiguous().mT[:, 4:],
    "transposed columns": lambda x: x.mT.contiguous().mT[..., 1:],
    "expanded": lambda x: x[..., :1].expand_as(x),
}


def view_among_nan(name, op, dtype, device):
    whole = make_values((3, 900, 24), op, dtype, device)
    values = VIEWS[name](whole).clone()
    x = VIEWS[name](whole.fill_(NAN if dtype.is_floating_point else 1 << 30))
    (x[..., :1] if name == "expanded" else x).copy_(
        values[..., :1] if name == "expanded" else values
    )
    return x


@pytest.mark.parametrize(("op", "dtype"), TYPED_OPS)
def test_short_strands(device, op, dtype):
    for *shape, bounds in STRANDS:
        x, offsets = make_values(shape, op, dtype, device), torch.tensor(bounds, device=device)
        starts, ends = offsets[:-1], offsets[1:]
        for first, ways in [
            (starts, {"offsets": offsets}),
            (starts // 2, {"offsets": starts // 2, "ends": ends}),
        ]:
            poison_free_memory(device)
            result = tx.segment_reduce(x, op, dim=1, **ways)
            assert_reduced(result.transpose(0, 1), x.transpose(0, 1), op, first, ends)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
def test_gradients_of_short_strands(device, dtype, op):
    for *shape, bounds in STRANDS:
        x = make_values(shape, op, dtype, device).detach().requires_grad_()
        wide = x.detach().double().requires_grad_()
        offsets = torch.tensor(bounds, device=device)
        poison_free_memory(device)
        result = tx.segment_reduce(x, op, offsets=offsets, dim=1)
        exact = reference(wide.transpose(0, 1), op, offsets[:-1], offsets[1:]).transpose(0, 1)
        upstream = torch.randn_like(result)
        (found,), (wanted,) = (
            torch.autograd.grad(y, leaf, upstream.to(y.dtype))
            for y, leaf in [(result, x), (exact, wide)]
        )
        # That of prod has a rounding for each row.
        eps = max(
            torch.finfo(dtype).eps,
            shape[1] * torch.finfo(torch.promote_types(dtype, torch.float32)).eps,
        )
        assert (found - wanted).norm() <= eps * wanted.norm()
        assert not found[:, : bounds[0]].any() and not found[:, bounds[-1] :].any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_short_strands(device, dtype):
    for *shape, bounds in STRANDS:

        def sums(values, bounds=bounds):
            parts = values.tensor_split(bounds, 1)
            return torch.cat([part.sum(1, keepdim=True).expand_as(part) for part in parts], 1)

        x = make_values(shape, "softmax", dtype, device).requires_grad_()
        poison_free_memory(device)
        result = tx.segment_softmax(x, offsets=torch.tensor(bounds, device=device), dim=1)
        # PyTorch's own fp64 softmax is hundreds of ulps off for a long inner dimension.
        weights = x.detach().double().exp()
        exact = weights / sums(weights)
        exact[:, : bounds[0]] = exact[:, bounds[-1] :] = 0
        assert_near(result, exact, roundings=4)
        upstream = torch.randn_like(result)
        p, g = result.detach().double(), upstream.double()
        # The difference cancels, so its error is relative to the terms.
        assert_rounded(
            torch.autograd.grad(result, x, upstream)[0],
            p * (g - sums(p * g)),
            p * (g.abs() + sums(p * g.abs())),
            torch.promote_types(dtype, torch.float32),
        )


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("sum", torch.bfloat16),
        ("max", torch.float32),
        ("argmin", torch.float32),
        ("sum", torch.int32),
        ("logsumexp", torch.float64),
    ],
)
def test_views(device, name, op, dtype):
    x = view_among_nan(name, op, dtype, device)
    offsets = torch.tensor([1, 1, 5, 300, 449], device=device)
    result = tx.segment_reduce(x, op, offsets=offsets, dim=1)
    assert result.is_contiguous()
    assert_reduced(result.transpose(0, 1), x.transpose(0, 1), op, offsets[:-1], offsets[1:])
    everything = torch.tensor([[0], [x.numel()]], device=device)
    assert_reduced(tx.reduce(x, op)[None], x.flatten(), op, *everything)


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_not_copied(cuda, name):
    x = VIEWS[name](torch.randn(3, 200_000, 24, device=cuda))
    offsets = torch.tensor([0, 500, 100_000], device=cuda)
    assert peak_bytes_of(lambda: tx.reduce(x)) < x.nbytes / 4
    # In these, the dimensions on one side of `dim` do not merge, or those after it have gaps.
    if name not in ("every other column", "transposed columns", "expanded"):
        assert peak_bytes_of(lambda: tx.segment_reduce(x, offsets=offsets, dim=1)) < x.nbytes / 2


def clumps(count, device):
    ids = torch.cat([torch.randint(5, 40, (100,)), torch.randint(count - 3000, count - 9, (200,))])
    return ids.sort().values.to(device)


@pytest.mark.parametrize("count", [5000, 1 << 19])
@pytest.mark.parametrize(("op", "dtype"), [each for each in TYPED_OPS if each[1].itemsize == 4])
def test_long_runs_of_empty_segments(device, count, op, dtype):
    ids, x = clumps(count, device), make_values((300, 2), op, dtype, device)
    offsets = torch.searchsorted(ids, torch.arange(count + 1, device=device))
    poison_free_memory(device)
    result = tx.segment_reduce(x, op, segment_ids=ids, num_segments=count)
    assert_reduced(result, x, op, offsets[:-1], offsets[1:])


@pytest.mark.parametrize(("op", "dtype"), TYPED_OPS)
@pytest.mark.parametrize("width", [1, 3, 45])
def test_runs_of_every_length_among_empty_segments(device, op, dtype, width):
    lengths = torch.zeros(5001, dtype=torch.long)
    lengths[torch.randperm(len(lengths))[:30]] = torch.tensor(
        [*range(1, 25), 63, 64, 65, 72, 73, 2500]
    )
    ids = torch.repeat_interleave(lengths).to(device)
    x = make_values((2, len(ids), width), op, dtype, device)
    ends = lengths.cumsum(0).to(device)
    poison_free_memory(device)
    result = tx.segment_reduce(x, op, segment_ids=ids, num_segments=len(lengths), dim=1)
    assert_reduced(result.transpose(0, 1), x.transpose(0, 1), op, ends - lengths.to(device), ends)


@pytest.mark.parametrize("op", DIFFERENTIABLE_OPS)
def test_gradients_among_empty_segments(device, op):
    ids = torch.tensor([1, 1, 1, 4, 7, 7], device=device)
    x = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)

    def reduce(x):
        return tx.segment_reduce(x, op, segment_ids=ids, num_segments=9, empty_value=0)

    assert torch.autograd.gradcheck(reduce, x, check_forward_ad=True)
    assert torch.equal(reduce(x), reduce(x.detach()))
    torch.library.opcheck(
        torch.ops.torch_ext._sparse_reduce.default, (x, op, ids, 9, 0, None, 0, None, False)
    )


@pytest.mark.parametrize("unsafe", [False, True])
@pytest.mark.parametrize("count", [1, 31, 32, 700])
@pytest.mark.parametrize("op", ["sum", "max", "prod"])
def test_batched_lengths(device, op, count, unsafe):
    rows = 300
    cuts = torch.randint(rows + 1, (5, count), device=device).sort().values
    if not unsafe:
        cuts[:, -1] = rows
    lengths = cuts.diff(prepend=torch.zeros_like(cuts[:, :1])).int()
    x = make_values((5, rows, 3), op, torch.float32, device)
    poison_free_memory(device)
    result = tx.compat.segment_reduce(x, op, lengths=lengths, axis=1, unsafe=unsafe)
    for batch in range(5):
        assert_reduced(result[batch], x[batch], op, cuts[batch] - lengths[batch], cuts[batch])
    offsets = torch.nn.functional.pad(cuts, (1, 0))
    assert_reduced(
        tx.compat.segment_reduce(x, op, offsets=offsets, axis=1)[4],
        x[4],
        op,
        offsets[4, :-1],
        cuts[4],
    )


def test_batched_lengths_must_add_up_in_each_batch():
    with pytest.raises(RuntimeError, match="add up to the number of rows, 4, got 3 in batch 0"):
        tx.compat.segment_reduce(
            torch.ones(2, 4), "sum", lengths=torch.tensor([[1, 2], [2, 3]]), axis=1
        )


@pytest.mark.parametrize(
    "ids", [[], [0], [0, 0, 1, 2], [0, 1, 1, (1 << 19) - 1], [(1 << 19) - 1] * 3]
)
def test_mostly_empty_segments_keep_their_value_and_give_gradients(device, ids):
    count, ids = 1 << 19, torch.tensor(ids, dtype=torch.int32, device=device)
    x = torch.randn(2, len(ids), dtype=torch.float16, device=device, requires_grad=True)
    result = tx.segment_reduce(x, segment_ids=ids, num_segments=count, dim=-1, empty_value=-1e9)
    wanted = torch.full_like(result, -torch.inf).double().index_fill(1, ids.long(), 0)
    torch.testing.assert_close(result, wanted.index_add(1, ids, x.double()).half())
    upstream = torch.randn_like(result)
    wanted = upstream[:, ids]
    ids.zero_()
    assert torch.equal(torch.autograd.grad(result, x, upstream)[0], wanted)


def test_a_long_run_among_empty_segments_is_summed_in_parts(device):
    rows = 1 << 18
    x, ids = (
        torch.full((rows, 8), 0.1, device=device),
        torch.ones(rows, dtype=torch.int32, device=device),
    )
    result = tx.segment_reduce(x, segment_ids=ids, num_segments=8 * rows + 1)
    torch.testing.assert_close(result[1].double(), x.double().sum(0), rtol=1e-5, atol=0)


def test_mostly_empty_segments_under_compile_and_export(device, fresh_compiler):
    class Sums(torch.nn.Module):
        def forward(self, x, ids):
            return tx.segment_reduce(x, segment_ids=ids, num_segments=1 << 19)

    inputs = torch.randn(300, device=device).mul(64).round(), clumps(1 << 19, device)
    wanted = Sums()(*inputs)
    assert torch.equal(torch.compile(Sums(), backend="aot_eager", fullgraph=True)(*inputs), wanted)
    assert torch.equal(
        torch.export.export(Sums(), inputs).run_decompositions().module()(*inputs), wanted
    )
    tangent = torch.func.jvp(lambda x: Sums()(x, inputs[1]), inputs[:1], inputs[:1])[1]
    assert torch.equal(tangent, wanted)


def test_mostly_empty_segments_take_no_offsets(cuda):
    x, ids = torch.randn(300, device=cuda), clumps(1 << 22, cuda)
    with no_synchronisation():
        peak = peak_bytes_of(lambda: tx.segment_reduce(x, segment_ids=ids, num_segments=1 << 22))
    assert peak < 17 << 20


def test_unsorted_ids_among_mostly_empty_segments_are_refused():
    with pytest.raises(RuntimeError, match="segment_ids"):
        tx.segment_reduce(torch.ones(2), segment_ids=torch.tensor([3, 1]), num_segments=1 << 19)


@pytest.mark.parametrize("count", [1, 33, 8192, 8193])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("in_order", [False, True])
def test_few_and_many_segments_with_ends(device, count, index_dtype, in_order):
    starts = torch.randint(3000, (count,), device=device)
    if in_order:
        starts = starts.sort().values
    ends = starts + torch.randint(9, (count,), device=device)
    ends[count // 2] = 3005
    x = make_values((3010, 3), "max", torch.float32, device).round().requires_grad_()
    poison_free_memory(device)
    result = tx.segment_reduce(x, offsets=starts.to(index_dtype), ends=ends.to(index_dtype))
    exact = reference(x, "sum", starts, ends)
    assert torch.equal(result.double(), exact)
    upstream = torch.randint_like(result, 9)
    found, wanted = (torch.autograd.grad(y, x, upstream.to(y.dtype)) for y in (result, exact))
    assert torch.equal(*found, *wanted)
