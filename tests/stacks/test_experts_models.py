"""Converted mixtures of experts beside the stock ones, both judged against fp64."""

import copy
import pickle

import peft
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


def adapted(model, targets=("experts.gate_up_proj", "experts.down_proj"), **options):
    torch.manual_seed(1)
    config = {
        "r": 2,
        "target_modules": [],
        "target_parameters": list(targets),
        "init_lora_weights": False,
    }
    return models.with_small_adapters(
        peft.get_peft_model(model, peft.LoraConfig(**config | options))
    )


def count_calls(model, names):
    """In one step. PEFT adds an adapter to its weight with baddbmm."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model, models.tokens(model.device))
    model.zero_grad()
    return [sum(event.name == name for event in profile.events()) for name in names]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", PATHS)
@pytest.mark.parametrize("convert_first", [False, True])
def test_adapters_on_the_experts(device, family, precision, convert_first):
    initial = build(family, device).to(PRECISIONS[precision][0])
    stock = adapted(copy.deepcopy(initial))
    ours = adapted(converted(initial)) if convert_first else converted(stock)
    fused, sums = count_calls(ours, ["torch_ext::_lora_moe_backward", "aten::baddbmm"])
    assert (fused > 0) == (family in FUSED)
    assert sums == 0 or convert_first or family not in FUSED
    check_step(ours, stock, precision)
    assert tx.nn.revert(ours).get_experts_implementation() == {"": "eager"}


def test_changes_of_the_experts_adapters_take_effect_at_once(device):
    stock = adapted(build(mixtures.qwen3, device), ["experts.down_proj"])
    stock.add_adapter("other", copy.deepcopy(stock.peft_config["default"]))
    ours, tokens = pickle.loads(pickle.dumps(converted(stock))), models.tokens(device)
    for change in [
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: model.merge_adapter(),
    ]:
        change(ours), change(stock)
        torch.testing.assert_close(ours(tokens).logits, stock(tokens).logits)


def test_adapters_on_the_experts_are_not_traced_for_each_call(device, monkeypatch):
    model = converted(adapted(build(mixtures.qwen3, device)))
    step(model, models.tokens(device))
    monkeypatch.delattr("torch_ext._swap.traces._new_trace")
    assert count_calls(model, ["torch_ext::_lora_moe_backward"]) != [0]


def test_new_adapters_on_the_experts_change_no_bit(device):
    model = converted(adapted(build(mixtures.qwen3, device).bfloat16(), init_lora_weights=True))
    logits = model(tokens := models.tokens(device)).logits
    with torch.no_grad(), model.disable_adapter():
        assert torch.equal(logits, model(tokens).logits)
