"""convert beside PEFT's adapters and a script's own, against the stock model."""

import copy
import re

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ext as tx
from tests.helpers import models
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.models import PRECISIONS
from tests.helpers.products import operators_of
from tests.helpers.support import assert_as_accurate

pytestmark = pytest.mark.usefixtures("rewrites_of_a_gpu")
qwen2, qwen3 = models.causal("Qwen2"), models.causal("Qwen3", head_dim=16)
ALL = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
CONFIGS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "biases": {"lora_bias": True, "bias": "all"},
    "ranks by layer": {"rank_pattern": {"k_proj": 9, "layers.1.mlp.up_proj": 1}},
    "only some": {"target_modules": ["q_proj", "v_proj", "gate_proj"], "layers_to_transform": [1]},
    "dropout": {"lora_dropout": 0.25},
}


def adapted(model, **options):
    config = peft.LoraConfig(**ALL | {"init_lora_weights": False} | options)
    return models.with_small_adapters(peft.get_peft_model(model, config))


def step(model, tokens, autocasts=False):
    torch.manual_seed(1)
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocasts):
        loss = model(tokens, labels=tokens).loss
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {
        k: x for k, x in models.gradients(model).items() if x is not None
    }


def assert_like_stock(ours, stock, tokens, precision="fp32"):
    outcomes = [step(model, tokens, precision == "autocast") for model in (ours, stock)]
    exact = step(copy.deepcopy(stock).double(), tokens)
    assert_as_accurate(*outcomes, exact, PRECISIONS[precision][1])


def summary(model, tokens):
    return tx.nn.coverage(model, tokens).summary


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", [qwen3, models.phi3, models.gemma2, models.gpt2, models.bert])
def test_against_peft(device, family, precision):
    base, tokens = models.build(family, device).to(PRECISIONS[precision][0]), models.tokens(device)
    stock = adapted(base, fan_in_fan_out=family is models.gpt2)
    ours = tx.nn.convert(copy.deepcopy(stock))
    assert_like_stock(ours, stock, tokens, precision)
    assert re.search(r"2 of \d MLPs.* (\d+) of \1 adapters", summary(ours, tokens))


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("convert_first", [False, True])
def test_options(device, config, convert_first):
    base, tokens = models.build(qwen2, device), models.tokens(device)
    first = tx.nn.convert(copy.deepcopy(base)) if convert_first else copy.deepcopy(base)
    stock, ours = adapted(base, **CONFIGS[config]), adapted(first, **CONFIGS[config])
    ours.load_state_dict(stock.state_dict())
    ours = ours if convert_first else tx.nn.convert(ours)
    torch.testing.assert_close(step(ours, tokens), step(stock, tokens))
    assert re.search(
        r"2 of 2 MLPs, 5 of 5 norms, 2 of 2 rotations, (\d+) of \1 adapters", summary(ours, tokens)
    )


def batched_gradients(loss, leaves):
    return torch.autograd.grad(loss, leaves, loss.new_tensor([1, -2]), is_grads_batched=True)


def second_derivatives(loss, leaves):
    grads = torch.autograd.grad(loss, leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in grads), leaves)


@pytest.mark.parametrize("derive", [batched_gradients, second_derivatives])
@pytest.mark.parametrize("config", ["plain", "biases", "dropout"])
def test_derivatives_beyond_a_plain_backward_pass(device, config, derive):
    base, tokens = models.build(qwen2, device), models.tokens(device)
    base.set_attn_implementation("eager")
    stock = adapted(base, **CONFIGS[config])

    def derivatives(model):
        torch.manual_seed(1)
        leaves = [x for x in model.parameters() if x.requires_grad]
        return derive(model(tokens, labels=tokens).loss, leaves)

    ours = tx.nn.convert(copy.deepcopy(stock))
    for actual, expected in zip(derivatives(ours), derivatives(stock), strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_layer_is_a_few_operators(device, dropout):
    model = tx.nn.convert(adapted(models.build(qwen3, device).bfloat16(), lora_dropout=dropout))
    layer, x = model.base_model.model.model.layers[0], torch.randn(2, 9, 32, device=device)
    x = x.bfloat16().requires_grad_()
    tables = [torch.randn(1, 9, 16, device=device).bfloat16() for _ in range(2)]
    with torch.autocast(device, torch.bfloat16):
        ours, others = operators_of(lambda: layer(x, position_embeddings=tables))
    assert ours == ["_projections", "_lora_linear", "_norm", "_lora_mlp"]
    assert not {"add", "mul", "linear", "_to_copy", "dropout"} & set(others)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "options", [{}, {"target_modules": ["q_proj", "v_proj"]}, {"lora_dropout": 0.1}], ids=str
)
def test_new_adapters_change_no_bit(device, precision, options):
    base, tokens = models.build(qwen3, device).to(PRECISIONS[precision][0]), models.tokens(device)
    plain = tx.nn.convert(copy.deepcopy(base))
    ours = tx.nn.convert(adapted(base, init_lora_weights=True, **options))
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        logits = ours(tokens).logits
        assert_same_bits(logits, plain(tokens).logits)
        with torch.no_grad(), ours.disable_adapter():
            assert_same_bits(logits, ours(tokens).logits)


def with_two_adapters(base):
    options = {"init_lora_weights": True, "lora_dropout": 0.1}
    model = adapted(base, **options)
    model.add_adapter("other", peft.LoraConfig(**ALL | options))
    model.base_model.set_adapter(["default", "other"])
    return model


@pytest.mark.parametrize(
    ("family", "adapt"),
    [
        (models.gpt2, lambda x: adapted(x, init_lora_weights=True, fan_in_fan_out=True)),
        (models.phi3, lambda x: adapted(x, init_lora_weights=True, lora_dropout=0.1)),
        (
            qwen3,
            lambda x: peft.get_peft_model(
                x, peft.AdaLoraConfig(total_step=9, target_modules="all-linear")
            ),
        ),
        (qwen3, with_two_adapters),
    ],
    ids=["Conv1D", "a joined gate with dropout", "AdaLoRA", "two with dropout"],
)
def test_a_reference_pass_rounds_as_a_new_policy(device, family, adapt):
    model = tx.nn.convert(adapt(models.build(family, device).bfloat16()))
    logits = model(tokens := models.tokens(device)).logits
    with torch.no_grad(), model.disable_adapter():
        assert_same_bits(logits, model(tokens).logits)


def test_a_joined_gate_has_one_mask(device):
    stock, tokens = (
        adapted(models.build(models.phi3, device), lora_dropout=0.25),
        models.tokens(device),
    )
    ours = tx.nn.convert(copy.deepcopy(stock))
    torch.testing.assert_close(step(ours, tokens), step(stock, tokens))
    assert "2 of 2 MLPs" in summary(ours, tokens)


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x)


def keys_first(m, x):
    k, q = m.k(h := x.tanh()), m.q(x)
    return F.scaled_dot_product_attention(q, k, m.v(h))


@pytest.mark.parametrize(
    "formula",
    [
        keys_first,
        lambda m, x: m.v(m.q(x) * F.silu(m.k(x))),
        lambda m, x: m.q(x) + F.dropout(x),
        lambda m, x: m.q(x) * torch.rand_like(x) * m.k(x),
    ],
    ids=["keys first", "up first", "a residual's dropout", "noise between"],
)
def test_masks_are_drawn_in_the_programs_order(device, formula):
    stock = adapted(Block(formula).to(device), target_modules=["q", "k", "v"], lora_dropout=0.3)
    ours, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(2, 5, 16, device=device)
    results = [torch.manual_seed(1) and model(x.requires_grad_()) for model in (ours, stock)]
    torch.testing.assert_close(*results)


def test_changes_take_effect_at_once(device):
    stock, tokens = adapted(models.build(models.llama, device)), models.tokens(device)
    stock.add_adapter(
        "other",
        peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False),
    )
    ours = tx.nn.convert(copy.deepcopy(stock))
    for change in [
        lambda model: None,
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.base_model.model.model.layers[1].mlp.up_proj.scale_layer(3.0),
    ]:
        for model in (ours, stock):
            change(model)
            model.enable_input_require_grads()
        torch.testing.assert_close(step(ours, tokens), step(stock, tokens))
        assert "2 of 2 MLPs" in summary(ours, tokens)
    torch.testing.assert_close(*(x.merge_and_unload()(tokens).logits for x in (ours, stock)))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**ALL, use_dora=True, init_lora_weights=False),
        peft.LoHaConfig(r=4, target_modules=["q_proj", "up_proj"], init_weights=False),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["DoRA", "LoHa", "IA3"],
)
def test_other_methods_stay_right(device, config):
    stock, tokens = (
        peft.get_peft_model(models.build(models.llama, device), config),
        models.tokens(device),
    )
    ours = tx.nn.convert(copy.deepcopy(stock))
    assert_like_stock(ours, stock, tokens)
    assert all(
        isinstance(x.base_layer, tx.nn.Linear) for x in ours.modules() if "base_layer" in x._modules
    )


def test_a_filter_keeps_an_adapter_in_fp32(device):
    stock, x = lone_layer(device), torch.randn(9, 16, device=device).bfloat16()
    ours = tx.nn.convert(copy.deepcopy(stock), lambda name, _: "base_layer" not in name)
    assert "_lora_linear" not in operators_of(lambda: ours(x))[0]
    assert_same_bits(ours(x), stock(x))


def test_fp32_adapters_keep_their_range_beside_fp16(device):
    stock, tokens = adapted(models.build(models.llama, device).half()), models.tokens(device)
    for name, x in stock.named_parameters():
        x.data.mul_(1e-7 if "lora_B" in name else 1)
    ours = tx.nn.convert(copy.deepcopy(stock))
    assert_as_accurate(
        *(step(x, tokens) for x in (ours, stock, copy.deepcopy(stock).double())), torch.float16
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(device, reentrant):
    model, tokens = (
        tx.nn.convert(adapted(models.build(qwen3, device), lora_dropout=0.3)),
        models.tokens(device),
    )
    model.enable_input_require_grads()
    expected = step(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_bits(step(model, tokens), expected)


def test_what_peft_saves_is_unchanged(device, tmp_path):
    base, tokens = models.build(models.llama, device), models.tokens(device)
    stock = adapted(copy.deepcopy(base))
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    step(ours, tokens)
    for name, model in [("ours", ours), ("stock", stock)]:
        model.save_pretrained(tmp_path / name)
    files = [
        (tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("ours", "stock")
    ]
    assert files[0] == files[1]
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "ours")
    assert_same_bits(loaded(tokens).logits, stock(tokens).logits)


class OwnAdapter(nn.Module):
    def __init__(self, base, formula):
        super().__init__()
        self.base, self.formula = base.requires_grad_(False), formula
        self.a = nn.Linear(base.in_features, 3, bias=False)
        self.b = nn.Linear(3, base.out_features, bias=False)

    def forward(self, x):
        return self.formula(self, x)


def in_place(m, x):
    y = m.base(x)
    y += m.b(m.a(x)) * 2
    return y


def masked(x):
    masked = x.clone()
    masked[..., :8] = 0
    return masked


FORMULAS = {
    "a masked input": (lambda m, x: m.base(x) + m.b(m.a(masked(x))), False),
    "a masked base": (lambda m, x: m.base(masked(x)) + m.b(m.a(x)), False),
    "a quantised base": (lambda m, x: m.base(x.to(torch.int8).to(x.dtype)) + m.b(m.a(x)), False),
    "layers": (lambda m, x: m.base(x) + 2.0 * m.b(m.a(x)), True),
    "matrices": (lambda m, x: (x @ m.a.weight.T @ m.b.weight.T) * 8 / 3 + m.base(x), True),
    "scaled inside": (
        lambda m, x: m.base(x) + F.linear(F.linear(x, m.a.weight) * 3, m.b.weight),
        True,
    ),
    "in place": (in_place, True),
    "activated": (lambda m, x: m.base(x) + m.b(m.a(x).tanh()), False),
    "another input": (lambda m, x: m.base(x) + m.b(m.a(x.detach())), False),
    "subtracted": (lambda m, x: m.base(x) - m.b(m.a(x)), False),
    "reads its thin product": (
        lambda m, x: (m.base(x) + m.b(s := m.a(x))) * (1 + s[..., :1]),
        False,
    ),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_scripts_own_adapters(device, formula):
    stock, tokens, (function, is_lora) = models.llama(), models.tokens(device), FORMULAS[formula]
    for parent in list(stock.model.layers.modules()):
        for name, layer in parent.named_children():
            if name.endswith("_proj"):
                setattr(parent, name, OwnAdapter(layer, function))
    ours = tx.nn.convert(copy.deepcopy(stock.to(device)))
    assert_like_stock(ours, stock, tokens)
    assert bool(re.search("2 of 2 MLPs.* 14 of 14 adapters", summary(ours, tokens))) == is_lora


def lone_layer(device):
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    return peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)).to(device, torch.bfloat16), config)


def test_the_input_may_be_overwritten_as_beside_peft(device):
    stock, start = lone_layer(device), torch.randn(9, 16, device=device).bfloat16()
    ours = tx.nn.convert(copy.deepcopy(stock))

    def gradients(model, dtype=torch.bfloat16):
        x = start.to(dtype, copy=True)
        x += model(x.clone() if dtype == torch.float64 else x)
        return torch.autograd.grad(x.sum(), [p for p in model.parameters() if p.requires_grad])

    exact = gradients(copy.deepcopy(stock).double(), torch.float64)
    assert_as_accurate(gradients(ours), gradients(stock), exact, torch.bfloat16)
    assert summary(ours, start) == "Fused: 1 of 1 adapters"


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_under_the_users_compiler(device, dropout):
    stock, tokens = (
        adapted(models.build(models.llama, device), lora_dropout=dropout),
        models.tokens(device),
    )
    ours, graphs = tx.nn.convert(copy.deepcopy(stock)), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(step(ours, tokens), step(stock, tokens))
    assert [each.count("_lora_mlp.default(") for each in graphs] == [0 if dropout else 2]
