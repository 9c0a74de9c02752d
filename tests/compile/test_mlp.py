"""Which MLPs the backend finds in Dynamo's graph, and that values and gradients hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

import torch_ext as tx
from tests.helpers.lowering import check_fused, check_left, halves, rewritten
from tests.helpers.support import ACTIVATIONS

# x, the gate's weight, up's, down's, and a bias for each.
SHAPES = [(2, 9, 24), (40, 24), (40, 24), (24, 40), (40,), (40,), (24,)]


def conv1d(x, weight, bias):
    shape = (*x.size()[:-1], weight.shape[0])
    return torch.addmm(bias, x.view(-1, x.size(-1)), weight.T).view(shape)


def bias_in_place(x, weight, bias):
    y = torch.matmul(x, weight.t())
    y += bias
    return y


def relu_as_a_statement(y):
    y.relu_()
    return y


LAYERS = {
    "linear": F.linear,
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "converted": tx.linear,
    "converted Conv1D": lambda x, w, b: tx.gemm(x, w.T, bias=b),
    "Conv1D": conv1d,
    "operators": lambda x, w, b: b + x @ w.T,
    "bias in place": bias_in_place,
}
SPELLINGS = {
    **{name: (function, name) for name, function in ACTIVATIONS.items()},
    "nn.ReLU in place": (nn.ReLU(inplace=True), "relu"),
    "nn.SiLU in place": (nn.SiLU(inplace=True), "silu"),
    "nn.GELU": (nn.GELU("tanh"), "gelu_tanh"),
    "statement": (relu_as_a_statement, "relu"),
    "aten": (torch.ops.aten.silu.default, "silu"),
    "x sigmoid": (lambda y: y * torch.sigmoid(y), "silu"),
    "in fp32": (lambda y: F.silu(y.float()).type_as(y), "silu"),
    "gelu_new": (ACT2FN["gelu_new"], "gelu_tanh"),
    "gelu_fast": (ACT2FN["gelu_fast"], "gelu_tanh"),
    "gelu_python": (ACT2FN["gelu_python"], "gelu"),
    "times itself": (lambda y: (h := F.relu(y)) * h, "relu2"),
}
# Of the results of two layers.
INNER = {
    "gate last": lambda g, u: u * F.silu(g),
    "function": lambda g, u: torch.mul(F.silu(g), u),
    "in place": lambda g, u: u.mul_(F.silu(g)),
    "dropout of 0": lambda g, u: F.dropout(F.silu(g) * u, 0.0),
    "dropout in eval": lambda g, u: F.dropout(F.silu(g), 0.3, training=False) * u,
    "in fp32": lambda g, u: (F.silu(g.float()) * u.float()).to(g.dtype),
    "flattened": lambda g, u: F.silu(g.flatten(0, 1)) * u.reshape(-1, 40).contiguous(),
}
NOT_INNER = {
    "dropout": lambda g, u: F.dropout(F.silu(g) * u, 0.3),
    "default dropout": lambda g, u: F.dropout(F.silu(g)) * u,
    "mish": lambda g, u: F.mish(g) * u,
    "cubed": lambda g, u: (h := F.relu(g)) * h * h,
    "gated by itself": lambda g, u: F.silu(g) * g,
    "sum": lambda g, u: F.silu(g) + u,
    "both activated": lambda g, u: F.silu(g) * F.silu(u),
    "transposed": lambda g, u: F.silu(g).transpose(0, 1) * u.view(9, 2, 40),
    "broadcast": lambda g, u: F.silu(g).view(18, 1, 40) * u.view(1, 18, 40),
    "through other rows": lambda g, u: F.silu(g.view(36, 20)).T.reshape(18, 40),
    "overwritten": lambda g, u: F.silu(g).copy_(u.detach()),
    "detached": lambda g, u: F.silu(g).detach() * u,
    "gate overwritten": lambda g, u: g.sigmoid_() * g,
}


def gated(inner, linear=F.linear):
    def function(x, gate, up, down, gate_bias, up_bias, down_bias):
        return linear(inner(linear(x, gate, gate_bias), linear(x, up, up_bias)), down, down_bias)

    return function


def swiglu(g, u):
    return F.silu(g) * u


@pytest.mark.parametrize("name", LAYERS)
def test_spellings_of_a_layer(device, name):
    check_fused(gated(swiglu, LAYERS[name]), halves(SHAPES, device), ["mlp [gate, bias, silu]"])


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_the_activation(device, name):
    activation, expected = SPELLINGS[name]

    def function(x, up, down):
        return F.linear(activation(F.linear(x, up)), down)

    check_fused(function, halves([(2, 9, 24), (40, 24), (16, 40)], device), [f"mlp [{expected}]"])


@pytest.mark.parametrize("name", INNER)
def test_spellings_of_the_gate(device, name):
    check_fused(gated(INNER[name]), halves(SHAPES, device), ["mlp [gate, bias, silu]"])


@pytest.mark.parametrize("name", NOT_INNER)
def test_lookalikes(device, name):
    inputs = [x.requires_grad_(name != "gate overwritten") for x in halves(SHAPES, device)]
    check_left(gated(NOT_INNER[name]), inputs, None)


@pytest.mark.parametrize(
    "linear",
    [
        lambda x, w, b: tx.linear(x, w, b, split_k=2),
        lambda x, w, b: tx.linear(x, w, b, alpha=2),
        lambda x, w, b: tx.linear(x, w, residual=b),
        lambda x, w, b: torch.addmm(b, x.flatten(0, -2), w.T, beta=2),
        lambda x, w, b: torch.add(x @ w.T, b, alpha=2),
        lambda x, w, b: F.linear(x, w, b[:1]),
        lambda x, w, b: F.linear(x + b[0], w),
    ],
    ids=["split_k", "alpha", "residual", "beta", "weighted bias", "short bias", "two inputs"],
)
def test_other_layers(device, linear):
    check_left(gated(swiglu, linear), halves(SHAPES, device), None)


JOINED = {
    "chunk": (lambda y: swiglu(*y.chunk(2, dim=-1)), ["mlp [joined gate, bias, silu]"]),
    "gate second": (lambda y: swiglu(*y.split(40, 2)[::-1]), ["mlp [joined gate, bias, silu]"]),
    "halves of the batch": (lambda y: swiglu(*y.chunk(2)).view(18, 40), []),
    "one half twice": (lambda y: swiglu(half := y.chunk(2, -1)[0], half), []),
    "uneven": (lambda y: swiglu(*y.split([79, 1], -1))[..., :40], []),
}


@pytest.mark.parametrize("name", JOINED)
def test_a_joined_weight(device, name):
    inner, expected = JOINED[name]

    def function(x, joined, bias, down):
        return F.linear(inner(F.linear(x, joined, bias)), down)

    check_fused(function, halves([(2, 9, 24), (80, 24), (80,), (24, 40)], device), expected)


def add_in_place(total, addend):
    total += addend
    return total


# Of the MLP's result, its input, and whether the sum is fused.
RESIDUALS = {
    "before": (lambda y, x: x + y, True),
    "after dropout": (lambda y, x: F.dropout(y, 0.0) + x, True),
    "fp32": (lambda y, x: y + x.float(), True),
    "in place": (add_in_place, True),
    "narrowed in place": (lambda y, x: add_in_place(y, x.float()), False),
    "into the residual": (lambda y, x: add_in_place(x.clone(), y), False),
    "before a norm": (lambda y, x: F.layer_norm(x + y, [24]), False),
    "weighted": (lambda y, x: torch.add(x, y, alpha=2), False),
    "larger": (lambda y, x: y + x.expand(3, 2, 9, 24), False),
    "doubled": (lambda y, x: y + y, False),
    "other strides": (lambda y, x: x.mT.contiguous().mT + y, False),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_a_residual(device, name):
    add, is_fused = RESIDUALS[name]

    def function(x, *weights):
        return add(gated(swiglu, conv1d)(x, *weights), x)

    features = "gate, bias, silu" + ", residual" * is_fused
    check_fused(function, halves(SHAPES, device), [f"mlp [{features}]"])


def test_sizes_that_outlive_a_graph_break(device):
    def function(x, up, down):
        y = F.linear(x, up)
        shape, count = y.size(), y.numel()
        y = F.linear(F.gelu(y).view(-1, shape[-1]), down)
        torch._dynamo.graph_break()
        return y.view(*shape[:-1], -1) / count

    compiled = rewritten(function, dynamic=True, fullgraph=False)
    check_fused(
        function, halves([(2, 3, 24), (40, 24), (16, 40)], device), ["mlp [gelu]"], compiled
    )


def test_a_stack_of_layers_and_a_single_row(device):
    def function(x, w):
        for _ in range(5):
            x = F.gelu(F.linear(x, w))
        return x

    check_fused(function, halves([(24,), (24, 24)], device), ["mlp [gelu]"] * 2)


@pytest.mark.parametrize("name", ["linear", "Conv1D"])
def test_one_graph_serves_all_sizes(device, name):
    def function(x, *weights):
        return x + gated(lambda g, u: swiglu(g, u).view(g.size()), LAYERS[name])(x, *weights)

    compiled = rewritten(function, "aot_eager", dynamic=True)
    check_fused(function, halves(SHAPES, device), ["mlp [gate, bias, silu, residual]"], compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_fused(function, halves([(5, 300, 24), *SHAPES[1:]], device), [], compiled)
