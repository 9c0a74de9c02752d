"""When a converted block is traced, what it shares, and what it must notice later."""

import copy
import functools
import gc
import os
import random
import sys
import weakref
from types import MethodType, ModuleType, SimpleNamespace

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products, operators_of
from torch_ext._swap import traces

deep_llama = models.causal("Llama", num_hidden_layers=4)
WHOLE = "Fused: 2 of 2 MLPs, 5 of 5 norms, 2 of 2 rotations"


@pytest.fixture
def attempts(monkeypatch):
    """The class of the block, for each time that the tracer runs."""
    seen, new_trace = [], traces._new_trace
    monkeypatch.setattr(traces, "_TRACES", {})

    def noting(call, inner):
        seen.append(type(call.module).__name__)
        return new_trace(call, inner)

    monkeypatch.setattr(traces, "_new_trace", noting)
    return seen


def pair(device, family=models.llama, **options):
    stock = models.build(family, device)
    return tx.nn.convert(copy.deepcopy(stock), **options), stock, models.tokens(device)


def assert_as_stock(ours, stock, tokens, **options):
    results = []
    for model in (ours, stock):
        model.zero_grad()
        results.append(models.loss_and_gradients(model, tokens, **options))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("use_cache", [False, True])
def test_one_trace_serves_all_layers_lengths_and_copies(device, attempts, use_cache):
    ours, stock, tokens = pair(device, deep_llama, fuse_loss=True)
    for rows, length in [(4, 19), (3, 4), (2, 8), (4, 2)]:
        assert_as_stock(ours, stock, tokens[:rows, :length].clone(), use_cache=use_cache)
    assert_as_stock(copy.deepcopy(ours), stock, tokens, use_cache=use_cache)
    assert attempts == ["LlamaDecoderLayer", "LlamaRMSNorm", "LlamaForCausalLM"]


@pytest.mark.parametrize("family", [models.llama, models.causal("Mistral", sliding_window=4)])
def test_the_cache_gets_each_layers_keys_and_values(device, family):
    ours, stock, tokens = pair(device, family)
    caches = [model(tokens, use_cache=True).past_key_values for model in (ours, stock)]
    torch.testing.assert_close(*([(x.keys, x.values) for x in each.layers] for each in caches))
    more = [m(tokens, past_key_values=c).logits for m, c in zip((ours, stock), caches, strict=True)]
    torch.testing.assert_close(*more)
    assert tx.nn.coverage(ours, tokens, use_cache=True).summary == WHOLE


def test_a_layer_is_a_few_operators(device, rewrites_of_a_gpu):
    model = tx.nn.convert(models.build(models.llama, device).bfloat16())
    x, cos, sin = (torch.randn(2, 5, n, device=device).bfloat16() for n in (32, 8, 8))
    layer = model.model.layers[0]
    ours, others = operators_of(lambda: layer(x.requires_grad_(), position_embeddings=(cos, sin)))
    assert ours == ["_projections", "_linear", "_norm", "mlp"]
    assert not {"add", "mul", "clone"} & set(others)


def test_generate_does_not_trace_for_each_token(device, attempts):
    ours, stock, tokens = pair(device)
    for count in (3, 12):
        attempts.clear()
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        prompt = tokens[:, :count].clone()
        assert torch.equal(*(model.eval().generate(prompt, **options) for model in (ours, stock)))
    assert attempts == []


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


PATCHES = {
    "a function of the model's file": (modeling_llama, "rotate_half"),
    "a function of PyTorch": (F, "scaled_dot_product_attention"),
    "one that is written in Python": (F, "silu"),
    "one of torch itself": (torch, "rsqrt"),
    "a block's class": (modeling_llama.LlamaRMSNorm, "forward"),
    "another class": (transformers.activations.SiLUActivation, "forward"),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_after_the_first_call_takes_effect(device, patch, monkeypatch):
    ours, stock, tokens = pair(device)
    assert_as_stock(ours, stock, tokens)
    with monkeypatch.context() as patching:
        patching.setattr(*PATCHES[patch], doubled(getattr(*PATCHES[patch])))
        assert_as_stock(ours, stock, tokens)
    assert_as_stock(ours, stock, tokens)
    assert tx.nn.coverage(ours, tokens).summary == WHOLE


CHANGES = {
    "eps": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
    "a frozen norm": lambda layer: layer.input_layernorm.requires_grad_(False),
    "another norm": lambda layer: setattr(layer, "input_layernorm", nn.Tanh()),
    "the attention": lambda layer: setattr(layer.self_attn.config, "_attn_implementation", "eager"),
    "a hook": lambda layer: layer.self_attn.v_proj.register_forward_hook(lambda *x: 2 * x[2]),
    "a forward": lambda layer: setattr(layer.post_attention_layernorm, "forward", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_layer_after_the_first_call_takes_effect(device, change):
    ours, stock, tokens = pair(device)
    assert_as_stock(ours, stock, tokens)
    for model in (ours, stock):
        CHANGES[change](model.model.layers[1])
    assert_as_stock(ours, stock, tokens)
    assert "2 of 2 MLPs" in tx.nn.coverage(ours, tokens).summary


class Helper:
    def apply(self, x):
        return x


class Outer(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
        self.last, self.step, self.calls, self.talks = nn.Linear(8, 8), step, 0, True
        self.seen, self.generator, self.helper = [], random.Random(0), Helper()

    def forward(self, x):
        return self.last(self.step(self, self.mlp(x)))

    def scale(self, x):
        return x


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def talks(m, x):
    if m.talks:
        print("called")
    return x


def counts(m, x):
    m.calls += 1
    return x * m.calls


def loops(m, x):
    for _ in range(1000):
        x = x + 0.001
    return x


def switches_autocast(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return x * 2


def catches(m, x):
    try:
        return x @ torch.linalg.cholesky(-x.T @ x)
    except RuntimeError:
        return x


def in_a_range(m, x):
    with torch.profiler.record_function("mine"):
        return x * 2


@functools.cache
def projection(device):
    return torch.randn(8, 8, device=device, dtype=torch.float64)


SHARED = nn.Tanh()
STEPS = {
    "cannot be traced at test_traces.py": talks,
    "cannot be traced": lambda m, x: x if x.sum() > 0 else -x,
    "calls autograd_function_apply": lambda m, x: Doubling.apply(x),
    "changes a mode": switches_autocast,
    "changes a mode or other state": in_a_range,
    "has more than 800 steps": loops,
    "changes ": counts,
    "changes seen": lambda m, x: m.seen.append(1) or x,
    "catches exceptions in catches": catches,
    "draws a random number": lambda m, x: x * m.generator.random(),
    "calls a cached function": lambda m, x: x @ projection(x.device),
    "calls a module that is not inside it": lambda m, x: SHARED(x),
    "has sizes that depend on data": lambda m, x: (
        x + (x[x[:, 0] < 99] * x[:1][x[0, :1] < 99]).sum()
    ),
}


@pytest.mark.parametrize("reason", STEPS)
def test_what_cannot_be_traced_runs_as_written_around_its_fused_blocks(device, attempts, reason):
    stock = nn.Sequential(*(Outer(STEPS[reason]) for _ in range(3))).to(device, torch.float64)
    ours = tx.nn.convert(copy.deepcopy(stock))
    x = torch.randn(5, 8, device=device, dtype=torch.float64, requires_grad=True)
    for _ in range(9):
        results = [model(x) for model in (ours, stock)]
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))
    assert attempts == ["Outer", "Sequential"]
    report = tx.nn.coverage(ours, x)
    assert report.summary == "Fused: 3 of 3 MLPs"
    assert [each.reason[: len(reason)] for each in report.unfused] == [reason] * 3


def test_a_block_is_traced_again_once_the_cause_is_gone():
    model, x = tx.nn.convert(Outer(talks)), torch.randn(5, 8)
    for _ in range(3):
        model(x)
    model.talks = False
    for _ in range(3):
        model(x)
    assert tx.nn.coverage(model, x).unfused == ()


def test_a_wrong_call_raises_the_models_own_error_and_leaves_no_mark():
    model = tx.nn.convert(Outer(lambda m, x: x))
    with pytest.raises(RuntimeError, match=r"^linear: expected"):
        model(torch.randn(5, 7))
    assert tx.nn.coverage(model, torch.randn(5, 8)).unfused == ()


def reads_much(m, x):
    x = m.helper.apply(m.scale(x)) * getattr(m.last.weight, "factor", 1)
    return -x if os.environ.get("TEST_NEGATES") else x


@pytest.mark.parametrize(
    "change",
    [
        lambda m, patch: patch.setattr(m, "scale", torch.tanh),
        lambda m, patch: patch.setattr(Helper, "apply", lambda _, x: x.tanh()),
        lambda m, patch: patch.setattr(m.last.weight, "factor", 3, raising=False),
        lambda m, patch: patch.setenv("TEST_NEGATES", "1"),
    ],
)
def test_what_dynamo_takes_for_granted_is_followed(change, monkeypatch):
    model, x = tx.nn.convert(Outer(reads_much)), torch.randn(5, 8)
    before = model(x)
    assert tx.nn.coverage(model, x).unfused == ()
    change(model, monkeypatch)
    torch.testing.assert_close(model(x), Outer.forward(model, x))
    assert not torch.allclose(model(x), before)


@pytest.mark.parametrize(("values", "most"), [(range(40), 7), ([*map(str, range(70))], 61)])
def test_an_attribute_that_changes_at_each_call_ends_the_tracing(attempts, values, most):
    model, x = tx.nn.convert(Outer(lambda m, x: x * int(m.calls))), torch.randn(5, 8)
    for model.calls in values:
        torch.testing.assert_close(model(x), Outer.forward(model, x))
    assert len(attempts) <= most
    assert [each.reason for each in tx.nn.coverage(model, x).unfused] == [
        "would need too many traces"
    ]


def test_sizes_that_are_cut_into_windows_are_constants(attempts):
    model = tx.nn.convert(Outer(lambda m, x: F.pad(x, (0, 0, 0, -len(x) % 4))))
    for rows in (5, 5, 6):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(model(x), Outer.forward(model, x))
    assert attempts.count("Outer") == 2


@pytest.mark.usefixtures("fresh_compiler")
def test_the_users_compiler_is_left_alone(attempts):
    ours, stock, tokens = pair("cpu")
    settings, state = torch._dynamo.config.get_config_copy(), torch.get_rng_state()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_stock(ours, stock, tokens)
    torch._dynamo.reset()
    assert tx.nn.coverage(ours, tokens).summary == WHOLE
    assert len(attempts) == 2
    assert torch._dynamo.config.get_config_copy() == settings
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trace_keeps_no_tensor_alive(device, attempts):
    model, _, tokens = pair(device, fuse_loss=True)
    inputs = []
    model.model.layers[0].register_forward_pre_hook(lambda _, x: inputs.append(weakref.ref(x[0])))
    model(tokens, labels=tokens).loss.backward()
    references = [*inputs, *map(weakref.ref, (model, *model.parameters()))]
    del model
    gc.collect()
    assert len(attempts) == 3
    assert [each() for each in references] == [None] * len(references)


@pytest.mark.parametrize("convert_first", [False, True])
def test_beside_the_hooks_of_a_device_map(device, convert_first):
    ours, stock, tokens = pair(device)
    ours = ours if convert_first else tx.nn.revert(ours)
    accelerate.dispatch_model(ours, {"": 0 if device == "cuda" else "cpu"}, force_hooks=True)
    if not convert_first:
        tx.nn.convert(ours)
    assert hasattr(ours.model.layers[0].mlp.up_proj, "_hf_hook")
    assert_as_stock(ours, stock, tokens)
    assert tx.nn.coverage(ours, tokens).summary == WHOLE


def test_beside_kernels_from_the_hub(device, monkeypatch):
    """This does to the modules what `kernels.kernelize` does."""
    package, calls = ModuleType("activation_0123"), []
    kernels = SimpleNamespace(get_loaded_kernels=lambda: [SimpleNamespace(module=package)])
    monkeypatch.setitem(sys.modules, "kernels", kernels)

    def forward(self, *args):
        calls.append(self)
        return type(self).forward(self, *args)

    forward.__module__ = f"{package.__name__}.layers"
    ours, stock, tokens = pair(device)
    for layer in ours.model.layers:
        rotations = getattr(layer.self_attn, "_kernel_funcs", {}).values()
        for module in (layer.input_layernorm, layer.mlp.act_fn, *rotations):
            module.forward = MethodType(forward, module)
    with count_products() as products:
        assert_as_stock(ours, stock, tokens)
    assert (products.mlps, calls) == (2, [])
    assert tx.nn.coverage(ours, tokens).summary == WHOLE
    assert ours.model.layers[0].mlp.act_fn.forward.__func__ is forward
