"""Which spellings of a norm and of a rotation convert finds, and which it must leave."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ext as tx
from tests.helpers.support import assert_as_accurate

WIDTH, HEAD = 16, 8


class Layer(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.formula = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), formula
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.of_head = nn.Parameter(torch.randn(HEAD))

    def forward(self, x, cos, sin):
        return self.b(self.formula(self, x, cos, sin).to(x.dtype))


def wide(x):
    return x.clone() if x.dtype == torch.float64 else x.float()


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centered(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5)


def with_var(x):
    deviation = torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5)
    return (x - x.mean(-1, keepdim=True)) / deviation


def llama(m, x):
    return m.weight * rms(wide(x)).to(x.dtype)


def after_a_sum(m, x):
    total = x + m.a(x)
    return llama(m, total) + total


def changes_its_input(m, x):
    y = m.a(x)
    y += llama(m, y)
    return y


def reads_the_variance(m, x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * scale + scale


def writes_between(m, x):
    y = m.a(x)
    variance = wide(y).pow(2).mean(-1, keepdim=True).detach()
    y.mul_(2)
    return y * torch.rsqrt(variance + 1e-6)


def heads(x):
    return x.view(*x.shape[:2], -1, HEAD).transpose(1, 2)


def joined(x):
    """The view needs the strides that heads have."""
    return x.transpose(1, 2).view(x.shape[0], x.shape[2], WIDTH)


NORMS = {
    "llama": llama,
    "gemma": lambda m, x: (rms(wide(x)) * (1.0 + wide(m.weight))).type_as(x),
    "olmo 2": lambda m, x: (m.weight * rms(wide(x))).to(x.dtype),
    "t5": lambda m, x: x * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 0.1) * m.weight,
    "no weight": lambda m, x: rms(wide(x)),
    "a power": lambda m, x: x * torch.pow((x * x).mean(dim=2, keepdim=True) + 1e-6, -0.5),
    "cohere": lambda m, x: (wide(m.weight) * centered(wide(x))).to(x.dtype),
    "with a bias": lambda m, x: m.weight * with_var(wide(x)) + m.bias,
    "a bias after an RMSNorm": lambda m, x: llama(m, x) + m.bias,
    "a weight for each token": lambda m, x: rms(wide(x)) * x[..., :1],
    "of heads": lambda m, x: joined(m.of_head * rms(wide(heads(m.a(x)))).to(x.dtype)),
    "after a sum": after_a_sum,
    "beside a sum": lambda m, x: x + m.a(llama(m, x)),
    "beside the sum of an MLP": lambda m, x: x + m.b(F.gelu(m.a(llama(m, x)))) + x.sin(),
    "changes its input": changes_its_input,
}
NO_NORMS = {
    "another dimension": lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    "a sum": lambda m, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "eps outside": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
    "of another tensor": lambda m, x: m.a(x) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1),
    "unbiased": lambda m, x: (x - x.mean(-1, True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5),
    "half centered": lambda m, x: x / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5),
    "a negative eps": lambda m, x: rms(x, -1e-6),
    "detached": lambda m, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6),
    "reads the variance": reads_the_variance,
    "writes between": writes_between,
    "PyTorch's own": lambda m, x: F.layer_norm(x, (WIDTH,), m.weight, m.bias),
}


def halved(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def chunked(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], -1)


def interleaved(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def unbound(x):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-imaginary, real], dim=-1).flatten(3)


def by(turn):
    return lambda x, cos, sin: x * cos + turn(x) * sin


def in_part(turn, first=0):
    def rotate(x, cos, sin):
        part, others = x[..., first : first + 4], x[..., 4 - first : 8 - first]
        return torch.cat([by(turn)(part, cos[..., :4], sin[..., :4]), others], -1)

    return rotate


ROTATIONS = {
    "llama": by(halved),
    "chunks": by(chunked),
    "commuted": lambda x, cos, sin: sin * halved(x) + cos * x,
    "interleaved": by(interleaved),
    "diffusers": lambda x, cos, sin: (wide(x) * cos + wide(unbound(x)) * sin).to(x.dtype),
    "cohere": lambda x, cos, sin: by(interleaved)(wide(x), cos, sin).to(x.dtype),
    "wide tables": lambda x, cos, sin: by(halved)(x, wide(cos), wide(sin)),
    "a part": in_part(halved),
    "an interleaved part": in_part(interleaved),
    "the last part": in_part(halved, 4),
}
NO_ROTATIONS = {
    "the other way": by(lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1)),
    "not crossed": by(lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1)),
    "uneven": by(lambda x: torch.cat((-x[..., 2:], x[..., :2]), -1)),
    "interleaved in, halves out": by(lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1)),
    "halves in, interleaved out": by(
        lambda x: torch.stack((-x[..., 4:], x[..., :4]), -1).flatten(-2)
    ),
    "of another tensor": lambda x, cos, sin: x * cos + halved(x.flip(2)) * sin,
    "one angle for a row": lambda x, cos, sin: x * cos[..., :1] + halved(x) * sin[..., :1],
    "a difference": lambda x, cos, sin: x * cos - halved(x) * sin,
}


def outcome(model, inputs):
    dtype = model.weight.dtype
    leaves = [x.to(dtype).requires_grad_() for x in inputs]
    y = model(*leaves)
    named = dict(model.named_parameters()) | dict(zip(("x", "cos", "sin"), leaves, strict=True))
    upstream = (torch.arange(y.numel(), device=y.device) % 7 - 3).view_as(y).to(dtype)
    grads = torch.autograd.grad(y, named.values(), upstream, allow_unused=True)
    return {"y": y} | {name: x for name, x in zip(named, grads, strict=True) if x is not None}


def fused_kinds(formula, device, dtype):
    """After it has compared the result and each gradient, for two lengths."""
    stock = Layer(formula).to(device, dtype)
    ours, exact = tx.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    for length in (5, 11):
        shapes = [(3, length, WIDTH), (3, 1, length, HEAD), (length, HEAD)]
        inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
        results = [outcome(model, [x.clone() for x in inputs]) for model in (ours, stock, exact)]
        assert_as_accurate(*results, dtype)
    report = tx.nn.coverage(ours, *(x.requires_grad_() for x in inputs))
    assert not [each for each in report.unfused if "trace" in each.reason], report
    return [each.block for each in report.fused]


@pytest.mark.parametrize("name", NORMS | NO_NORMS)
def test_a_norm_is_known_by_what_it_computes(device, name):
    formula = (NORMS | NO_NORMS)[name]
    kinds = fused_kinds(lambda m, x, *_: formula(m, x), device, torch.bfloat16)
    assert kinds.count("norm") == (name in NORMS)


@pytest.mark.parametrize("name", ROTATIONS | NO_ROTATIONS)
def test_a_rotation_is_known_by_what_it_computes(device, name):
    def formula(m, x, cos, sin):
        return (ROTATIONS | NO_ROTATIONS)[name](heads(m.a(x)), cos, sin).transpose(1, 2).flatten(2)

    assert fused_kinds(formula, device, torch.bfloat16) == ["rotation"] * (name in ROTATIONS)


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
@pytest.mark.usefixtures("rewrites_of_a_gpu")
def test_pytorchs_own_norm_takes_in_a_sum(device, norm):
    def formula(m, x, *_):
        total = x + m.a(x)
        return norm(total, (WIDTH,), m.weight, eps=0.1) + total

    assert fused_kinds(formula, device, torch.float32) == ["norm"]


def test_a_rotation_keeps_the_strides_that_a_view_needs(device):
    def formula(m, x, cos, sin):
        rotated = in_part(halved)(heads(m.a(x)), cos, sin)
        return rotated.view(x.shape)

    assert fused_kinds(formula, device, torch.float32) == ["rotation"]


def test_a_sum_that_the_caller_gets_has_the_norms_gradient_too(device):
    class Returns(Layer):
        def forward(self, x):
            total = x + self.a(x)
            return self.b(self.weight * rms(total)), total

    stock, x = Returns(None).to(device), torch.randn(5, WIDTH, device=device)
    results = [model(x) for model in (tx.nn.convert(copy.deepcopy(stock)), stock)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), total) for y, total in results))


def test_an_input_without_a_gradient_may_change_or_come_from_inference(device):
    def formula(m, x, *_):
        y = x * 2
        y += m.a(m.weight * rms(y))
        return y + m.weight * rms(x)

    stock = Layer(formula).to(device)
    with torch.inference_mode():
        x = torch.randn(5, WIDTH, device=device)
    pair = tx.nn.convert(copy.deepcopy(stock)), stock
    torch.testing.assert_close(*(torch.autograd.grad(m(x, 0, 0).sum(), m.weight) for m in pair))


class ScriptsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return llama(self, x)


def test_the_caller_may_change_an_input_that_only_our_norm_would_save(device):
    stock = nn.ModuleList([nn.Linear(WIDTH, WIDTH), ScriptsNorm()]).to(device, torch.bfloat16)
    ours, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(5, WIDTH, device=device).bfloat16()

    def step(model):
        y = model[0](x.to(model[1].weight.dtype))
        y += model[1](y)
        y.square().sum().backward()
        return {name: each.grad for name, each in model.named_parameters()}

    exact = step(copy.deepcopy(stock).double())
    assert_as_accurate(step(ours), step(stock), exact, torch.bfloat16)
    assert tx.nn.coverage(ours[1], x).summary == "Fused: 1 of 1 norms"
