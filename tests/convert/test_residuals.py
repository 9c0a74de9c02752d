"""Which sums convert moves into the product of a layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ext as tx
from tests.helpers import lowering
from tests.helpers.support import assert_as_accurate
from torch_ext._ops.devices import can


class Layer(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.formula = nn.Linear(16, 16), nn.Linear(16, 16), formula

    def forward(self, x):
        return self.formula(self, self.b(x).sin())


def before_a_norm(m, x):
    total = x + F.dropout(m.a(x), 0.0)
    return F.layer_norm(total, (16,)).cos() + total


def changes_the_input(m, x):
    frozen = x.detach() * 2
    y = tx.linear(frozen, m.a.weight.detach())
    return (y + frozen.mul_(2)) * x


def changes_the_term(m, x):
    y, other = m.a(x), x * 2
    return y + other.add_(1)


def read_twice(m, x):
    y = m.a(x)
    return (y + x) * y


FORMULAS = {
    "a sum": (lambda m, x: x + m.a(x), 1),
    "before a norm": (before_a_norm, 1),
    "the sum is changed": (lambda m, x: (m.a(x) + x).mul_(2), 1),
    "the other term is changed": (changes_the_term, 1),
    "the input is changed": (changes_the_input, 0),
    "read twice": (read_twice, 0),
    "a broadcast": (lambda m, x: m.a(x) + x[:1], 0),
    "scaled": (lambda m, x: torch.add(x, m.a(x), alpha=2), 0),
    "another order in memory": (lambda m, x: (x.mT.contiguous().mT + m.a(x)).mT.view(-1), 0),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_against_fp64(device, name, dtype, rewrites_of_a_gpu):
    formula, count = FORMULAS[name]
    stock, x = Layer(formula).to(device, dtype), torch.randn(3, 5, 16, device=device).to(dtype)

    def step(model):
        y = model(x.to(model.a.weight.dtype))
        return [
            y,
            *torch.autograd.grad(y.sin().sum(), [*model.parameters()], materialize_grads=True),
        ]

    with lowering.residuals() as folded:
        ours = step(tx.nn.convert(copy.deepcopy(stock)))
    assert_as_accurate(ours, step(stock), step(copy.deepcopy(stock).double()), dtype)
    assert len(folded) == count * can(x.device, "multiply", dtype)
