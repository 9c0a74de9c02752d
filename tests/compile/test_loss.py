"""Which losses the backend finds in Dynamo's graph, and that values and gradients hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ext as tx
from tests.helpers.lowering import check_fused, check_left, halves, rewritten

V = 37


def inputs(device, batch=3, length=9, dtype=torch.float16):
    """x, the weight, the bias and the targets."""
    targets = torch.randint(V, (batch, length), device=device)
    return [*halves([(batch, length, 24), (V, 24), (V,)], device, dtype), targets]


def flat(z, t, **options):
    return F.cross_entropy(z.reshape(-1, z.size(-1)), t.reshape(-1), **options)


def shifted(z, t):
    z, t = z[..., :-1, :].contiguous(), t[..., 1:].contiguous()
    return nn.CrossEntropyLoss()(z.view(-1, z.shape[-1]), t.view(-1))


def masked_in_between(z, t):
    z, t = z.float(), t.clone()
    t[:, :4] = -100
    return flat(z, t)


def after_linear(loss):
    return lambda x, w, bias, t: loss(F.linear(x, w, bias), t)


# Of the logits and the targets, with what the log says after the bias.
SPELLINGS = {
    "16 bits": (flat, "mean"),
    "fp32": (lambda z, t: flat(z.float(), t), "mean"),
    "sum": (lambda z, t: flat(z.to(torch.float32), t, reduction="sum"), "sum"),
    "none": (lambda z, t: flat(z, t, reduction="none"), "none"),
    "ignore_index": (lambda z, t: flat(z, t.clamp(max=20), ignore_index=20), "mean"),
    "smoothing": (lambda z, t: flat(z, t, label_smoothing=0.2), "label_smoothing, mean"),
    "flatten": (lambda z, t: F.cross_entropy(z.flatten(0, 1), t.flatten()), "mean"),
    "shift": (shifted, "mean"),
    "last token": (lambda z, t: F.cross_entropy(z[:, -1], t[:, -1]), "mean"),
    "masked targets": (masked_in_between, "mean"),
    "transpose": (lambda z, t: F.cross_entropy(z.transpose(1, 2), t, reduction="none"), "none"),
    "permute": (lambda z, t: F.cross_entropy(z.permute(1, 2, 0), t.T, reduction="none"), "none"),
    "time first": (lambda z, t: flat(z.transpose(0, 1), t.T, reduction="none"), "none"),
    "mT": (lambda z, t: F.cross_entropy(z[:, :-1].mT.float(), t[:, 1:]), "mean"),
    "scale": (lambda z, t: flat(0.3 * z, t), "scale, mean"),
    "temperature": (lambda z, t: flat(z.float() / 8, t), "scale, mean"),
    "softcap": (lambda z, t: flat(torch.tanh(z / 1.7) * 1.7, t), "softcap, mean"),
    "scale and softcap": (lambda z, t: flat(2 * (z * 0.5 / 2).tanh(), t), "scale, softcap, mean"),
    "softcap in place": (lambda z, t: flat(z.div_(2).tanh_() * 2, t), "softcap, mean"),
    "nll_loss": (lambda z, t: F.nll_loss(z.log_softmax(-1).view(-1, V), t.view(-1)), "mean"),
    "NLLLoss": (
        lambda z, t: nn.NLLLoss(reduction="sum")(F.log_softmax(z.mT, 1, dtype=torch.float32), t),
        "sum",
    ),
}
NO_STEP, NO_CROSS_ENTROPY = "has no step like", "no cross entropy"
# With the reason in the log, if there is one. Losses of three dimensions take their mean apart,
# since PyTorch's own adds in no fixed order on CUDA.
OTHERS = {
    "weights": (lambda z, t: flat(z, t, weight=(t[0, :1] + 1).half().repeat(V)), "no weight"),
    "probabilities": (
        lambda z, t: F.cross_entropy(z.view(-1, V), F.one_hot(t.view(-1), V).half()),
        "not class indices",
    ),
    "classes along time": (
        lambda z, t: F.cross_entropy(z, t[:, :1].repeat(1, V) % 9, reduction="none").mean(),
        NO_CROSS_ENTROPY,
    ),
    "no log_softmax": (lambda z, t: F.nll_loss(z.view(-1, V), t.view(-1)), NO_CROSS_ENTROPY),
    "softmax over rows": (
        lambda z, t: F.nll_loss(z.view(-1, V).log_softmax(0), t.view(-1)),
        NO_STEP,
    ),
    "scaled after softmax": (
        lambda z, t: F.nll_loss(z.mT.log_softmax(1) / 2, t, reduction="none").mean(),
        NO_STEP,
    ),
    "part of the classes": (lambda z, t: flat(z[..., :30], t % 30), NO_STEP),
    "other rows": (
        lambda z, t: F.cross_entropy(z.view(3, V, 9), t, reduction="none").mean(),
        NO_STEP,
    ),
    "picked rows": (lambda z, t: flat(z[t[0, :3] % 3], t), NO_STEP),
    "two caps": (lambda z, t: flat(z.tanh().tanh(), t), NO_STEP),
    "reciprocal": (lambda z, t: flat(1 / z, t), NO_STEP),
    "scale of 0": (lambda z, t: flat(z * 0, t), NO_STEP),
    "tensor scale": (lambda z, t: flat(z * t.max(), t), NO_STEP),
    "negative cap": (lambda z, t: flat(-2 * (z / 2).tanh(), t), "out of range"),
    "far scale": (lambda z, t: flat(z.float() / 300, t), "out of range"),
    "scale that fp16 may not hold": (lambda z, t: flat(z.float() * 20, t), "gradient out of range"),
    "fp64": (lambda z, t: flat(z.double(), t), "changes its precision"),
    "dropout": (lambda z, t: flat(F.dropout(z, 0.5), t), NO_STEP),
    "z-loss": (lambda z, t: flat(z, t) + z.logsumexp(-1).mean(), "also read by logsumexp"),
    "offset": (lambda z, t: flat(z + 1, t), None),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, name):
    loss, features = SPELLINGS[name]
    dtype = torch.bfloat16 if "scale" in features else torch.float16
    arguments = inputs(device, dtype=dtype)
    check_fused(after_linear(loss), arguments, [f"loss [bias, {features}]"], dtype=dtype)


@pytest.mark.parametrize("name", OTHERS)
def test_other_losses(device, name):
    loss, reason = OTHERS[name]
    check_left(after_linear(loss), inputs(device), reason)


@pytest.mark.parametrize("linear", [tx.linear, lambda x, w: x @ w.T], ids=["converted", "matmul"])
def test_other_layers_and_a_scale_above_one(device, linear):
    def function(x, w, _, t):
        return flat(linear(x, w).float() / 0.7, t)

    arguments = inputs(device, dtype=torch.bfloat16)
    check_fused(function, arguments, ["loss [scale, mean]"], dtype=torch.bfloat16)


@pytest.mark.parametrize(("hidden", "weight", "loss_scale"), [(6e-6, 3e4, 1), (0.1, 8, 32768)])
def test_a_small_scale_does_not_flush_or_overflow_in_fp16(device, hidden, weight, loss_scale):
    def function(x, w, t):
        return loss_scale * F.cross_entropy(F.linear(x, w).float() / 256, t)

    x, w = halves([(1, 8), (2, 8)], device)
    x.data.fill_(hidden), w.data.fill_(weight)[1].neg_()
    arguments = x, w, torch.tensor([1], device=device)
    results = [f(*arguments) for f in (rewritten(function), function)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (x, w))] for y in results))


def test_the_loss_takes_the_last_layer_of_an_mlp(device):
    def function(x, w, bias, t):
        return flat(F.linear(F.gelu(x @ w[:24]), w, bias), t)

    check_fused(function, inputs(device), ["loss [bias, mean]"])


@pytest.mark.parametrize("name", ["shift", "transpose", "nll_loss"])
def test_one_graph_serves_all_sizes(device, name):
    loss, features = SPELLINGS[name]

    def function(x, w, bias, t):
        batch, length, _ = (z := F.linear(x, w, bias)).shape
        return loss(z, t) * batch / length

    compiled = rewritten(function, "aot_eager", dynamic=True)
    check_fused(function, inputs(device), [f"loss [bias, {features}]"], compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_fused(function, inputs(device, 5, 70), [], compiled)


def test_a_softcap_that_may_change_gets_no_guard(device):
    settings = nn.Module()

    def function(x, w, bias, t):
        return flat((F.linear(x, w, bias) / settings.cap).tanh() * settings.cap, t)

    settings.cap = 2.0
    check_left(function, inputs(device), NO_STEP, dynamic=True)
    with torch._dynamo.config.patch(specialize_float=True):
        compiled = rewritten(function, dynamic=True)
        check_fused(function, inputs(device), ["loss [bias, softcap, mean]"], compiled)
