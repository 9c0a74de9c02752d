"""torch_scatter's scatter functions, against dense formulas in fp64."""

import math
from functools import partial

import pytest
import torch

from tests.helpers.segments import assert_near, poison_free_memory
from tests.helpers.support import FLOATS, HALVES, INF, NAN, assert_rounded, guarded
from torch_ext import compat

REDUCTIONS = ["sum", "mul", "mean", "min", "max"]
FORMS = [*REDUCTIONS, "softmax", "logsumexp", "log_softmax", "std"]
# The shapes of src and index, and dim.
LAYOUTS = [
    ((9,), (9,), -1),
    ((9, 3), (9,), 0),
    ((9, 3), (9, 1), -2),
    ((9, 3), (9, 3), 0),
    ((9, 3), (1,), 0),
    ((2, 9), (9,), -1),
    ((2, 9), (2, 9), 1),
    ((2, 9, 3), (9,), 1),
    ((2, 9, 3), (2, 9), 1),
    ((2, 9, 3), (1, 9, 3), 1),
    ((2, 3, 9), (2, 3), 2),
    ((2, 3, 9, 2), (2, 1, 9, 2), 2),
]
GROUPS = 5


def make_index(shape, device):
    """Leaves group 1 and the last one empty."""
    return torch.tensor([0, 2, 3])[torch.randint(3, shape)].to(device)


def call(form, *args, **kwargs):
    result = getattr(compat, f"scatter_{form}")(*args, **kwargs)
    return result if isinstance(result, tuple) else (result,)


def reference(form, src, index, dim, count):
    """Gives every group all the rows, and masks those of the others."""
    src, dim = src.double(), dim % src.dim()
    index = index[(None,) * dim] if index.dim() == 1 else index
    index = index[(..., *[None] * (src.dim() - index.dim()))].expand_as(src)
    group = torch.arange(count, device=src.device).view(count, *[1] * (src.dim() - dim))
    is_member = index.unsqueeze(dim) == group
    lengths = is_member.sum(dim + 1)

    def members(filler):
        return torch.where(is_member, src.unsqueeze(dim), filler)

    if form in ("sum", "mean"):
        return (members(0).sum(dim + 1) / (lengths.clamp(min=1) if form == "mean" else 1),)
    if form == "mul":
        return (members(1).prod(dim + 1),)
    if form in ("min", "max"):
        values, arg = getattr(members(INF if form == "min" else -INF), form)(dim + 1)
        return values.where(lengths > 0, 0), arg.where(lengths > 0, src.shape[dim])
    if form == "std":
        means = members(0).sum(dim + 1, keepdim=True) / lengths.clamp(min=1).unsqueeze(dim + 1)
        # Its slope at 0 is 0.
        spread = torch.linalg.vector_norm(members(means) - means, dim=dim + 1)
        return (spread / ((lengths - 1).clamp(min=1).double() + 1e-6).sqrt(),)
    totals = members(-1e300).logsumexp(dim + 1).where(lengths > 0, 0)
    logs = src - totals.gather(dim, index)
    return ({"logsumexp": totals, "log_softmax": logs, "softmax": logs.exp()}[form],)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("shape", "index_shape", "dim"), LAYOUTS, ids=str)
def test_values_and_gradients(device, form, shape, index_shape, dim):
    # Whole numbers give ties and zeros.
    src = guarded(shape, torch.float64, device, transposed=True).round_().requires_grad_()
    index = make_index(index_shape, device)
    poison_free_memory(device)
    actual = call(form, src, index, dim, dim_size=GROUPS)
    expected = reference(form, src, index, dim, GROUPS)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected[0])
    torch.testing.assert_close(
        *(torch.autograd.grad(y[0], src, upstream) for y in (actual, expected))
    )
    fewest = reference(form, src, index, dim, int(index.max()) + 1)
    torch.testing.assert_close(call(form, src, index.int(), dim), fewest)


@pytest.mark.parametrize("reduce", [*REDUCTIONS, "add"])
def test_scatter_gives_the_values_of_the_named_form(device, reduce):
    src, index = torch.randn(2, 9, device=device), make_index([9], device)
    assert torch.equal(compat.scatter(src, index, reduce=reduce), call(reduce, src, index)[0])


def test_dim_size_may_be_a_tensor(device):
    index = torch.tensor([2, 0, 2], device=device)
    assert compat.scatter(index, index, dim_size=index.max() + 2).tolist() == [0, 0, 4, 0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floating_types_round_once(device, form, dtype):
    rows = 12 if form == "mul" else 900
    src, index = guarded((rows, 5), dtype, device), make_index([rows], device)
    # Without the default eps, which fp64 would show.
    options = {"eps": 0} if "log" in form else {}
    actual = call(form, src, index, 0, dim_size=GROUPS, **options)[0]
    exact = reference(form, src, index, 0, GROUPS)[0]
    assert actual.dtype == dtype
    if form in ("sum", "mean"):
        magnitude = reference(form, src.abs(), index, 0, GROUPS)[0]
        assert_rounded(actual, exact, magnitude, torch.promote_types(dtype, torch.float32))
    else:
        # An exponential magnifies the rounding of its argument, which reaches 8.
        assert_near(actual, exact, roundings=2 if form == "softmax" else 1)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("index_shape", [(6,), (6, 4)])
def test_integers_keep_their_type_and_a_mean_is_floored(device, reduce, dtype, index_shape):
    src = torch.randint(-2, 3, (6, 4), dtype=dtype, device=device)
    index = make_index(index_shape, device)
    expected = reference(reduce, src, index, 0, GROUPS)[0].floor().to(dtype)
    torch.testing.assert_close(compat.scatter(src, index, 0, None, GROUPS, reduce), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64])
def test_booleans_and_complex_numbers_have_sums(device, dtype):
    values = torch.randn(14, 3, dtype=torch.complex64, device=device)
    src, start = (values if dtype.is_complex else values.real > 0.5).split([9, GROUPS])
    index = make_index([9, 3], device)
    actual = (compat.scatter(src, index, 0, out, GROUPS) for out in (None, start.clone()))
    expected = (x.scatter_add(0, index, src) for x in (torch.zeros_like(start), start))
    torch.testing.assert_close(list(actual), list(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_out_is_the_start(device, dtype):
    src = torch.tensor([2, 1, 3, 6], dtype=dtype, device=device)
    index = torch.tensor([2, 0, 3, 0], device=device)
    expected = {
        "sum": [10, 3, 5, 6],
        "mul": [18, 3, 6, 9],
        "mean": [5, 3, 5, 6],
        "min": [1, 3, 2, 3],
        "max": [6, 3, 3, 3],
    }
    for reduce, values in expected.items():
        out = src.new_full((4, 2), 3)[:, 0]
        assert compat.scatter(src, index, out=out, reduce=reduce) is out
        assert out.tolist() == values
    assert compat.scatter_min(src, index, out=src.new_full((4,), 3))[1].tolist() == [1, 4, 0, 4]


@pytest.mark.parametrize("dtype", HALVES)
def test_the_sum_joins_out_before_it_is_rounded(device, dtype):
    src = torch.tensor([4096, 1], dtype=dtype, device=device)
    index = torch.zeros(2, dtype=torch.long, device=device)
    assert compat.scatter_sum(src, index, out=-src[:1]).item() == 1


@pytest.mark.parametrize("form", [*REDUCTIONS, "logsumexp", "std"])
@pytest.mark.parametrize("index_shape", [(5,), (5, 2)])
def test_out_has_a_gradient_too(device, form, index_shape):
    src, start = (torch.randn(n, 2, dtype=torch.float64, device=device) for n in (5, GROUPS))
    index, start = make_index(index_shape, device), start.abs() if form == "std" else start
    assert torch.autograd.gradcheck(
        lambda src, start: call(form, src, index, 0, start.clone())[0],
        (src.requires_grad_(), start.requires_grad_()),
        fast_mode=True,
    )


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives_and_forward_mode(form):
    src = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    index = make_index([5], "cpu")

    def function(src):
        return call(form, src, index, 0, dim_size=GROUPS)[0]

    assert torch.autograd.gradcheck(function, src, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, src, fast_mode=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "index_shape"), [((0, 3), (0,)), ((0, 3), (0, 3)), ((4, 0), (4, 0))]
)
@pytest.mark.parametrize("dim_size", [None, 2])
def test_no_elements(device, form, shape, index_shape, dim_size):
    src = torch.ones(shape, device=device, requires_grad=True)
    index = torch.zeros(index_shape, dtype=torch.long, device=device)
    values, *arg = call(form, src, index, 0, dim_size=dim_size)
    assert values.shape == (shape if "softmax" in form else (dim_size or 0, shape[1]))
    assert (values == (form == "mul")).all()
    assert not arg or (arg[0] == len(src)).all()
    assert torch.autograd.grad(values.sum(), src)[0].shape == shape


def test_the_index_counts_the_groups_of_rows_without_elements(device):
    index = torch.tensor([2, 0], device=device)
    assert compat.scatter(torch.ones(2, 0, device=device), index, 0).shape == (3, 0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_the_limit_of_an_integer_type_can_win(device, dtype):
    index = torch.tensor([1], device=device)
    for form, limit in [("max", torch.iinfo(dtype).min), ("min", torch.iinfo(dtype).max)]:
        values, arg = call(form, torch.tensor([limit], dtype=dtype, device=device), index)
        assert (values.tolist(), arg.tolist()) == ([0, limit], [1, 0])


def test_special_values(device):
    src = torch.tensor([-INF, 1, NAN, INF, -INF, 1000, 2, -INF], device=device)
    index = torch.tensor([0, 1, 1, 2, 3, 3, 2, 0], device=device)
    check = partial(torch.testing.assert_close, equal_nan=True)
    expected = src.new_tensor([-INF, NAN, INF, 1000]), index.new_tensor([0, 2, 3, 5])
    check(compat.scatter_max(src, index), expected)
    check(compat.scatter_logsumexp(src, index), src.new_tensor([0, NAN, INF, 1000]))
    check(compat.scatter_softmax(src, index)[4:6], src.new_tensor([0, 1]))


def test_logsumexp_with_out_and_eps(device):
    src = torch.tensor([1.0, -INF, 2], device=device)
    index = torch.tensor([0, 2, 0], device=device)
    out = compat.scatter_logsumexp(src, index, out=src.new_full((3,), 3), eps=0.5)
    total = math.log(math.exp(-1) + 1 + math.exp(1) + 0.5) + 2
    torch.testing.assert_close(out, src.new_tensor([total, 3, 3]))


@pytest.mark.parametrize("form", FORMS)
def test_autocast_changes_nothing(device, form):
    src, index = torch.randn(9, 3, device=device).bfloat16(), make_index([9], device)
    with torch.autocast(device, torch.bfloat16):
        actual = call(form, src, index, 0)
    torch.testing.assert_close(actual, call(form, src, index, 0), rtol=0, atol=0)


X, INDEX = torch.ones(3, 2), torch.tensor([0, 1, 0])
REFUSED = [
    ({"reduce": "amax"}, ValueError, "expected reduce to be one of sum, add, mul, mean, min, max"),
    ({"dim": 2}, IndexError, r"expected dim to be a dimension of src, \[3, 2\], got 2"),
    ({"index": INDEX[:2]}, RuntimeError, r"expected index to broadcast .* got shape \[2\]"),
    ({"index": INDEX.view(3, 1, 1)}, RuntimeError, "expected index to broadcast"),
    ({"index": INDEX.float()}, RuntimeError, "expected index to be int32 or int64"),
    ({"index": INDEX.to("meta")}, RuntimeError, "expected index .* on cpu, got .* on meta"),
    ({"index": INDEX - 1}, RuntimeError, "expected .*-1"),
    ({"index": INDEX + 1}, RuntimeError, "expected .*2"),
    ({"index": torch.tensor([[0, 0], [-1, 0], [0, 0]])}, RuntimeError, "expected index from 0"),
    ({"index": torch.tensor([[0, 2]]), "dim": 1, "src": X[:2]}, RuntimeError, "expected .*2"),
    ({"index": torch.tensor([[0, 2], [0, 0]]), "dim": 1, "src": X[:2]}, RuntimeError, "index from"),
    ({"dim_size": -1}, RuntimeError, "expected dim_size not to be negative, got -1"),
    ({"dim_size": 3}, RuntimeError, r"expected out of shape \[3, 2\]"),
    ({"src": X.double()}, RuntimeError, "expected out of .* torch.float64"),
    ({"src": torch.ones(3, 1)}, RuntimeError, r"expected out of shape \[2, 1\]"),
]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("change", "error", "message"), REFUSED)
def test_a_bad_call_leaves_out_alone(reduce, change, error, message):
    out = torch.full((2, 2), 7.0)
    with pytest.raises(error, match=message):
        compat.scatter(
            **{"src": X, "index": INDEX, "dim": 0, "out": out, "reduce": reduce} | change
        )
    assert (out == 7).all()


def test_other_refusals():
    for form in ("softmax", "logsumexp", "log_softmax"):
        with pytest.raises(ValueError, match=r"expected a floating src, got torch\.int64"):
            call(form, INDEX, INDEX)
    for form in ("logsumexp", "log_softmax"):
        with pytest.raises(ValueError, match=f"{form}: expected eps not to be negative"):
            call(form, X, INDEX, 0, eps=-1)
    for dtype in (torch.bool, torch.complex64):
        with pytest.raises(RuntimeError, match=f"got {dtype}"):
            compat.scatter_max(X.to(dtype), INDEX, 0)
