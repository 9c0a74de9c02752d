"""Layers that share an input become one autograd node, whose input's gradient is one product."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers import models
from tests.helpers.models import PRECISIONS
from tests.helpers.support import FLOATS, assert_as_accurate

pytestmark = pytest.mark.usefixtures("rewrites_of_a_gpu")
projections = torch.ops.torch_ext._projections


def joins(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "torch_ext::_projections" for event in profile.events())


def separately(x, *operands):
    pairs = zip(operands[:3], operands[3:], strict=True)
    return [nn.functional.linear(x, weight, bias) for weight, bias in pairs if weight is not None]


def leaves(widths, device, dtype=torch.float64, rows=(3, 50)):
    shapes = [
        (*rows, 40),
        *(n and (n, 40) for n in widths),
        None,
        *(n and (n,) for n in widths[1:]),
    ]
    return [shape and torch.randn(shape, device=device).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("widths", [(136, 24, 24), (64, 64, None), (17, 8, 3)], ids=str)
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2, 3)], ids=str)
def test_against_fp64(gemm_device, dtype, widths, frozen):
    tensors = leaves(widths, gemm_device, dtype)
    # One is transposed, as attention leaves it, and one starts off a vector's boundary.
    upstream = [
        torch.randn(n, 50, 3, device=gemm_device).to(dtype).permute(2, 1, 0) for n in widths if n
    ]
    upstream[1] = torch.cat([tensors[0][0, 0, :1], upstream[1].flatten()])[1:].view_as(upstream[1])

    def outcome(function, wide):
        given = [x if x is None else x.detach().to(wide) for x in tensors]
        wanted = [
            x.requires_grad_() for i, x in enumerate(given) if x is not None and i not in frozen
        ]
        results = function(*given)
        pairs = [(y, g.to(wide)) for y, g in zip(results, upstream, strict=True) if y.requires_grad]
        outputs, grads = zip(*pairs, strict=True)
        return [*results, *torch.autograd.grad(outputs, wanted, grads)]

    exact = outcome(separately, torch.float64)
    if dtype == torch.float64:
        torch.testing.assert_close(outcome(projections, dtype), exact, rtol=1e-12, atol=1e-12)
    else:
        assert_as_accurate(outcome(projections, dtype), outcome(separately, dtype), exact, dtype)


@pytest.mark.parametrize("rows", [(2, 2), (0, 2)], ids=str)
def test_unused_results_and_higher_derivatives(device, rows):
    tensors = [x if x is None else x.requires_grad_() for x in leaves((2, 2, 4), device, rows=rows)]
    options = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(lambda *x: tuple(projections(*x)), tensors, **options)
    assert torch.autograd.gradgradcheck(lambda *x: tuple(projections(*x)), tensors, fast_mode=True)
    projections(*tensors)[1].sum().backward()
    assert [x.grad is not None for x in tensors[:4]] == [True, False, True, False]


def test_its_flops_are_counted(device):
    counts = []
    for function in (projections, separately):
        tensors = [x if x is None else x.requires_grad_() for x in leaves((16, 8, 8), device)]
        with FlopCounterMode(display=False) as counter:
            sum(y.sum() for y in function(*tensors)).backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def adapted():
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(models.llama(), peft.LoraConfig(r=4, **options))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", [models.causal("Qwen2"), models.bert, adapted])
def test_in_a_model(device, family, precision):
    stored, computed = PRECISIONS[precision]
    stock, tokens = models.build(family, device).to(stored), models.tokens(device)
    ours, exact = tx.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()

    def step(model, autocasts=precision == "autocast"):
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        grads = {name: x for name, x in models.gradients(model).items() if x is not None}
        return {"loss": loss.detach(), **grads}

    assert_as_accurate(step(ours), step(stock), step(exact, False), computed)
    assert joins(lambda: step(ours)) >= 2


class Heads(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.formula = nn.Linear(8, 8), nn.Linear(8, 8), formula

    def forward(self, x):
        return self.formula(self, x)


def changes_between(m, x):
    x = x * 2
    first = m.a(x)
    return first * m.b(x.add_(1))


@pytest.mark.parametrize(
    ("formula", "count"),
    [
        (lambda m, x: (m.a(x) * m.b(x),), 1),
        (lambda m, x: (m.a(x).mul_(2) + m.b(x),), 1),
        (lambda m, x: (m.a(x), m.b(x)), 0),
        (lambda m, x: (changes_between(m, x),), 0),
    ],
)
def test_only_layers_whose_results_meet(device, formula, count):
    stock = Heads(formula).to(device, torch.float64).requires_grad_(False)
    ours, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(5, 8, device=device).double()
    x.requires_grad_()
    results = [[(y, torch.autograd.grad(y.sum(), x)) for y in model(x)] for model in (ours, stock)]
    torch.testing.assert_close(*results)
    assert joins(lambda: ours(x)) == count
