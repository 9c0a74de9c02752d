"""compat.linear_cross_entropy against PyTorch's formula in fp64."""

import pytest
import torch
import torch.nn.functional as F

import torch_ext as tx
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate

ours = tx.compat.linear_cross_entropy


def stock(input, linear_weight, target, linear_bias=None, ignore_index=None, **options):
    logits = F.linear(input, linear_weight.flatten(0, -2), linear_bias.flatten())
    logits = logits.view(*input.shape[:-1], *linear_weight.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    return F.cross_entropy(logits, target, ignore_index=ignored, **options)


def compare(tensors, dtype, autocast=False, **options):
    def outcome(function, wide):
        given = {
            k: x.to(dtype).to(wide) if x.is_floating_point() else x for k, x in tensors.items()
        }
        leaves = [given[k].requires_grad_() for k in ("input", "linear_weight", "linear_bias")]
        with torch.autocast(leaves[0].device.type, torch.bfloat16, enabled=autocast):
            loss = function(**given, **options)
        return [loss, *torch.autograd.grad(loss.square().sum(), leaves)]

    with count_products() as products:
        actual = outcome(ours, dtype)
    exact = outcome(stock, torch.float64)
    assert_as_accurate(actual, outcome(stock, dtype), exact, torch.bfloat16 if autocast else dtype)
    return products.losses


def arguments(device, batch=(90,), classes=(50,), weighted=True):
    shapes = {"input": (*batch, 24), "linear_weight": (*classes, 24), "linear_bias": classes}
    tensors = {name: torch.randn(shape, device=device) / 2 for name, shape in shapes.items()}
    tensors["target"] = torch.randint(1, classes[0], (*batch, *classes[1:]), device=device)
    return tensors | ({"weight": torch.rand(classes[0], device=device)} if weighted else {})


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, False), (torch.float32, True)]
)
def test_class_indices_are_fused(device, reduction, smoothing, weighted, dtype, autocast):
    tensors = arguments(device, weighted=weighted)
    tensors["target"][::4] = 0
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 0}
    assert compare(tensors, dtype, autocast, **options) == 1


def test_one_sample(device):
    tensors = arguments(device, batch=())
    losses = (function(**tensors, label_smoothing=0.1) for function in (ours, stock))
    torch.testing.assert_close(*losses)


def test_large_class_weights_in_fp16_and_targets_of_one_byte(device):
    tensors = arguments(device)
    tensors["weight"] *= 1e6
    expected = stock(**tensors, label_smoothing=0.1)
    with torch.autocast(device, torch.float16):
        loss = ours(**tensors | {"target": tensors["target"].byte()}, label_smoothing=0.1)
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)


def test_probabilities_and_more_dimensions_take_the_formula(device):
    tensors = arguments(device)
    tensors["target"] = torch.randn(90, 50, device=device).softmax(1)
    assert compare(tensors, torch.float32, label_smoothing=0.1) == 0
    assert compare(arguments(device, classes=(7, 3, 2)), torch.float32) == 0


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("options", {"options": object()}),
        ("input", {"input": torch.zeros(2, 45, 24)}),
        ("linear_weight", {"linear_weight": torch.zeros(24)}),
        ("linear_bias", {"linear_bias": torch.zeros(3)}),
        ("weight", {"weight": torch.zeros(3)}),
        ("weight", {"weight": torch.zeros(50, requires_grad=True)}),
        ("reduction", {"reduction": "max"}),
        ("no ignore_index", {"target": torch.zeros(90, 50), "ignore_index": 0}),
    ],
)
def test_a_bad_argument(name, change):
    with pytest.raises((RuntimeError, ValueError), match=f"linear_cross_entropy: expected {name}"):
        ours(**arguments("cpu") | change)
