"""compat.grouped_mm against PyTorch's, and PyTorch's under our backend."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import torch_ext as tx
from tests.helpers.lowering import assert_near, folds, lower, skip_unless_fusing
from tests.helpers.support import leaves, no_synchronisation
from torch_ext._ops.plan import forced

# PyTorch's needs sizes and groups of whole 16 bytes, and leaves what is past the groups unwritten.
SHAPES = {
    "2d3d": [(48, 16), (3, 16, 24)],
    "2d2d": [(16, 48), (48, 24)],
    "3d2d": [(3, 24, 16), (16, 48)],
    "3d3d": [(3, 8, 16), (3, 16, 24)],
}
each_rank = pytest.mark.parametrize("ranks", SHAPES)


def make_inputs(ranks, device):
    """Small integers, whose products are exact however they are added."""
    a, b = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in SHAPES[ranks])
    ends = None if ranks == "3d3d" else torch.tensor([8, 32, 48], dtype=torch.int32, device=device)
    return a, b, ends


def both_passes(function, a, b, ends):
    operands = [x.detach().requires_grad_() for x in (a, b)]
    y = function(*operands, offs=ends)
    return y, *torch.autograd.grad(y, operands, y.detach().sign().contiguous())


def stock_results(a, b, ends):
    return both_passes(F.grouped_mm, a.cpu(), b.cpu(), ends if ends is None else ends.cpu())


def test_the_signature_is_pytorchs():
    ours, stock = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (tx.compat.grouped_mm, F.grouped_mm)
    )
    assert ours == stock


@each_rank
def test_results_and_gradients_are_pytorchs(device, ranks):
    inputs = make_inputs(ranks, device)
    results = both_passes(tx.compat.grouped_mm, *inputs)
    assert results[0].is_contiguous()
    torch.testing.assert_close(results, stock_results(*inputs), rtol=0, atol=0, check_device=False)


@each_rank
def test_it_does_not_synchronise(hopper, ranks):
    inputs = make_inputs(ranks, hopper)
    with no_synchronisation():
        both_passes(tx.compat.grouped_mm, *inputs)


@each_rank
def test_out_dtype_and_autocast(device, ranks):
    a, b, ends = make_inputs(ranks, device)
    with torch.autocast(device, torch.bfloat16):
        expected = tx.compat.grouped_mm(a.float(), b.float(), offs=ends)
    result = tx.compat.grouped_mm(a, b, offs=ends, out_dtype=torch.float32)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@each_rank
def test_it_compiles_whole(device, fresh_compiler, ranks):
    inputs = make_inputs(ranks, device)
    function = tx.compat.grouped_mm
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(*(both_passes(f, *inputs) for f in (compiled, function)))


def test_odd_sizes_and_rows_past_the_last_group(device):
    a, b = leaves([(7, 3), (3, 3, 5)], device)
    y = tx.compat.grouped_mm(a, b, offs=torch.tensor([1, 1, 4], device=device))
    assert_near([y], [torch.cat([a[:1] @ b[0], a[1:4] @ b[2], a.new_zeros(3, 5)])], 1e-14)
    assert (torch.autograd.grad(y.sum(), a)[0][4:] == 0).all()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4,), (4, 4)], {}, r"mat_a of shape .* got shapes \[4\] and \[4, 4\]"),
        ([(4, 5), (4, 4)], {}, r"mat_a of shape .* got shapes \[4, 5\] and \[4, 4\]"),
        ([(4, 4), (2, 4, 4)], {"offs": None}, "offs to be int32 or int64 .* got None"),
        ([(4, 4), (4, 4)], {"offs": torch.ones(2)}, "offs to be int32 .* got torch.float32"),
        ([(3, 4, 4), (4, 4)], {}, "offs to have an end for each of the 3 groups, got 2"),
        ([(2, 4, 4), (2, 4, 4)], {}, "offs to be None"),
        ([(1, 4, 4), (2, 4, 4)], {"offs": None}, "mat_a and mat_b to have as many groups"),
        ([(4, 4), (2, 4, 4)], {"bias": torch.ones(4)}, "bias to be None"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(ValueError, match=f"grouped_mm: expected {message}"):
        tx.compat.grouped_mm(*map(torch.ones, shapes), **{"offs": torch.tensor([1, 4])} | options)


def stock(a, b, offs):
    return F.grouped_mm(a, b, offs=offs)


@each_rank
def test_the_pass_lowers_pytorchs(device, ranks):
    skip_unless_fusing(device)
    inputs = make_inputs(ranks, device)
    lowered, folded = lower(stock, inputs, "symbolic")
    assert folded[0] == "[]"
    assert torch.equal(lowered(*inputs).cpu(), stock_results(*inputs)[0])


def test_the_backend_lowers_all_three_products(device, fresh_compiler):
    skip_unless_fusing(device)
    inputs = make_inputs("2d3d", device)
    # The C++ compiler would take long over the kernel that pads the offsets.
    options = {"fallback_by_default": device == "cpu"}
    compiled = torch.compile(stock, backend="torch_ext", fullgraph=True, options=options)
    with folds() as folded:
        results = both_passes(compiled, *inputs)
    assert folded == ["[]"] * 3
    torch.testing.assert_close(results, stock_results(*inputs), rtol=0, atol=0, check_device=False)


def test_the_pass_leaves_operands_of_different_lengths(device):
    a, b, ends = make_inputs("2d2d", device)
    assert lower(stock, (a, b.repeat(2, 1), ends))[1] == [None]


def test_the_pass_leaves_pytorchs_on_other_gpus(cuda):
    with forced(cublas=True):
        assert lower(stock, make_inputs("2d3d", cuda))[1] == [None]
