"""The signatures and conventions of torch.segment_reduce and torch_scatter."""

import itertools

import pytest
import torch

from torch_ext import compat

SCATTER_OPS = ["sum", "add", "mean", "min", "max"]


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "min", "max"])
@pytest.mark.parametrize("initial", [None, 0.5])
@pytest.mark.parametrize("way", ["lengths", "offsets"])
@pytest.mark.parametrize("lengths", [[2, 0, 4], [[2, 0, 4], [1, 5, 0]]])
def test_segment_reduce_matches_torch(device, reduce, initial, way, lengths):
    lengths = torch.tensor(lengths, device=device)
    data = torch.randn(*lengths.shape[:-1], 6, 3, dtype=torch.float64, device=device)
    indices = lengths if way == "lengths" else torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    options = {way: indices, "axis": lengths.dim() - 1, "initial": initial}
    expected = torch.segment_reduce(data, reduce, **options, unsafe=True)
    torch.testing.assert_close(
        compat.segment_reduce(data, reduce, **options), expected, equal_nan=True
    )


def test_segment_reduce_refuses_what_torch_refuses():
    data = torch.ones(2, 4)
    with pytest.raises(RuntimeError, match="expected lengths to add up to"):
        compat.segment_reduce(data, "sum", lengths=torch.tensor([1]))
    with pytest.raises(RuntimeError, match="expected axis to be the last dimension"):
        compat.segment_reduce(data, "sum", lengths=torch.tensor([4]), axis=1)
    with pytest.raises(ValueError, match="expected reduce to be one of"):
        compat.segment_reduce(data, "argmax", lengths=torch.tensor([2]))


def by_loops(src, indptr, reduce):
    """Values and arg rows for src of [batch, rows, width] and indptr of [batch, S + 1]."""
    values = src.new_zeros(len(src), indptr.shape[1] - 1, src.shape[2])
    args = torch.full_like(values, src.shape[1], dtype=torch.long)
    for b, bounds in enumerate(indptr.expand(len(src), -1).tolist()):
        for s, (begin, end) in enumerate(itertools.pairwise(bounds)):
            rows = src[b, begin:end]
            if end > begin and reduce in ("min", "max"):
                values[b, s], position = getattr(rows.cpu(), reduce)(0)
                args[b, s] = begin + position
            elif end > begin:
                values[b, s] = rows.sum(0).double() / (len(rows) if reduce == "mean" else 1)
    return values, args


def to_index(indptr):
    return torch.stack([torch.repeat_interleave(row.diff()) for row in indptr])


@pytest.mark.parametrize("reduce", SCATTER_OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("indptr", [[[0, 2, 2, 7, 7]], [[0, 2, 2, 7, 7], [0, 0, 1, 4, 7]]])
def test_csr_and_coo(device, reduce, dtype, indptr):
    src = torch.randint(-3, 4, (2, 7, 3), dtype=dtype, device=device)
    indptr = torch.tensor(indptr, device=device)
    index = to_index(indptr)
    values, args = by_loops(src, indptr, reduce)
    expected = (values, args) if reduce in ("min", "max") else values
    torch.testing.assert_close(getattr(compat, f"segment_{reduce}_csr")(src, indptr), expected)
    torch.testing.assert_close(
        getattr(compat, f"segment_{reduce}_coo")(src, index, None, 4), expected
    )
    out = torch.full_like(values, 9)
    assert compat.segment_csr(src, indptr, out, reduce) is out
    torch.testing.assert_close(out, values)
    fewest = compat.segment_coo(src, index, reduce=reduce)
    torch.testing.assert_close(fewest, values[:, : index.max() + 1])


def test_coo_starts_from_out(device):
    src, index = torch.tensor([1.0, 5, 2], device=device), torch.tensor([0, 0, 2], device=device)
    expected = {"sum": [9, 3, 5], "mean": [4.5, 3, 5], "min": [1, 3, 2], "max": [5, 3, 3]}
    for reduce, values in expected.items():
        assert (
            compat.segment_coo(src, index, src.new_full((3,), 3), reduce=reduce).tolist() == values
        )
    assert compat.segment_max_coo(src, index, src.new_full((3,), 3))[1].tolist() == [1, 3, 3]


def test_the_first_tie_gets_the_gradient(device):
    src = torch.tensor([5.0, 5, 1, 1], device=device, requires_grad=True)
    compat.segment_csr(
        src, torch.tensor([0, 2, 4, 4], device=device), reduce="max"
    ).sum().backward()
    assert src.grad.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("indptr", [[[0, 2, 2, 7]], [[0, 2, 2, 7], [0, 0, 1, 7]]])
def test_gather(device, indptr):
    src = torch.randn(2, 3, 2, dtype=torch.float64, device=device, requires_grad=True)
    indptr = torch.tensor(indptr, device=device)
    index = to_index(indptr)
    expected = src.gather(1, index[..., None].expand(2, 7, 2))
    assert torch.equal(compat.gather_csr(src, indptr), expected)
    assert torch.equal(compat.gather_coo(src, index), expected)
    assert torch.autograd.gradcheck(compat.gather_csr, (src, indptr))
    out = compat.gather_csr(src, indptr + 1, src.new_full((2, 9, 2), 4))
    assert torch.equal(out, torch.nn.functional.pad(expected, (0, 0, 1, 1), value=4))


@pytest.mark.parametrize("reduce", SCATTER_OPS)
def test_no_rows(device, reduce):
    src = torch.ones(0, 3, device=device, requires_grad=True)
    nothing = torch.zeros(0, dtype=torch.long, device=device)
    assert compat.segment_csr(src, nothing, reduce=reduce).shape == (0, 3)
    assert compat.segment_coo(src, nothing, reduce=reduce).shape == (0, 3)
    result = compat.segment_coo(src, nothing, dim_size=2, reduce=reduce)
    assert result.requires_grad
    assert torch.equal(result, src.new_zeros(2, 3))


def test_a_segment_may_not_reach_into_the_next_batch():
    src = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="expected offsets from 0"):
        compat.segment_csr(src, torch.tensor([[0, 4], [1, 3]]))
    with pytest.raises(RuntimeError, match="segment_ids"):
        compat.segment_coo(src, torch.tensor([[0, 1, 2], [0, 1, 1]]), dim_size=2)


def test_a_wrong_out_is_left_alone():
    out = torch.zeros(2, 1)
    with pytest.raises(RuntimeError, match=r"expected out of shape \[2, 3\]"):
        compat.segment_coo(torch.ones(2, 3), torch.tensor([0, 1]), out)
    assert not out.any()


@pytest.mark.parametrize("index", [[2, 0, 1], [1, 1, 0, 2, 1], [[2, 0, 2, 2], [1, 1, 0, 1]]])
def test_gather_coo_takes_an_index_in_any_order(device, index):
    index = torch.tensor(index, device=device)
    src = torch.randn(*index.shape[:-1], 3, 5, dtype=torch.float64, device=device)
    src.requires_grad_()
    results = [compat.gather_coo(src, index), src.take_along_dim(index[..., None], -2)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y, src, y.cos()) for y in results))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integers(device, dtype):
    src = torch.tensor([5, 100, 100, 100, 7], dtype=dtype, device=device)
    index = torch.tensor([0, 2, 2, 2, 2], device=device)
    for reduce in ("sum", "mean", "min", "max"):
        expected = compat.segment_coo(src.long(), index, reduce=reduce).to(dtype)
        torch.testing.assert_close(compat.segment_coo(src, index, reduce=reduce), expected)
    torch.testing.assert_close(compat.gather_coo(src, index), src[index])
