"""convert(fuse_loss=True) on Transformers' models, beside the stock ones."""

import copy
from types import MethodType

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate, no_synchronisation

# test_convert_warnings.py has those.
pytestmark = pytest.mark.filterwarnings("ignore:torch_ext. fuse_loss=True is not honoured")

cohere = models.causal("Cohere", logit_scale=3.0)
FAMILIES = [
    models.causal("Llama", tie_word_embeddings=True),
    models.gpt2,
    models.gemma2,
    models.causal("Gemma3Text", head_dim=8, final_logit_softcapping=0.3),
    cohere,
    models.causal("Granite", logits_scaling=0.3),
    models.causal("Phi"),
    models.t5,
    models.causal("GPTJ", rotary_dim=4),
    models.causal("OPT", ffn_dim=72, word_embed_proj_dim=32, dropout=0.0),
    models.causal(
        "Mixtral",
        num_local_experts=2,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
        experts_implementation="eager",
    ),
]


def pair(family, device, dtype=torch.float64):
    stock = models.build(family, device).to(dtype)
    return tx.nn.convert(copy.deepcopy(stock), fuse_loss=True), stock, models.tokens(device)


def check(ours, stock, tokens, losses=1, **options):
    with count_products() as products:
        actual = models.loss_and_gradients(ours, tokens, **options)
    assert products.losses == losses
    # Transformers takes the loss in fp32, even of an fp64 model.
    expected = models.loss_and_gradients(stock, tokens, **options)
    torch.testing.assert_close(actual, expected, rtol=1.3e-6, atol=1e-6)


def reasons(model, *args, **kwargs):
    report = tx.nn.coverage(model, *args, **kwargs)
    return [block.reason for block in report.unfused if block.block == "loss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_every_gradient(device, family):
    ours, stock, tokens = pair(family, device)
    check(ours, stock, tokens)
    output, expected = (m(tokens, labels=tokens, output_hidden_states=True) for m in (ours, stock))
    assert output.logits is None
    assert type(output) is type(expected)
    assert list(output) == [key for key in expected if key != "logits"]
    assert reasons(ours, tokens, labels=tokens) == []


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", [models.gemma2, cohere, models.gpt2])
def test_in_bf16(device, family, autocast):
    ours, stock, tokens = pair(family, device, torch.float32 if autocast else torch.bfloat16)
    exact = models.loss_and_gradients(copy.deepcopy(stock).double(), tokens)

    def step(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        return {"loss": loss, **models.gradients(model)}

    assert_as_accurate(step(ours), step(stock), exact, torch.bfloat16)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("scale", "losses"), [(256.0, 0), (2.0**-20, 0), (0.0625, 0), (1.0, 1)])
def test_a_scale_in_fp16(device, scale, losses, autocast):
    """The hidden states would not survive the scale, though the logits do."""
    stock = models.build(models.causal("Cohere", logit_scale=scale), device)
    stock.model.norm.weight.data.fill_(300 if scale > 1 else 1)
    stock.lm_head.weight = nn.Parameter(stock.lm_head.weight.detach() * (1e-3 if scale > 1 else 50))
    stock, tokens = stock if autocast else stock.half(), models.tokens(device)
    exact = models.loss_and_gradients(copy.deepcopy(stock).double(), tokens)
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)

    def step(model):
        with torch.autocast(device, torch.float16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        (grad,) = torch.autograd.grad(loss, model.model.norm.weight)
        return {"loss": loss.detach(), "model.norm.weight": grad}

    with count_products() as products:
        actual = step(ours)
    assert_as_accurate(actual, step(stock), {key: exact[key] for key in actual}, torch.float16)
    assert products.losses == losses


def test_the_routers_loss_of_a_deep_mixture(device):
    """Its steps, some for each layer, would be more than a trace may have."""
    options = {"num_local_experts": 2, "experts_implementation": "eager"}
    family = models.causal("Mixtral", num_hidden_layers=48, output_router_logits=True, **options)
    ours, stock, tokens = pair(family, device, torch.float32)
    actual, expected = (model(tokens[:2], labels=tokens[:2]) for model in (ours, stock))
    assert actual.logits is None
    torch.testing.assert_close((actual.loss, actual.aux_loss), (expected.loss, expected.aux_loss))


def test_the_arguments_of_the_loss(device):
    ours, stock, tokens = pair(models.llama, device)
    masked = tokens.masked_fill(tokens % 3 == 0, -100)
    for options in [
        {"labels": masked},
        {"labels": masked, "num_items_in_batch": 150},
        {"num_items_in_batch": torch.tensor(150, device=device)},
        {"shift_labels": masked.flip(1)},
        {"labels": masked.clamp(min=7), "ignore_index": 7},
        {"labels": tokens[:, -5:], "logits_to_keep": 5},
    ]:
        check(ours, stock, tokens, **options)


def test_only_a_training_call_with_labels_lacks_logits(device):
    ours, stock, tokens = pair(models.llama, device)
    loss, logits, _ = ours(tokens, None, None, None, None, tokens, return_dict=False)
    assert logits is None
    torch.testing.assert_close(loss, stock(tokens, labels=tokens).loss)
    torch.testing.assert_close(ours(tokens).logits, stock(tokens).logits)
    assert reasons(ours, tokens) == ["got no labels"]
    torch.testing.assert_close(*(m.eval()(tokens, labels=tokens)[:2] for m in (ours, stock)))
    assert reasons(ours, tokens, labels=tokens) == ["is in evaluation mode"]


def test_the_loss_does_not_synchronise(cuda):
    ours, _, tokens = pair(models.gemma2, cuda, torch.bfloat16)
    hidden, count = ours.model(tokens), torch.tensor(150, device=cuda)
    ours.model.forward = lambda **_: hidden
    with no_synchronisation():
        output = ours(tokens, labels=tokens, num_items_in_batch=count)
        output.loss.backward()
    assert output.logits is None


class CustomForCausalLM(transformers.LlamaForCausalLM):
    """`before` changes the logits on their way to the loss, and `after` adds to the loss."""

    def forward(self, tokens, labels=None, before=None, after=None):
        hidden = self.model(tokens).last_hidden_state
        logits = self.lm_head(hidden)
        logits = before(logits) if before else logits
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        self.last_loss = loss.detach()
        loss = loss + after(logits) if after else loss
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def custom():
    model = CustomForCausalLM(transformers.LlamaConfig(**models.DECODER))
    model.lm_head = nn.Linear(32, models.VOCABULARY)
    return model


def banned(logits):
    doubled = 2 * logits
    logits[..., 0] = -30
    return logits + doubled


def peeked(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return logits


NO_LOSS = "takes no cross entropy of its logits"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"before": lambda z: 3 * (0.2 * (z * 7).tanh().to(torch.float32)) / 2}, None),
        ({"before": lambda z: z * -1}, None),
        ({"before": lambda z: torch.tanh(z.tanh())}, "the operator has no step like"),
        ({"before": lambda z: z * torch.tensor(2.0, device=z.device)}, "the operator has no step"),
        ({"before": lambda z: 1 + z}, NO_LOSS),
        ({"before": lambda z: torch.cat([z[:1], z[1:]])}, NO_LOSS),
        ({"before": lambda z: torch.stack([z, z]).sum(0)}, NO_LOSS),
        ({"before": banned}, NO_LOSS),
        ({"before": peeked}, "changes a mode"),
        ({"after": lambda z: z.logsumexp(-1).square().mean()}, "is also read by logsumexp"),
    ],
)
def test_whatever_else_is_done_with_the_logits(device, options, reason):
    ours, stock, tokens = pair(custom, device)
    check(ours, stock, tokens, int(reason is None), **options)
    found = reasons(ours, tokens, tokens, **options)
    assert [reason in each for each in found] == [True] * bool(reason), found
    logits = stock(tokens, tokens, **options).logits if reason else None
    torch.testing.assert_close(ours(tokens, tokens, **options).logits, logits)
    torch.testing.assert_close(ours.last_loss, stock.last_loss)


def smoothed(logits, labels, vocab_size, **_):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def patched_forward(self, tokens, labels):
    return transformers.LlamaForCausalLM.forward(self, tokens, labels=labels)


CHANGES = {
    "lm_head has a hook": lambda m: m.lm_head.register_forward_hook(lambda _, __, z: 2 * z),
    "lm_head is not a converted layer": lambda m: setattr(m, "lm_head", nn.Sequential(m.lm_head)),
    "lm_head is parametrised": lambda m: nn.utils.parametrizations.weight_norm(m.lm_head),
    "has a forward that another tool replaced": lambda m: setattr(
        m, "forward", MethodType(patched_forward, m)
    ),
}


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("reason", CHANGES)
def test_where_it_cannot_be_done_the_model_runs_as_before(device, reason, convert_first):
    ours, stock, tokens = pair(models.llama, device)
    for model in (ours if convert_first else tx.nn.revert(ours), stock):
        CHANGES[reason](model)
    if not convert_first:
        tx.nn.convert(ours, fuse_loss=True)
    check(ours, stock, tokens, losses=0)
    assert ours(tokens, labels=tokens).logits is not None
    assert reasons(ours, tokens, labels=tokens) == [reason]


def test_another_loss_function_is_followed(device):
    ours, stock, tokens = pair(models.llama, device)
    check(ours, stock, tokens)
    ours.loss_function = stock.loss_function = smoothed
    check(ours, stock, tokens)


def test_patches_of_the_class_and_of_cross_entropy_take_effect(monkeypatch):
    """Liger makes both."""
    ours, stock, tokens = pair(models.llama, "cpu")
    forward, cross_entropy = type(stock).forward, F.cross_entropy
    check(ours, stock, tokens)
    monkeypatch.setattr(F, "cross_entropy", lambda z, t, **k: cross_entropy(z + 1, t, **k) * 2)
    check(ours, stock, tokens, losses=0)
    monkeypatch.undo()
    check(ours, stock, tokens)
    monkeypatch.setattr(type(stock), "forward", lambda *a, **k: forward(*a, **k))
    for model in (ours, tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)):
        check(model, stock, tokens, losses=0)
        assert reasons(model, tokens, labels=tokens) == ["has a forward that another tool replaced"]


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("everything", [False, True])
def test_beside_liger(cuda, everything, convert_first, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    ours, stock, tokens = pair(models.llama, cuda, torch.float32)
    expected = models.loss_and_gradients(stock, tokens)
    source = transformers.models.llama.modeling_llama
    # Liger replaces these for good.
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(source, name, getattr(source, name))
    model = ours if convert_first else tx.nn.revert(ours)
    options = {"swiglu": everything, "fused_linear_cross_entropy": everything}
    liger.apply_liger_kernel_to_llama(model=model, **options)
    if not convert_first:
        tx.nn.convert(model, fuse_loss=True)
    with count_products() as products:
        actual = models.loss_and_gradients(model, tokens)
    assert (products.mlps, products.losses) == ((0, 0) if everything else (2, 1))
    torch.testing.assert_close(actual, expected)


def test_models_without_such_a_loss():
    tokens = models.tokens("cpu")
    ours = tx.nn.convert(models.bert(), fuse_loss=True)
    assert ours(tokens, labels=tokens).logits is not None
    assert reasons(ours, tokens, labels=tokens) == ["has its head inside another module"]
    report = tx.nn.coverage(tx.nn.convert(nn.Linear(4, 4), fuse_loss=True), torch.ones(4))
    assert "(model)  Linear  loss       is no language model of Transformers" in str(report)


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(("targets", "losses"), [(["q_proj"], 1), (["up_proj", "lm_head"], 0)])
def test_peft(device, targets, losses, convert_first):
    def adapted(model):
        torch.manual_seed(1)
        options = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options))

    ours, stock, tokens = pair(models.llama, device)
    if convert_first:
        ours = adapted(ours)
    else:
        ours = tx.nn.convert(adapted(copy.deepcopy(stock)), fuse_loss=True)
    check(ours, adapted(stock), tokens, losses)
    assert reasons(ours, tokens, labels=tokens) == ["lm_head has an adapter"] * (1 - losses)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    ours, stock, tokens = pair(models.llama, device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(ours, stock, tokens)


def check_compiled(family, device, options, **how):
    ours, stock, tokens = pair(family, device, torch.float32)
    ours.compile(fullgraph=True, **how)
    torch.testing.assert_close(
        *(models.loss_and_gradients(model, tokens, **options) for model in (ours, stock))
    )
    return ours(tokens, labels=tokens, **options).logits


shallow_gemma2 = models.causal("Gemma2", head_dim=8, num_hidden_layers=1)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_whole(device):
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    options = {"num_items_in_batch": torch.tensor(150, device=device)}
    assert check_compiled(shallow_gemma2, device, options, backend=backend, dynamic=True) is None
    ops = torch.ops.torch_ext
    assert targets.count(ops.mlp.default) == targets.count(ops.linear_cross_entropy.default) == 1
    assert check_compiled(custom, device, {"before": banned}, backend="eager") is not None


@pytest.mark.parametrize("backend", ["inductor", "torch_ext"])
@pytest.mark.usefixtures("fresh_compiler")
def test_under_inductor(cuda, backend):
    assert check_compiled(shallow_gemma2, cuda, {}, backend=backend) is None
