"""Converted mixtures of experts beside the stock ones, both judged against fp64."""

import copy

import pytest
import torch

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.mixtures import build, converted
from tests.helpers.models import PRECISIONS, assert_generates_alike
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate

FUSED = [mixtures.qwen3, mixtures.mixtral, mixtures.olmoe, mixtures.deepseek, mixtures.gpt_oss]
PATHS = [mixtures.qwen3, mixtures.gpt_oss, mixtures.mish]


def step(model, tokens, autocast=False, result="logits"):
    """An fp64 model has an fp32 loss, which is no reference for another of fp32."""
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        output = model(tokens, labels=tokens, use_cache=False)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    output.loss.backward()
    return {result: output[result].detach()} | {name: p.grad for name, p in trained.items()}


def check_step(ours, stock, precision="fp32"):
    """Returns our counts."""
    tokens, exact = models.tokens(stock.device), copy.deepcopy(stock).double()
    with count_products() as products:
        actual = step(ours, tokens, precision == "autocast")
    expected = step(stock, tokens, precision == "autocast")
    assert_as_accurate(actual, expected, step(exact, tokens), PRECISIONS[precision][1])
    return products


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", [*FUSED, mixtures.mish])
def test_the_logits_and_every_gradient(device, family, precision):
    stock = build(family, device).to(PRECISIONS[precision][0])
    products = check_step(converted(stock), stock, precision)
    # Each of two layers has two grouped products, and each of those two gradients.
    assert products.mixtures == 2 if family in FUSED else products.grouped == 12


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", PATHS)
def test_checkpointing(device, family, reentrant):
    stock = build(family, device)
    ours = converted(stock)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    products = check_step(ours, stock, "autocast")
    assert products.mixtures == 4 if family in FUSED else products.grouped == 16


@pytest.mark.parametrize("family", PATHS)
def test_generate(device, family):
    stock = build(family, device).eval()
    ours = copy.deepcopy(stock)
    ours.set_experts_implementation(mixtures.DEFAULT)
    products = assert_generates_alike(tx.nn.convert(ours), stock, beams=1)
    assert products.mixtures == 2 * 4 if family in FUSED else products.grouped == 4 * 4
    assert ours.get_experts_implementation() == {"": "torch_ext"}


@pytest.mark.parametrize("family", PATHS)
def test_compiling_breaks_no_graph(device, family, fresh_compiler):
    stock = build(family, device).bfloat16()
    ours, graphs = converted(stock, fuse_loss=True), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    ours.compile(backend=backend, fullgraph=True)
    tokens, exact = models.tokens(device), copy.deepcopy(stock).double()
    steps = [step(model, tokens, result="loss") for model in (ours, stock, exact)]
    assert_as_accurate(*steps, torch.bfloat16)
    assert ("torch_ext.moe" if family in FUSED else "torch_ext._grouped_gemm") in graphs[-1]


@pytest.mark.parametrize("convert_first", [False, True])
def test_adapters_on_the_experts(device, convert_first):
    peft = pytest.importorskip("peft")
    initial = build(mixtures.qwen3, device)

    def adapted(model):
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        options = {"target_modules": [], "target_parameters": targets, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))

    stock = adapted(copy.deepcopy(initial))
    ours = adapted(converted(initial)) if convert_first else converted(stock)
    assert check_step(ours, stock).mixtures == 2
    assert tx.nn.revert(ours).get_experts_implementation() == {"": "eager"}
