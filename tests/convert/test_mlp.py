"""Which modules convert takes for an MLP, and what their new class must pass for."""

import copy
import inspect
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.joined = nn.Linear(8, 8), nn.Linear(8, 8, False), nn.Linear(8, 16)
        self.out, self.norm, self.drop = nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.5)
        self.narrow, self.formula, self.seen = nn.Linear(8, 1), formula, []

    def forward(self, x):
        return self.formula(self, x)


def gated(gate, values):
    return F.silu(gate) * values


def clamped(gate, values):
    return gated(gate.clamp(max=0.1), torch.clamp(values, min=-0.1, max=0.1))


def in_place(m, x):
    hidden = m.a(x)
    F.relu(hidden, inplace=True)
    return m.out(hidden)


def spelled_out(m, x):
    g = m.a(x)
    return m.out(m.b(x) * g * 0.5 * (1 + torch.erf(g / math.sqrt(2))))


def keeps_its_hidden_state(m, x):
    m.hidden = F.relu(m.a(x))
    return m.out(m.hidden)


def logs(m, x):
    m.seen.append(1)
    return m.out(F.relu(m.a(x)))


SCALE = 1
MLPS = {
    "gated": lambda m, x: m.out(F.silu(m.a(x)) * m.b(x)),
    "gated by the other": lambda m, x: m.out(m.a(x) * F.gelu(m.b(x), approximate="tanh")),
    "ungated": lambda m, x: m.out(m.a(x).relu()),
    "dropout after": lambda m, x: m.drop(m.out(F.gelu(m.a(x)))),
    "gate first": lambda m, x: m.out(gated(*m.joined(x).chunk(2, dim=-1))),
    "gate last": lambda m, x: m.out(gated(*m.joined(x).chunk(2, dim=-1)[::-1])),
    "split": lambda m, x: m.out(gated(*torch.split(m.joined(x), 8, dim=-1))),
    "in place": in_place,
    "spelled out": spelled_out,
    "squared relu": lambda m, x: m.out(F.relu(m.a(x)) ** 2),
    "shifted values": lambda m, x: m.out(F.silu(m.a(x)) * (m.b(x) + 1)),
    "clamped": lambda m, x: m.out(clamped(m.a(x), m.b(x))),
    "clamped halves": lambda m, x: m.out(clamped(*m.joined(x).chunk(2, -1))),
    "outer multiplier": lambda m, x: m.out(F.silu(m.a(x)) * m.b(x)) * 2,
    "three layers deep": lambda m, x: m.out(F.relu(m.b(F.relu(m.a(x))))),
    "residual": lambda m, x: x + m.out(F.relu(m.a(x))),
    "by grad mode": lambda m, x: m.out((F.relu if torch.is_grad_enabled() else F.silu)(m.a(x))),
    "by a global": lambda m, x: m.out(F.relu(m.a(x)) * SCALE),
}
LOOK_ALIKES = {
    "clamp": lambda m, x: m.out(F.silu(m.a(x).clamp(max=0.1)) * m.b(x)),
    "inner multiplier": lambda m, x: m.out(F.silu(m.a(x) * 2) * m.b(x)),
    "two limits": lambda m, x: m.out(F.silu(m.a(x).clamp(max=0.1)) * m.b(x).clamp(-0.2, 0.2)),
    "gate clamped below": lambda m, x: m.out(gated(*(f(x).clamp(-0.1, 0.1) for f in (m.a, m.b)))),
    "clamped late": lambda m, x: m.out(F.silu(m.a(x)).clamp(max=0.1) * m.b(x).clamp(-0.1, 0.1)),
    "shifted, then clamped": lambda m, x: m.out(clamped(m.a(x), m.b(x) + 1)),
    "clamped without a gate": lambda m, x: m.out(F.silu(m.a(x).clamp(max=0.1))),
    "interleaved": lambda m, x: m.out(gated((y := m.joined(x))[..., ::2], y[..., 1::2])),
    "scaled values": lambda m, x: m.out(F.silu(m.a(x)) * (2 * m.b(x) + 1)),
    "inner norm": lambda m, x: m.out(m.norm(F.gelu(m.a(x)))),
    "inner dropout": lambda m, x: m.out(m.drop(F.gelu(m.a(x)))),
    "cubed relu": lambda m, x: m.out(F.relu(m.a(x)) ** 3),
    "sigmoid gate": lambda m, x: m.out(torch.sigmoid(m.a(x)) * m.b(x)),
    "no activation": lambda m, x: m.out(m.a(x)),
    "two activations": lambda m, x: m.out(F.silu(m.a(x)) * F.silu(m.b(x))),
    "one half only": lambda m, x: m.out(F.relu(m.joined(x).chunk(2, -1)[0])),
    "broadcast gate": lambda m, x: m.out(F.silu(m.narrow(x)) * m.b(x)),
    "by shape": lambda m, x: m.out(F.relu(m.a(x)) if hasattr(x, "no") else m.a(x).tanh()),
    "by chance": lambda m, x: m.out((F.relu if random.random() < 2 else F.silu)(m.a(x))),
    "keeps its hidden state": keeps_its_hidden_state,
    "logs": logs,
}


def check_beside_stock(stock, x, mlps):
    ours, results = tx.nn.convert(copy.deepcopy(stock)), []
    for model in (stock, ours):
        torch.manual_seed(1)
        with count_products() as products:
            y = model(x)
        inputs = [x, *model.parameters()]
        results.append([y, torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True)])
    assert products.mlps == mlps
    torch.testing.assert_close(results[1], results[0])
    return ours


def rows(device, width=8):
    return torch.randn(2, 5, width, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("name", MLPS | LOOK_ALIKES)
def test_a_block_is_known_by_what_it_computes(device, name):
    stock = Block((MLPS | LOOK_ALIKES)[name]).to(device, torch.float64)
    assert check_beside_stock(stock, rows(device), name in MLPS).seen == stock.seen


@pytest.mark.parametrize(
    ("name", "is_known"),
    [(name, True) for name in ("gelu", "gelu_new", "gelu_fast", "gelu_python", "relu", "swish")]
    + [
        (name, True)
        for name in ("gelu_pytorch_tanh", "gelu_accurate", "silu", "quick_gelu", "relu2")
    ]
    + [(name, False) for name in ("gelu_10", "mish", "prelu", "laplace")],
)
def test_sequential_with_hugging_faces_activations(device, name, is_known):
    stock = nn.Sequential(nn.Linear(8, 12), transformers.activations.ACT2FN[name], nn.Linear(12, 4))
    # Its constant has ten digits, which fp64 can tell from GELU's.
    dtype = torch.float32 if name == "gelu_fast" else torch.float64
    check_beside_stock(stock.to(device, dtype), rows(device).to(dtype), is_known)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "fused_when"),
    [
        ("Mlp", {}, {False, True}),
        ("Mlp", {"drop": (0.0, 0.5)}, {False, True}),
        ("Mlp", {"drop": 0.5}, {False}),
        ("SwiGLU", {}, {False, True}),
        ("SwiGLU", {"norm_layer": nn.LayerNorm}, set()),
        ("GluMlp", {"act_layer": nn.SiLU}, {False, True}),
        ("GluMlp", {"act_layer": nn.GELU, "gate_last": False}, {False, True}),
        ("GluMlp", {}, set()),
    ],
)
def test_timm(device, name, options, fused_when, training):
    stock = getattr(pytest.importorskip("timm").layers, name)(8, 12, **options).train(training)
    check_beside_stock(stock.to(device, torch.float64), rows(device), training in fused_when)


@pytest.mark.parametrize(
    ("family", "mlps"),
    [
        (models.causal("Llama", mlp_bias=True), 2),
        *((models.causal(name), 2) for name in ("Mistral", "Qwen2", "Olmo", "Olmo2", "GPT2")),
        *((models.causal(name, head_dim=8), 2) for name in ("Qwen3", "Gemma")),
        (models.phi3, 2),
        (models.causal("BitNet"), 0),
    ],
)
def test_hugging_faces_models(device, family, mlps):
    stock = models.build(family, device).double()
    ours, tokens, results = tx.nn.convert(copy.deepcopy(stock)), models.tokens(device), []
    for model in (stock, ours):
        torch.manual_seed(1)  # GPT-2 has dropout.
        with count_products() as products:
            results.append(models.loss_and_gradients(model, tokens))
    assert products.mlps == mlps
    torch.testing.assert_close(results[1], results[0])


def test_only_the_layers_of_gemma_3n_without_sparsity(device):
    config = transformers.Gemma3nTextConfig(
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=2,
        num_kv_shared_layers=0,
        activation_sparsity_pattern=[0.9, 0.0],
    )
    block = transformers.models.gemma3n.modeling_gemma3n.Gemma3nTextMLP
    stock = nn.Sequential(block(config, 0), block(config, 1))
    check_beside_stock(stock.to(device, torch.float64), rows(device), 1)


def test_fx_and_torchscript_beside_an_mlp():
    stock, x = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8)), torch.randn(2, 8)
    traced = torch.fx.symbolic_trace(tx.nn.convert(copy.deepcopy(stock)))
    assert torch.equal(traced(x), stock(x))
    mixed = nn.Sequential(torch.jit.script(stock), torch.fx.symbolic_trace(stock), stock)
    expected = mixed(x)
    twin = copy.deepcopy(tx.nn.convert(mixed))
    with count_products() as products:
        torch.testing.assert_close(twin(x), expected)
    assert products.mlps == 1


def test_the_options_of_convert():
    stock, asked = models.llama(), []
    ours = tx.nn.convert(copy.deepcopy(stock), lambda _, m: not asked.append(m), blocks=False)
    assert {type(layer) for layer in asked} == {tx.nn.Linear}
    assert type(ours.model.layers[0].mlp) is type(stock.model.layers[0].mlp)
    untouched = tx.nn.convert(copy.deepcopy(stock), lambda *_: False)
    assert list(map(type, untouched.modules())) == list(map(type, stock.modules()))
    for option in ("blocks", "fuse_loss"):
        with pytest.raises(TypeError, match=f"expected {option} to be True or False, got 'no'"):
            tx.nn.convert(stock, **{option: "no"})
    with pytest.raises(TypeError, match="expected filter to be callable or None, got True"):
        tx.nn.convert(stock, True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("family", [models.gemma2, models.gpt2])
def test_copies_stay_fused_and_revert(family, duplicate):
    stock, tokens = family(), models.tokens("cpu")
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    twin = duplicate(tx.nn.convert(ours, fuse_loss=True))
    with count_products() as products:
        assert torch.equal(twin(tokens, labels=tokens).loss, ours(tokens, labels=tokens).loss)
    assert (products.mlps, products.losses) == (4, 2)
    torch.testing.assert_close(twin.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert list(map(type, tx.nn.revert(twin).modules())) == list(map(type, stock.modules()))
    assert b"torch_ext" not in pickle.dumps(twin)


def test_the_new_classes_pass_for_the_old(tmp_path):
    stock = models.llama()
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    for name in ("", "model.layers.0.mlp"):
        new, old = ours.get_submodule(name), stock.get_submodule(name)
        assert type(new) is not type(old)
        assert isinstance(new, type(old))
        assert str(type(new)) == str(type(old))
        assert inspect.signature(new.forward) == inspect.signature(old.forward)
        assert inspect.getsource(new.forward) == inspect.getsource(old.forward)
        assert inspect.getfile(type(new)) == inspect.getfile(type(old))
    assert type(ours.model.layers[0].mlp) is type(ours.model.layers[1].mlp)
    assert repr(ours) == repr(stock)
    ours.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "eager"
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (type(loaded), loaded.config.architectures) == (type(stock), ["LlamaForCausalLM"])
    tokens = models.tokens("cpu")
    rebuilt = type(ours).from_pretrained(tmp_path).train()
    torch.testing.assert_close(rebuilt(tokens, labels=tokens)[:2], stock(tokens, labels=tokens)[:2])
