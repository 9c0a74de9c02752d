"""The gradients of grouped_gemm, under autocast and torch.func too."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.groups import FORMS, SIZES, assert_grouped, problem, reference, separate_products
from tests.helpers.support import ACTIVATIONS, FLOATS, LAYOUTS, assert_as_accurate, leaves

each_form = pytest.mark.parametrize("form", FORMS)
NAMES = ["a", "b", "c", "bias", "alpha", "beta"]


def ours(offsets, activation=None):
    def function(a, b, c, bias, alpha, beta):
        epilogue = {"alpha": alpha, "beta": beta, "bias": bias, "activation": activation}
        return tx.grouped_gemm(a, b, c, offsets=offsets, **epilogue)

    return function


def stock(offsets, activation=None):
    def function(a, b, c, bias, alpha, beta):
        product, biases = separate_products(a, b, offsets, bias)
        total = alpha * product + beta * c + biases
        return ACTIVATIONS[activation](total) if activation else total

    return function


def small(form, device):
    shapes = [(6, 3), (3, 3, 2), (6, 2)] if form == "rows" else [(2, 6), (6, 2), (3, 2, 2)]
    return leaves([*shapes, (3, 2), (), (1,)], device), torch.tensor([1, 2, 2, 5], device=device)


def spoiled(form, dtype, device, layout="nt"):
    """All six inputs, with NaN outside the groups, and the problem."""
    inputs = problem(form, SIZES, 40, 75, dtype, device, layout)
    factors = (torch.tensor(x, dtype=dtype, device=device) for x in (0.125, -0.5))
    return [inputs.a, inputs.b, inputs.c(), inputs.bias(), *factors], inputs


def gradients(function, tensors, upstream, names=NAMES):
    inputs = {n: x.detach().requires_grad_(n in names) for n, x in zip(NAMES, tensors, strict=True)}
    grads = torch.autograd.grad(function(**inputs), [inputs[n] for n in names], upstream)
    return dict(zip(names, grads, strict=True))


@each_form
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_gradcheck(device, form, activation):
    inputs, offsets = small(form, device)
    function = ours(offsets, activation)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each_form
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_operands_gradients_are_rounded_once(device, form, dtype, layout):
    a, b, offsets = inputs = problem(form, SIZES, 40, 75, dtype, device, layout)
    upstream = inputs.spoil(inputs.c())
    x, y = a.detach().requires_grad_(), b.detach().requires_grad_()
    result = tx.grouped_gemm(x, y, offsets=offsets, alpha=0.5)
    of_a, of_b = torch.autograd.grad(result, (x, y), upstream)
    if form == "rows":
        assert_grouped(of_a, reference(upstream, b.mT, offsets, alpha=0.5), dtype)
    else:
        assert_grouped(of_a.mT, reference(b, upstream.mT, offsets, alpha=0.5), dtype)
    assert_grouped(of_b, reference(a.mT, upstream, offsets, alpha=0.5), dtype)


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_addends_gradients_are_as_accurate_as_stock(gemm_device, form, dtype, activation):
    tensors, inputs = spoiled(form, dtype, gemm_device)
    upstream, names = inputs.c(), NAMES[:4]
    found, rounded = (
        gradients(f(inputs.offsets, activation), tensors, upstream, names) for f in (ours, stock)
    )
    wide = [x.double() for x in tensors]
    exact = gradients(stock(inputs.offsets, activation), wide, upstream.double(), names)
    assert_as_accurate(found, rounded, exact, dtype)


@each_form
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("names", ["a b bias alpha", "a alpha", "alpha", "bias"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nan_outside_the_groups_changes_no_gradient(device, form, dtype, activation, names):
    tensors, inputs = spoiled(form, dtype, device)
    upstream, function = inputs.spoil(inputs.c()), ours(inputs.offsets, activation)
    found = gradients(function, tensors, upstream, names.split())
    for x in (*tensors, upstream):
        x.nan_to_num_(3)
    expected = gradients(function, tensors, upstream, names.split())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_form
@pytest.mark.parametrize("names", ["a b c bias alpha beta", "a alpha", "alpha", "beta"])
def test_any_of_the_gradients(device, form, names):
    tensors, inputs = spoiled(form, torch.float64, device)
    upstream = inputs.c()
    found, expected = (
        gradients(f(inputs.offsets, "silu"), tensors, upstream, names.split())
        for f in (ours, stock)
    )
    torch.testing.assert_close(found, expected)


@each_form
@pytest.mark.parametrize(("sizes", "margins"), [([], (0, 0)), ([], (2, 3)), ([0, 0], (0, 0))])
def test_without_rows_in_groups_the_gradients_are_0(device, form, sizes, margins):
    inputs = problem(form, sizes, 8, 8, torch.float32, device, margins=margins)
    tensors = [inputs.a, inputs.b, inputs.c(), inputs.bias(), *torch.ones(2, device=device)]
    names = ["a", "b", "bias", "alpha"]
    grads = gradients(ours(inputs.offsets, "gelu"), tensors, inputs.c(), names)
    assert all((grad == 0).all() for grad in grads.values())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("learns_alpha", [False, True])
def test_a_weight_keeps_its_gradient_without_a_copy(device, transposed, learns_alpha):
    x, weight, alpha = leaves([(9, 8), (2, 8, 8), ()], device, torch.bfloat16)
    addresses = []
    weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    offsets = torch.tensor([0, 4, 9], device=device)
    b = weight.mT if transposed else weight
    tx.grouped_gemm(x, b, offsets=offsets, alpha=alpha if learns_alpha else 1).sum().backward()
    assert addresses == [weight.grad.data_ptr()]


def test_offsets_that_changed_before_the_backward_pass_are_refused(device):
    inputs, offsets = small("rows", device)
    result = ours(offsets)(*inputs)
    offsets[1] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@each_form
def test_the_same_bits_twice(gemm_device, form):
    tensors, inputs = spoiled(form, torch.bfloat16, gemm_device)
    function, upstream = ours(inputs.offsets, "gelu"), inputs.c()
    runs = [(function(*tensors), gradients(function, tensors, upstream)) for _ in range(2)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@each_form
def test_autocast_gives_fp32_gradients_from_the_kernel(device, form):
    a, b, offsets = inputs = problem(form, SIZES, 40, 72, torch.float32, device)
    weight, bias = b.detach().requires_grad_(), inputs.bias()
    with torch.autocast(device, torch.bfloat16):
        result = tx.grouped_gemm(a, weight, offsets=offsets, bias=bias)
    assert result.dtype == torch.bfloat16
    assert_grouped(result, reference(a.bfloat16(), b.bfloat16(), offsets, bias=bias), result.dtype)
    upstream = inputs.c(torch.bfloat16)
    (grad,) = torch.autograd.grad(result, weight, upstream)
    assert grad.dtype == torch.float32
    assert_grouped(grad, reference(a.bfloat16().mT, upstream, offsets), result.dtype)


@each_form
def test_torch_func(device, form):
    tensors, inputs = spoiled(form, torch.float64, device)
    function, upstream = ours(inputs.offsets, "silu"), inputs.spoil(inputs.c())
    result, pull_back = torch.func.vjp(function, *tensors)
    expected = function(*tensors), *gradients(function, tensors, upstream).values()
    # Those of c and beta do depend on the gradient outside the groups.
    torch.testing.assert_close((result, *pull_back(upstream)), expected, equal_nan=True)


@each_form
def test_vmap_over_an_operand_and_the_offsets(device, form):
    (a, *rest), offsets = small(form, device)
    samples = torch.stack([a, -a]), torch.stack([offsets, offsets // 2])

    def function(a, offsets):
        return ours(offsets, "gelu")(a, *rest)

    expected = torch.stack([function(*sample) for sample in zip(*samples, strict=True)])
    torch.testing.assert_close(torch.vmap(function)(*samples), expected)
