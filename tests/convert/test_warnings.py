"""What an option of convert asked for survives other tools, or one warning gives the cause."""

import contextlib
import copy
import pickle
import warnings
from types import MethodType

import accelerate
import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from torch import nn

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.products import count_products
from torch_ext._layers import precision

TOKENS = torch.arange(3, 22)[None]


@contextlib.contextmanager
def says(*causes):
    """Exactly one warning of ours for each cause."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(each.message) for each in caught if str(each.message).startswith("torch_ext:")]
    assert len(said) == len(causes), said
    assert all(cause in message for cause, message in zip(causes, said, strict=True)), said


def is_fused(model):
    with count_products() as products:
        output = model(TOKENS, labels=TOKENS)
    assert (output.logits is None) == products.losses
    return bool(products.losses)


def unfused(model, *args, **kwargs):
    report = tx.nn.coverage(model, *args, **kwargs)
    return [(row.block, row.reason, row.cure) for row in report.unfused]


def small_mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def any_width(monkeypatch):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)


def test_the_usual_calls_say_nothing(any_width):
    with says():
        pair = nn.ModuleList([mixtures.qwen3(), models.bert().bert])
        model = tx.nn.convert(pair, fuse_loss=True, precision="fp8")[0]
        assert is_fused(model)
        model(TOKENS)
        assert not is_fused(model.eval())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.resize_token_embeddings(120, mean_resizing=False),
        lambda model: model.set_output_embeddings(nn.Linear(32, models.VOCABULARY)),
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_a_new_head_stays_fused(change, copied):
    stock = models.llama().double()
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    ours = pickle.loads(pickle.dumps(ours)) if copied else ours
    with says():
        for model in (ours, stock):
            torch.manual_seed(1)
            change(model)
            model.double()
        assert is_fused(ours)
    results = [models.loss_and_gradients(model, TOKENS) for model in (ours, stock)]
    torch.testing.assert_close(*results, rtol=1.3e-6, atol=1e-6)
    assert type(tx.nn.revert(ours).lm_head) is nn.Linear


def test_a_head_that_the_filter_refused_stays_out():
    model = tx.nn.convert(models.llama(), lambda name, _: name != "lm_head", fuse_loss=True)
    model.resize_token_embeddings(120, mean_resizing=False)
    with says("lm_head is not a converted layer"):
        assert not is_fused(model)


@pytest.mark.parametrize("keep_fp32_wrapper", [False, True])
def test_unwrap_model(accelerator, keep_fp32_wrapper):
    def round_trip(model):
        return accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper)

    with says():
        model = round_trip(tx.nn.convert(models.llama(), fuse_loss=True))
        assert is_fused(model)
        assert unfused(model, TOKENS, labels=TOKENS) == []
        assert not is_fused(tx.nn.revert(model))
        assert is_fused(tx.nn.convert(model, fuse_loss=True))
    with count_products() as products:
        round_trip(tx.nn.convert(small_mlp()))(torch.ones(8))
    assert products.mlps == 1


def test_convert_after_unwrap_model(accelerator):
    model = accelerator.unwrap_model(accelerator.prepare(models.llama()), keep_fp32_wrapper=False)
    with says():
        assert is_fused(tx.nn.convert(model, fuse_loss=True))


def test_convert_after_prepare(accelerator):
    """test_unwrap_model shows that the cure works."""
    why = ("was prepared for mixed precision before convert", "convert, then prepare")
    with says(why[0]):
        model = tx.nn.convert(accelerator.prepare(models.llama()), fuse_loss=True)
        assert not is_fused(model)
        assert unfused(model, TOKENS, labels=TOKENS) == [("loss", *why)]
    x = torch.ones(3, 8)
    assert unfused(tx.nn.convert(accelerator.prepare(small_mlp())), x) == [("MLP", *why)]
    (miss,) = tx.nn.coverage(tx.nn.convert(accelerator.prepare(nn.Linear(8, 8))), x).misses
    assert (miss.reason, miss.cure) == why


@pytest.mark.parametrize("convert_first", [False, True])
def test_a_head_in_modules_to_save(convert_first):
    def adapted(**options):
        model = tx.nn.convert(models.llama(), fuse_loss=True) if convert_first else models.llama()
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
        model = peft.get_peft_model(model, config)
        return model if convert_first else tx.nn.convert(model, fuse_loss=True)

    why = ("lm_head is in PEFT's modules_to_save", "leave it out, and unfreeze it yourself")
    with says(why[0]):
        assert unfused(adapted(modules_to_save=["lm_head"]), TOKENS, labels=TOKENS) == [
            ("loss", *why)
        ]
    cured = adapted()
    cured.lm_head.requires_grad_()
    assert is_fused(cured)
    assert "base_model.model.lm_head.weight" in models.loss_and_gradients(cured, TOKENS)


def test_converting_is_no_cure_for_what_is_no_layer():
    model = tx.nn.convert(small_mlp())
    model[0].__class__ = type("Own", (nn.Linear,), {"forward": lambda m, x: x @ m.weight.T})
    assert unfused(model, torch.ones(8))[0][2] == "use a plain nn.Linear there"


def test_a_loss_warns_once_for_each_cause():
    with says("is no language model"):
        tx.nn.convert(tx.nn.convert(small_mlp(), fuse_loss=True), fuse_loss=True)
    model = tx.nn.convert(models.llama(), fuse_loss=True)
    model.lm_head.register_forward_hook(lambda *_: None)
    with says("LlamaForCausalLM. Reason: lm_head has a hook. Cure: remove the hook."):
        assert not (is_fused(model) or is_fused(model))
    with says("has a forward that another tool replaced"):
        model.forward = MethodType(lambda self, tokens: self.model(tokens), model)


def test_a_class_that_is_patched_later(monkeypatch):
    model, cls = tx.nn.convert(models.llama(), fuse_loss=True), type(models.llama())
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    with says("has a forward that another tool replaced"):
        assert not (is_fused(model) or is_fused(model))


def test_fp8_that_reaches_no_layer():
    with says("moved no layer of LlamaForCausalLM: 14 x 'is too small to gain'"):
        tx.nn.convert(models.llama(), precision="fp8")
    with says("convert took no linear layer"):
        tx.nn.convert(models.llama(), lambda *_: False, precision="fp8")


def test_fp8_that_leaves_some_layers(any_width):
    with says(precision.SPECIAL):
        tx.nn.convert(mixtures.mish(), precision="fp8")
    model = tx.nn.convert(mixtures.qwen3(), precision="fp8")
    for experts in mixtures.experts_of(model):
        experts.act_fn.register_forward_hook(lambda *_: None)
    with says("act_fn has a hook"):
        model(TOKENS), model(TOKENS)
    with says(precision.SPECIAL):
        model.double()(TOKENS), model(TOKENS)


@pytest.mark.usefixtures("fresh_compiler", "any_width")
def test_a_warning_breaks_no_graph():
    model = tx.nn.convert(models.causal("Llama", num_hidden_layers=1)(), fuse_loss=True)
    model.lm_head.register_forward_hook(lambda *_: None)
    model.compile(backend="eager", fullgraph=True)
    with says("lm_head has a hook"):
        assert not (is_fused(model) or is_fused(model))
    layer, x = tx.nn.convert(nn.Linear(8, 8), precision="fp8").double(), torch.ones(2, 8).double()
    for strict in (False, True):
        with says(precision.SPECIAL):
            program = torch.export.export(layer, (x,), strict=strict)
        torch.testing.assert_close(program.module()(x), x @ layer.weight.T + layer.bias)
