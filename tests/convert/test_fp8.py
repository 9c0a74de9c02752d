"""convert(precision="fp8"), through Transformers and PEFT."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.fp8 import error_of
from tests.helpers.products import count_products
from torch_ext._layers import precision

# test_convert_warnings.py has those.
pytestmark = pytest.mark.filterwarnings("ignore:torch_ext. .* is not honoured")

TOO_SMALL, OUTPUT, ROUTER = "is too small to gain", "is the output layer", "is a router"


@pytest.fixture
def any_width(monkeypatch):
    """Lets the tiny models' layers count as large enough."""
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)


def in_fp8(model, **options):
    return tx.nn.convert(copy.deepcopy(model), precision="fp8", **options)


def left_out(model, *inputs):
    return {each.name: each.reason for each in tx.nn.coverage(model, *inputs).not_fp8}


def assert_follows(ours, stock, tokens, bound=0.15):
    losses = [model(tokens, labels=tokens).loss for model in (ours, stock)]
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.005)
    found, wanted = (
        torch.cat([g.flatten() for g in models.gradients(m).values() if g is not None])
        for m in (ours, stock)
    )
    assert 0.002 < error_of(found, wanted.double()) < bound


def test_a_llama_of_real_width(device):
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


@pytest.mark.parametrize("family", [models.llama, models.gpt2, models.phi3, models.gemma2])
@pytest.mark.parametrize("blocks", [True, False])
def test_families(device, any_width, family, blocks):
    stock, tokens = models.build(family, device), models.tokens(device)
    ours = in_fp8(stock, blocks=blocks)
    assert left_out(ours, tokens) == {"lm_head": OUTPUT}
    with count_products() as products:
        ours(tokens)
    assert (products.count, products.mlps) == (1, 2 * blocks)
    assert_follows(ours, stock, tokens)


@pytest.mark.parametrize("family", [mixtures.qwen3, mixtures.gpt_oss])
def test_experts(device, any_width, family):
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


def test_which_layers_stay(any_width):
    model = in_fp8(Handmade(), filter=lambda name, layer: name != "skipped")
    report = tx.nn.coverage(model, torch.randn(3, 8))
    assert report.fp8 == ("mixture.experts.0", "gate")
    assert {each.name: each.reason for each in report.not_fp8} == {
        **dict.fromkeys(["head", "tied", "last"], OUTPUT),
        **dict.fromkeys(["mixture.gate", "router.0"], ROUTER),
        "wide": precision.SPECIAL,
    }
    assert tx.nn.revert(model).own.precision == "highest"


def test_a_block_alone_has_no_output_layer(device, any_width):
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


def test_copies_a_second_convert_and_revert(device, any_width):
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


def test_a_head_in_fp8_keeps_the_loss_apart(any_width):
    model, tokens = in_fp8(models.llama(), fuse_loss=True), models.tokens("cpu")
    model.lm_head.precision = "fp8"
    assert [each.reason for each in tx.nn.coverage(model, tokens, labels=tokens).unfused] == [
        "lm_head is in FP8"
    ]


def test_lora(device, monkeypatch):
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
def test_checkpointing_changes_no_bit(device, any_width, reentrant):
    ours, tokens = in_fp8(models.build(models.llama, device)), models.tokens(device)
    saving = copy.deepcopy(ours)
    saving.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in ours, saving:
        model(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(models.gradients(saving), models.gradients(ours), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "torch_ext"])
def test_compiled(device, any_width, fresh_compiler, backend):
    stock, tokens = models.build(models.llama, device), models.tokens(device)
    ours = in_fp8(stock, fuse_loss=True)
    ours.compile(backend=backend, fullgraph=True)
    assert_follows(ours, stock, tokens)
    with count_products() as products:
        ours(tokens, labels=tokens)
    assert products.scaled == 2 * (4 + 2)


def test_a_grad_scaler_sees_an_overflow(device, any_width):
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
