"""convert(precision="fp8"), through Transformers and PEFT."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from torch import nn

import torch_ext as tx
from benchmarks.steps.fp8_recipe import emulate_fp8
from tests.helpers import lowering, mixtures, models
from tests.helpers.fp8 import error_of
from tests.helpers.products import count_products
from torch_ext._layers import precision

# test_warnings.py has those.
pytestmark = pytest.mark.filterwarnings("ignore:torch_ext. .* is not honoured")

TOO_SMALL, OUTPUT, ROUTER = "is too small to gain", "is the output layer", "is a router"


def in_fp8(model, **options):
    return tx.nn.convert(copy.deepcopy(model), precision="fp8", **options)


def left_out(model, *inputs):
    return {each.name: each.reason for each in tx.nn.coverage(model, *inputs).not_fp8}


def errors_of(model, stock):
    found, wanted = map(models.gradients, (model, stock))
    return {k: float(error_of(found[k], x.double())) for k, x in wanted.items() if x is not None}


def assert_follows(ours, stock, tokens, bound=0.15):
    losses = [model(tokens, labels=tokens).loss for model in (ours, stock)]
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.005)
    found, wanted = (
        torch.cat([g.flatten() for g in models.gradients(m).values() if g is not None])
        for m in (ours, stock)
    )
    assert 0.002 < error_of(found, wanted.double()) < bound
    for name, error in errors_of(ours, stock).items():
        # The softmax magnifies the errors of q and k.
        assert error < (2 if re.search(r"\.[qk]_", name) else 1.25) * bound, name


def test_a_step_of_real_size_against_bf16(hopper):
    """Each tensor is as close to bf16's as the recipe in plain PyTorch brings it."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=4096)
    with torch.device(hopper):
        stock = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.randint(4096, (4, 2048))
    ours, recipe = in_fp8(stock, fuse_loss=True), copy.deepcopy(stock)
    emulate_fp8(recipe)
    losses = [model(tokens, labels=tokens).loss for model in (ours, recipe, stock)]
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[2].item(), rel=0.001)
    inherent = errors_of(recipe, stock)
    for name, error in errors_of(ours, stock).items():
        assert 0.02 < error < min(1.15 * inherent[name], 0.3), name


def test_a_llama_of_real_width(device, monkeypatch):
    monkeypatch.setattr(precision, "MIN_ROWS", 0)
    sizes = {"hidden_size": 1664, "intermediate_size": 1664, "vocab_size": 1700}
    config = transformers.LlamaConfig(**models.DECODER | sizes | {"num_hidden_layers": 1})
    stock = transformers.LlamaForCausalLM(config).to(device)
    ours, tokens = in_fp8(stock, fuse_loss=True), models.tokens(device)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    report = tx.nn.coverage(ours, tokens, labels=tokens)
    layer = "model.layers.0.self_attn."
    assert left_out(ours, tokens) == {
        layer + "k_proj": TOO_SMALL,
        layer + "v_proj": TOO_SMALL,
        "lm_head": OUTPUT,
    }
    # Some versions of Transformers multiply for the rotary embedding.
    assert report.share > 0.9999 and (report.unfused, len(report.fp8)) == ((), 5)
    assert report.flops == tx.nn.coverage(stock, tokens, labels=tokens).flops
    assert "5 of 8 layers run in FP8" in str(report)
    with count_products() as products:
        ours(tokens, labels=tokens)
    assert (products.mlps, products.losses, products.count, products.scaled) == (1, 1, 2, 4)
    assert_follows(ours, stock, tokens)


WIDE = {"hidden_size": 256, "intermediate_size": 384}


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize(
    ("family", "features"),
    [
        (models.causal("Llama", **WIDE), "[norm, one launch, rotation, fp8]"),
        (
            models.causal("Qwen3", **WIDE, head_dim=64),
            "[norm, one launch, norm of heads, rotation, fp8]",
        ),
        (models.causal("Gemma2", **WIDE, head_dim=64), "[norm, one launch, rotation, fp8]"),
        (models.causal("Phi3", **WIDE), "[norm, fp8]"),
    ],
)
def test_a_whole_layer_is_fused(
    device, fp8_at_any_size, rewrites_of_a_gpu, family, features, autocasts
):
    """Each tensor is as close to stock's as the separate layers bring it."""
    stock, tokens = models.build(family, device), models.tokens(device).repeat(8, 1)
    stock = stock if autocasts else stock.bfloat16()
    ours, apart = in_fp8(stock), in_fp8(stock, blocks=False)
    with lowering.projections() as joined, torch.autocast(device, torch.bfloat16, autocasts):
        losses = [model(tokens, labels=tokens).loss for model in (ours, apart, stock)]
    sum(losses).backward()
    assert set(joined) == {features, "[its norm]"}
    assert losses[0].item() == pytest.approx(losses[2].item(), rel=0.005)
    inherent = errors_of(apart, stock)
    for name, error in errors_of(ours, stock).items():
        assert 0.002 < error < 1.5 * inherent[name], name
    report = tx.nn.coverage(ours, tokens)
    assert (report.unfused, [each.name for each in report.not_fp8]) == ((), ["lm_head"])
    assert report.flops == tx.nn.coverage(stock, tokens).flops


def test_narrow_keys_and_values_follow_their_queries(monkeypatch):
    monkeypatch.setattr(precision, "MIN_WIDTH", 100)
    stock, tokens = models.causal("Llama", **WIDE)(), models.tokens("cpu")
    assert left_out(in_fp8(stock), tokens) == {"lm_head": OUTPUT}
    for options in {"filter": lambda name, _: "q_proj" not in name}, {"blocks": False}:
        alone = left_out(in_fp8(stock, **options), tokens)
        assert alone["model.layers.0.self_attn.k_proj"] == TOO_SMALL


@pytest.mark.parametrize("way", ["hooked", "compiled", "exported"])
def test_narrow_keys_and_values_keep_their_type_where_nothing_joins_them(
    device, monkeypatch, rewrites_of_a_gpu, fresh_compiler, way
):
    """Each would quantise the input for itself, which is slower than 16 bits."""
    monkeypatch.setattr(precision, "MIN_WIDTH", 100)
    monkeypatch.setattr(precision, "MIN_ROWS", 0)
    ours, tokens = (
        in_fp8(models.build(models.causal("Llama", **WIDE), device)),
        models.tokens(device),
    )
    assert left_out(ours, tokens) == {"lm_head": OUTPUT}
    if way == "hooked":
        for layer in ours.model.layers:
            layer.self_attn.k_proj.register_forward_hook(lambda *_: None)
    elif way == "compiled":
        ours.compile(backend="aot_eager", fullgraph=True)
    else:
        ours = torch.export.export(ours, (tokens,), {"use_cache": False}).module()
    ours(tokens, use_cache=False)  # A first call compiles.
    with count_products() as products:
        ours(tokens, use_cache=False)
    # q, o and the MLP's two of each layer, and k, v and the output layer.
    assert (products.scaled, products.count) == (2 * 4, 2 * 2 + 1)


def test_a_layer_of_odd_width_is_not_joined_with_the_next(
    device, fp8_at_any_size, rewrites_of_a_gpu
):
    class Factorised(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.u, self.v = nn.LayerNorm(128), nn.Linear(128, 72), nn.Linear(72, 128)
            self.mlp = models.causal("Llama", hidden_size=128)().model.layers[0].mlp

        def forward(self, x):
            x = x + self.v(self.u(x))
            return x + self.mlp(self.norm(x))

    stock, x = Factorised().to(device), torch.randn(2, 9, 128, device=device, requires_grad=True)
    with lowering.projections() as joined:
        assert error_of(in_fp8(stock)(x), stock(x).double()) < 0.05
    assert joined == ["[its norm]"]


@pytest.mark.parametrize("family", [models.llama, models.gpt2, models.phi3, models.gemma2])
@pytest.mark.parametrize("blocks", [True, False])
def test_families(device, fp8_at_any_size, family, blocks):
    stock, tokens = models.build(family, device), models.tokens(device)
    ours = in_fp8(stock, blocks=blocks)
    assert left_out(ours, tokens) == {"lm_head": OUTPUT}
    with count_products() as products:
        ours(tokens)
    assert (products.count, products.mlps) == (1, 2 * blocks)
    assert_follows(ours, stock, tokens)


@pytest.mark.parametrize("family", [mixtures.qwen3, mixtures.gpt_oss])
def test_experts(device, fp8_at_any_size, family):
    stock, tokens = mixtures.build(family, device), models.tokens(device)
    ours = in_fp8(stock)
    assert sum(name.endswith("experts") for name in tx.nn.coverage(ours, tokens).fp8) == 2
    with count_products() as products:
        ours(tokens)
    assert (products.mixtures, products.scaled) == (2, 2 * (4 + 2))
    assert_follows(ours, stock, tokens)
    unusual = left_out(in_fp8(mixtures.build(mixtures.mish, device)), tokens)
    assert unusual["model.layers.0.mlp.experts"] == precision.SPECIAL


class Handmade(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 8)
        self.table = nn.Embedding(8, 8)
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.table.weight
        self.mixture = nn.ModuleDict(
            {"gate": nn.Linear(8, 8), "experts": nn.ModuleList([nn.Linear(8, 8)])}
        )
        self.router = nn.Sequential(nn.Linear(8, 8))
        self.gate, self.wide, self.skipped = (
            nn.Linear(8, 8),
            nn.Linear(8, 8).double(),
            nn.Linear(8, 8),
        )
        self.own = nn.Linear(8, 8)
        self.own.precision = "highest"
        self.last = nn.Linear(8, 8)

    def forward(self, x):
        return self.own(self.gate(x))


def test_which_layers_stay(fp8_at_any_size):
    model = in_fp8(Handmade(), filter=lambda name, layer: name != "skipped")
    report = tx.nn.coverage(model, torch.randn(3, 8))
    assert report.fp8 == ("mixture.experts.0", "gate")
    assert {each.name: each.reason for each in report.not_fp8} == {
        **dict.fromkeys(["head", "tied", "last"], OUTPUT),
        **dict.fromkeys(["mixture.gate", "router.0"], ROUTER),
        "wide": precision.SPECIAL,
    }
    assert tx.nn.revert(model).own.precision == "highest"


def test_a_block_alone_has_no_output_layer(device, fp8_at_any_size):
    block = in_fp8(nn.Sequential(nn.Linear(20, 50), nn.GELU(), nn.Linear(50, 20)).to(device))
    up, _, down = block
    x = torch.randn(9, 20, device=device)
    options = {"up_bias": up.bias, "down_bias": down.bias, "activation": "gelu", "precision": "fp8"}
    assert torch.equal(block(x), tx.mlp(x, up.weight, down.weight, **options))
    assert in_fp8(nn.Linear(4, 4)).precision == "fp8"
    down.precision = None
    assert [each.reason for each in tx.nn.coverage(block, x).unfused] == [
        "has only some layers in FP8"
    ]
    assert torch.equal(block(x), down(block[1](tx.linear(x, up.weight, up.bias, precision="fp8"))))
    assert left_out(block.double(), x.double()) == {"0": precision.SPECIAL}


def test_copies_a_second_convert_and_revert(device, fp8_at_any_size):
    stock, tokens = mixtures.build(mixtures.mixtral, device), models.tokens(device)
    ours = in_fp8(stock)
    logits = ours(tokens).logits
    for other in (
        pickle.loads(pickle.dumps(ours)),
        in_fp8(mixtures.converted(stock)),
        mixtures.converted(ours),
    ):
        assert torch.equal(other(tokens).logits, logits)
    tx.nn.revert(ours)
    assert torch.equal(ours(tokens).logits, stock(tokens).logits)
    assert [set(vars(m)) for m in ours.modules()] == [set(vars(m)) for m in stock.modules()]


def test_a_head_in_fp8_keeps_the_loss_apart(fp8_at_any_size):
    model, tokens = in_fp8(models.llama(), fuse_loss=True), models.tokens("cpu")
    model.lm_head.precision = "fp8"
    assert [each.reason for each in tx.nn.coverage(model, tokens, labels=tokens).unfused] == [
        "lm_head is in FP8"
    ]


def test_lora(device, fp8_at_any_size, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(precision, "MIN_WIDTH", 8)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(models.build(models.llama, device), config)
    ours, tokens = in_fp8(stock), models.tokens(device)
    assert [name.rpartition(".")[2] for name in tx.nn.coverage(ours, tokens).fp8] == [
        "base_layer"
    ] * 14
    assert_follows(ours, stock, tokens, bound=0.2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, fp8_at_any_size, reentrant):
    ours, tokens = in_fp8(models.build(models.llama, device)), models.tokens(device)
    saving = copy.deepcopy(ours)
    saving.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in ours, saving:
        model(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(models.gradients(saving), models.gradients(ours), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "torch_ext"])
def test_compiled(device, fp8_at_any_size, fresh_compiler, backend):
    stock, tokens = models.build(models.llama, device), models.tokens(device)
    ours = in_fp8(stock, fuse_loss=True)
    ours.compile(backend=backend, fullgraph=True)
    assert_follows(ours, stock, tokens)
    with count_products() as products:
        ours(tokens, labels=tokens)
    assert products.scaled == 2 * (4 + 2)


@pytest.mark.parametrize("family", [models.llama, models.gpt2, mixtures.qwen3])
def test_a_call_with_few_rows_runs_in_16_bits(hopper, fp8_at_any_size, monkeypatch, family):
    stock, tokens = models.build(family, hopper).bfloat16(), models.tokens(hopper)
    monkeypatch.setattr(precision, "MIN_ROWS", tokens.numel() // 2)
    ours, plain = in_fp8(stock), tx.nn.convert(stock)
    for batch, are_few in (tokens, True), (tokens.repeat(16, 1), False), (tokens, True):
        with count_products() as products:
            logits = ours(batch).logits
        assert (products.scaled == 0, torch.equal(logits, plain(batch).logits)) == (are_few,) * 2
        report = tx.nn.coverage(ours, batch)
        reasons = {each.reason for each in report.not_fp8}
        assert (not report.fp8, precision.FEW_ROWS in reasons) == (are_few,) * 2
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(each.eval().generate(tokens, **options) for each in (ours, plain)))


def test_few_rows_stay_in_fp8_where_that_was_asked_for(hopper, monkeypatch):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)
    x, invariant = torch.randn(3, 8, device=hopper), tx.nn.Linear(8, 8, split_k=1, device=hopper)
    for layer in tx.nn.Linear(8, 8, precision="fp8", device=hopper), in_fp8(invariant):
        with count_products() as products:
            layer(x)
        assert products.scaled == 1


def test_compiled_and_exported_with_any_count_of_rows(device, monkeypatch, fresh_compiler):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)
    monkeypatch.setattr(precision, "MIN_ROWS", 2)
    layer, x = in_fp8(nn.Linear(16, 16, device=device)), torch.randn(9, 16, device=device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(torch.equal(compiled(x[:rows]), layer(x[:rows])) for rows in (9, 3, 8))
    program = torch.export.export(layer, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert torch.equal(program.module()(x), layer(x))


def test_a_grad_scaler_sees_an_overflow(device, fp8_at_any_size):
    model, tokens = in_fp8(models.build(models.llama, device)), models.tokens(device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device, 2.0**40),
    )
    with torch.autocast(device, torch.float16):
        loss = model(tokens, labels=tokens).loss
    scaler.scale(loss).backward()
    assert not model.model.layers[0].mlp.up_proj.weight.grad.isfinite().all()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39


def test_a_bad_precision_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(
        ValueError, match="convert: expected precision to be None or 'fp8', got 'int8'"
    ):
        tx.nn.convert(model, precision="int8")
    assert type(model[0]) is nn.Linear
