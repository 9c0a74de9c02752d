"""splitk_reduce against fp64."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torch_ext as tx
from tests.helpers.support import (
    FLOATS,
    NAN,
    assert_only_view_written,
    assert_rounded,
    capture,
    guarded,
    poisoned,
    scaled_reference,
)


def check(partials, c=None, *, alpha=1, beta=1, dim=0, out=None, out_dtype=None):
    wide = partials.double()
    exact, magnitude = scaled_reference(wide.sum(dim), wide.abs().sum(dim), c, alpha, beta)
    if out is None:
        out = poisoned(exact.shape, out_dtype or partials.dtype, partials.device)
    tx.splitk_reduce(partials, c, alpha=alpha, beta=beta, dim=dim, out=out)
    assert_rounded(out, exact, magnitude, torch.promote_types(partials.dtype, torch.float32))
    assert_only_view_written(out)
    return out


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize(
    "shape", [(0, 3, 8), (1, 5, 7), (3, 300, 520), (77, 9, 40), (5001, 2, 27), (30000, 1, 1)]
)
def test_splits_and_sizes(device, dtype, aligned, shape):
    check(
        guarded(shape, dtype, device, aligned=aligned),
        guarded(shape[1:], dtype, device),
        alpha=0.5,
        beta=-2,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("splits", [0, 3, 7, 50, 100])
@pytest.mark.parametrize("length", [1, 31, 130, 1024, 2999])
def test_the_bits_of_a_flat_result_do_not_depend_on_alignment(device, dtype, splits, length):
    partials, c = (guarded(shape, dtype, device) for shape in [(splits, length), (length,)])
    moved = guarded(partials.shape, dtype, device, aligned=False).copy_(partials)
    assert torch.equal(*(check(x, c, alpha=0.5, beta=-2) for x in (partials, moved)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("c_dtype", FLOATS)
@pytest.mark.parametrize("out_dtype", FLOATS)
def test_any_floating_types(device, dtype, c_dtype, out_dtype):
    alpha, beta = torch.tensor([0.25, 3.0], dtype=c_dtype, device=device)
    partials, c = guarded((5, 6, 27), dtype, device), guarded((27,), c_dtype, device)
    check(partials, c, alpha=alpha, beta=beta, out_dtype=out_dtype)


@pytest.mark.parametrize("dim", [0, 1, 3, -1])
def test_batch_dimensions_and_strides(device, dim):
    partials = guarded((2, 3, 4, 2, 3, 5, 8), torch.float32, device).permute(4, 0, 2, 1, 3, 5, 6)
    check(partials, dim=dim)
    check(partials[:1].expand(3, *partials.shape[1:]), dim=dim)
    check(guarded((9,), torch.float32, device))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_term_scaled_by_zero_is_left_out(device, as_tensor):
    zero = torch.zeros((), device=device) if as_tensor else 0
    partials, c = (guarded(shape, torch.float32, device) for shape in [(3, 4, 8), (4, 8)])
    check(partials, torch.full_like(c, NAN), beta=zero)
    check(partials.fill_(NAN), c, alpha=zero)


def test_accumulation_in_place(device):
    total = guarded((40, 24), torch.float32, device)
    check(guarded((6, 40, 24), torch.bfloat16, device), total, out=total)


@pytest.mark.parametrize("dim", [0, -2])
@pytest.mark.parametrize("factor", [0.0, 1.5])
def test_gradcheck(device, dim, factor):
    def function(partials, c, alpha, beta):
        return torch.ops.torch_ext.splitk_reduce(partials, c, alpha=alpha, beta=beta, dim=dim)

    inputs = [torch.randn(3, 2, 4), torch.randn(4), torch.tensor(factor), torch.tensor([factor])]
    inputs = [x.to(device, torch.float64).requires_grad_() for x in inputs]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 2}, r"expected dim in \[-2, 1\] for partials of shape \[3, 4\], got 2"),
        ({"partials": torch.ones(())}, "expected partials to have at least 1 dimension"),
        (
            {"partials": torch.ones(3, 4).int()},
            "expected partials to be float16, .* got torch.int32",
        ),
        ({"c": torch.ones(3)}, r"expected c to broadcast to .* \[4\], got \[3\]"),
        ({"out": torch.ones(4).long()}, "expected out to be float16, .* got torch.int64"),
    ],
)
def test_bad_argument(changes, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        tx.splitk_reduce(**{"partials": torch.ones(3, 4)} | changes)


def test_out_overlapping_the_partials(device):
    partials = torch.ones(3, 4, device=device)
    with pytest.raises(RuntimeError, match="expected out to share no memory with partials"):
        tx.splitk_reduce(partials, out=partials[0])
    assert (partials == 1).all()


def test_a_graph_follows_a_changed_alpha(cuda):
    partials, alpha = torch.randn(5000, 3, 16, device=cuda), torch.ones((), device=cuda)
    graph, result = capture(lambda: tx.splitk_reduce(partials, alpha=alpha))
    alpha.fill_(-3)
    graph.replay()
    assert torch.equal(result, tx.splitk_reduce(partials, alpha=-3))


def test_the_gradients_of_one_slice_and_of_c_accumulate_apart(device):
    partials, c = (torch.zeros(s, device=device, requires_grad=True) for s in [(1, 3), (3,)])
    for _ in range(2):
        tx.splitk_reduce(partials, c).backward(torch.ones(3, device=device))
    assert partials.grad.tolist() == [c.grad.tolist()] == [[2, 2, 2]]
