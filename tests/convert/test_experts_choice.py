"""How convert selects the experts implementation, how revert restores it, and what is stored."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.mixtures import EXPERTS, HIDDEN, INNER, build, converted, experts_of
from tests.helpers.products import count_products
from tests.helpers.support import run_python

TOKENS = torch.arange(3, 22)[None]


def chosen(model):
    return model.config._experts_implementation


def count_fused(model):
    with count_products() as products:
        model(TOKENS)
    return products.mixtures


def misses(model):
    found = tx.nn.coverage(model, TOKENS).misses
    return {(miss.reason, miss.cure) for miss in found if miss.name.endswith("experts")}


@pytest.mark.parametrize("previous", [mixtures.DEFAULT, "eager", "grouped_mm", "batched_mm"])
def test_revert_restores_the_implementation_and_its_bits(previous):
    model = mixtures.qwen3()
    model.set_experts_implementation(previous)
    experts = experts_of(model)[0]
    logits, attributes = model(TOKENS).logits, set(vars(experts))
    tx.nn.convert(tx.nn.convert(model))
    assert (chosen(model), count_fused(model)) == ("torch_ext", 2)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert count_fused(each) == 2
        assert chosen(tx.nn.revert(each)) == previous
        assert_same_bits(each(TOKENS).logits, logits)
    assert (type(experts), set(vars(experts))) == (Qwen3MoeExperts, attributes)
    assert b"torch_ext" not in pickle.dumps(model)


def test_blocks_decides_and_filter_does_not():
    model, asked = mixtures.qwen3(), set()
    assert chosen(tx.nn.convert(model, blocks=False)) == "eager"
    tx.nn.convert(tx.nn.revert(model), lambda _, layer: asked.add(type(layer)))
    assert (asked, count_fused(model)) == ({torch.nn.Linear}, 2)


def test_a_later_choice_of_the_user_holds():
    model = tx.nn.convert(mixtures.qwen3())
    model.set_experts_implementation("batched_mm")
    assert misses(model) == {
        ("has the experts implementation 'batched_mm'", "tx.nn.convert(model)")
    }
    assert chosen(tx.nn.revert(copy.deepcopy(model))) == "batched_mm"
    assert count_fused(tx.nn.convert(model)) == 2
    assert chosen(tx.nn.revert(model)) == "batched_mm"


def test_one_layer_converts_and_reverts_alone():
    model = mixtures.qwen3()
    first, second = model.model.layers
    for change, layer, fused in [
        (tx.nn.convert, first, 1),
        (tx.nn.convert, second, 2),
        (tx.nn.revert, first, 1),
        (tx.nn.revert, second, 0),
    ]:
        change(layer)
        assert (count_fused(model), chosen(model)) == (fused, "torch_ext" if fused else "eager")


def test_a_model_that_shares_the_config_stays_as_it_was(fresh_compiler):
    stock = mixtures.qwen3()
    stock.set_experts_implementation("batched_mm")
    logits, ours = stock(TOKENS).logits, type(stock)(stock.config)
    tx.nn.convert(ours)
    assert ours.config is stock.config
    assert_same_bits(stock(TOKENS).logits, logits)
    experts, call = experts_of(stock)[0], mixtures.routed("cpu", torch.float32)[:3]
    assert_same_bits(torch.compile(experts, backend="eager", fullgraph=True)(*call), experts(*call))
    assert misses(stock) == {("is not converted", "tx.nn.convert(model)")}
    assert count_fused(copy.deepcopy(stock)) == 2
    tx.nn.revert(stock)
    assert count_fused(ours) == 2
    tx.nn.revert(ours)
    assert chosen(stock) == "batched_mm"


def test_chosen_by_name_and_compiled_without_convert(fresh_compiler):
    experts, call = mixtures.layer("Mixtral", "cpu"), mixtures.routed("cpu")[:3]
    expected = experts(*call)
    experts.config._experts_implementation = "torch_ext"
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*call), expected)
    with count_products() as products:
        compiled(*call), experts(*call)
    assert (products.grouped, products.mixtures) == (0, 2)


def test_only_the_config_that_has_the_experts_changes():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, num_hidden_layers=1),
        text_config=mixtures.qwen3().config,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    before = model.get_experts_implementation()
    tx.nn.convert(model)
    assert model.get_experts_implementation() == before | {"text_config": "torch_ext"}
    assert count_fused(model) == 2
    assert tx.nn.revert(model).get_experts_implementation() == before


def test_experts_with_a_table_of_their_own_keep_the_config():
    """As Transformers' FP8 experts have."""

    class Table(ExpertsInterface):
        _global_mapping = {}  # noqa: RUF012

    @use_experts_implementation(experts_interface=Table())
    class Quantised(torch.nn.Module):
        def __init__(self, config):
            super().__init__()

        def forward(self, x, ids, scores):
            return x

    model = mixtures.qwen3()
    model.model.layers[0].mlp.experts = Quantised(model.config)
    assert chosen(tx.nn.convert(model)) == "eager"
    assert [cure for _, cure in misses(model)] == ["dequantise them"]


@pytest.mark.parametrize("family", [mixtures.mixtral, mixtures.gpt_oss, mixtures.mish])
def test_coverage_counts_the_experts(device, family):
    stock, tokens = build(family, device), models.tokens(device)
    before, after = (tx.nn.coverage(model, tokens) for model in (stock, converted(stock)))
    of_experts = [miss for miss in before.misses if miss.name.endswith("experts")]
    assert [(miss.flops, miss.reason) for miss in of_experts] == [
        (2 * tokens.numel() * 2 * 3 * HIDDEN * INNER, "is not converted")
    ] * 2
    assert after.flops == before.flops
    assert not any(miss.name.endswith("experts") for miss in after.misses)
    routers = [miss.flops for miss in after.misses if "Router" in miss.kind]
    assert routers == [2 * tokens.numel() * HIDDEN * EXPERTS] * 2


def test_what_is_stored_loads_in_a_fresh_process(tmp_path):
    stock = mixtures.qwen3()
    ours = converted(stock)
    stock.save_pretrained(tmp_path / "stock")
    ours.save_pretrained(tmp_path / "ours")
    files = [{f.name: f.read_bytes() for f in (tmp_path / k).iterdir()} for k in ("stock", "ours")]
    assert files[0] == files[1]
    call = mixtures.routed("cpu", torch.float32)[:3]
    experts = experts_of(ours)[0]
    torch.save((experts, call, experts(*call)), tmp_path / "experts.pt")
    torch.save(ours, tmp_path / "model.pt")
    process = run_python(f"""
        import sys, torch, torch_ext as tx
        assert "transformers" not in sys.modules
        torch.set_num_threads({torch.get_num_threads()})
        experts, call, result = torch.load("{tmp_path}/experts.pt", weights_only=False)
        assert torch.equal(experts(*call), result)
        model = torch.load("{tmp_path}/model.pt", weights_only=False)
        by_name = type(model).from_pretrained("{tmp_path}/ours", experts_implementation="torch_ext")
        for each in (model, by_name):
            report = tx.nn.coverage(each, torch.ones(1, 3, dtype=int))
            assert not report.unfused and "Experts" not in str(report), report
        assert tx.nn.revert(model).get_experts_implementation() == {{"": "eager"}}
        assert tx.nn.revert(by_name).get_experts_implementation() == {{"": "torch_ext"}}
    """)
    assert process.returncode == 0, process.stderr
