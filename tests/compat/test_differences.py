"""Where compat differs from torch_scatter and torch.segment_reduce, and when it synchronises."""

import warnings

import pytest
import torch

from tests.helpers.support import FLOATS, HALVES, INF, NAN, no_synchronisation, run_python
from torch_ext import compat


def count_synchronisations(function):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_only_an_unknown_size_synchronises_and_only_once(cuda, reduce):
    src, out = torch.ones(4, 2, device=cuda), torch.zeros(3, 2, device=cuda)
    index, indptr = (torch.tensor(x, device=cuda) for x in ([0, 0, 2, 2], [0, 2, 2, 4]))
    assert count_synchronisations(lambda: compat.segment_coo(src, index, reduce=reduce)) == 1
    assert count_synchronisations(lambda: compat.scatter(src, index, 0, reduce=reduce)) == 1
    assert count_synchronisations(lambda: compat.gather_csr(out, indptr)) == 1
    with no_synchronisation():
        compat.segment_coo(src, index, out, reduce=reduce)
        compat.segment_coo(src, index, dim_size=3, reduce=reduce)
        compat.segment_csr(src, indptr, reduce=reduce)
        compat.segment_reduce(src, reduce, lengths=indptr.diff())
        compat.gather_csr(out, indptr, src)


def test_segment_coo_repeats_its_bits(device):
    src = torch.randn(100_000, 3, device=device)
    index = torch.randint(7, (len(src),), device=device).sort().values
    first = compat.segment_coo(src, index)
    assert all(torch.equal(compat.segment_coo(src, index), first) for _ in range(5))


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_nan_wins_and_an_infinity_is_a_value(device, reduce, sign):
    src = sign * torch.tensor([INF, NAN, 1, -INF, -INF, 2, INF], device=device)
    indptr = torch.tensor([0, 3, 5, 7], device=device)
    expected = src[[1, 3, 6]], indptr.new_tensor([1, 3, 6])
    for form, segments in [("csr", indptr), ("coo", torch.repeat_interleave(indptr.diff()))]:
        actual = getattr(compat, f"segment_{reduce}_{form}")(src, segments)
        torch.testing.assert_close(actual, expected, equal_nan=True)


MALFORMED = {
    "scatter(x.expand(2, 3), indices([[0, 1, 2], [0, 0, 0]]), dim_size=2)": "index",
    "embedding_bag(indices([0, 1]), x[:, None], indices([1]))": "offsets",
    "embedding_bag(indices([0, 3]), x[:, None], indices([0]))": "index",
    "segment_coo(x, indices([1, 0, 1]), dim_size=2)": "segment_ids",
    "segment_csr(x, indices([0, 2, 1]))": "offsets",
    "segment_csr(x, indices([0, 4]))": "offsets",
    "segment_reduce(x, 'sum', lengths=indices([1, 1]))": "lengths",
    "segment_reduce(x, 'sum', lengths=indices([2, 2]), unsafe=True)": "offsets",
    "segment_reduce(x, 'sum', lengths=indices([2, -1]), unsafe=True)": "offsets",
    "gather_coo(x, indices([2, -1]))": "index",
    "gather_coo(x, indices([3, 0]))": "index",
}


@pytest.mark.parametrize("call", MALFORMED)
def test_malformed_segments_raise_on_the_cpu(call):
    with pytest.raises(RuntimeError, match=f"expected .*{MALFORMED[call]}"):
        eval(call, vars(compat) | {"x": torch.ones(3), "indices": torch.tensor})


@pytest.mark.parametrize("call", [*MALFORMED][:7])
def test_malformed_segments_assert_on_the_device(cuda, call):
    # A failed assertion ends the CUDA context, hence a process of its own.
    process = run_python(f"""
        import torch
        from torch_ext.compat import *
        x, indices = torch.ones(3, device="cuda"), lambda values: torch.tensor(values).cuda()
        {call}
        torch.cuda.synchronize()
    """)
    assert "device-side assert" in process.stderr


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64])
def test_the_result_has_the_type_of_src(device, dtype):
    src, indptr = torch.tensor([1, 3, 8], device=device), torch.tensor([0, 2, 3], device=device)
    for reduce, values in {"sum": [4, 8], "mean": [2, 8], "min": [1, 8], "max": [3, 8]}.items():
        result = compat.segment_csr(src.to(dtype), indptr, reduce=reduce)
        assert (result.dtype, result.tolist()) == (dtype, values)


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64])
def test_other_types_are_refused(dtype):
    with pytest.raises(RuntimeError, match=f"got {dtype}"):
        compat.segment_csr(torch.ones(2, dtype=dtype), torch.tensor([0, 2]))


def test_indices_are_refused():
    with pytest.raises(RuntimeError, match="indices is not supported"):
        compat.segment_reduce(torch.ones(2), "sum", indices=torch.tensor([0, 0]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("initial", [None, 0])
def test_16_bit_values_accumulate_in_fp32(device, dtype, initial):
    # Added to 4096, a 1 is lost in either type.
    data = torch.tensor([4096, *[1] * 6, -4096], dtype=dtype, device=device)
    options = {"lengths": torch.tensor([8], device=device), "initial": initial}
    results = [compat.segment_reduce(data, op, **options).item() for op in ("sum", "mean")]
    assert results == [6, 6 / 8]


def test_ties_share_the_gradient_and_rows_left_over_get_none(device):
    data = torch.tensor([5.0, 5, 1, 2, 9], device=device, requires_grad=True)
    lengths = torch.tensor([3, 1], device=device)
    result = compat.segment_reduce(data, "max", lengths=lengths, unsafe=True)
    (slope,) = torch.autograd.grad(-result.square().sum(), data, create_graph=True)
    assert slope.tolist() == [-5, -5, 0, -4, 0]
    assert torch.autograd.grad(slope.sum(), data)[0].tolist() == [-1, -1, 0, -2, 0]
