"""The blocks of Hugging Face's models in Dynamo's graph."""

import copy

import pytest
import torch
import transformers

import torch_ext as tx
from tests.helpers.lowering import blocks, rewritten, skip_unless_fusing
from tests.helpers.support import assert_as_accurate

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
# The options of each family, and what the log says of its loss and its MLP.
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, "mean", "gate, silu"),
    "gemma2": ({"final_logit_softcapping": 0.5}, "softcap, mean", "gate, gelu_tanh"),
    "granite": ({"logits_scaling": 8.0}, "scale, mean", "gate, silu"),
    "phi3": ({}, "mean", "joined gate, silu"),
    "gpt2": (NO_DROPOUT, "mean", "bias, gelu_tanh"),
}


def build(family, device):
    skip_unless_fusing(device)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Otherwise GPT-2 warns, which breaks the graph between the logits and the loss.
    model.loss_type = "ForCausalLM"
    for name, parameter in model.named_parameters():
        # Biases start at 0, where a dropped one would not show.
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(device).train()


def loss_of(model, tokens, **options):
    return model(tokens, labels=tokens, **options).loss


def check_step(compiled, model, expected, shape=(3, 19), stock=None, **options):
    """The loss and the gradients under autocast are as near to fp64 as eager's."""
    tokens, stock = torch.randint(1, 101, shape, device=model.device), stock or model

    def step(function, model):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = function(model, tokens, **options)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    with blocks() as logged:
        ours = step(compiled, model)
    # Dynamo starts again once it knows which floats are constants.
    assert logged[len(logged) - len(expected) :] == expected, logged
    exact = step(loss_of, copy.deepcopy(stock).double())
    assert_as_accurate(ours, step(loss_of, stock), exact, torch.bfloat16)


def both(family):
    _, loss, mlp = FAMILIES[family]
    return [f"loss [{loss}]", f"mlp [{mlp}]"]


@pytest.mark.parametrize("family", FAMILIES)
def test_families(device, family):
    check_step(rewritten(loss_of), build(family, device), both(family))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_converted_layers(device, family):
    stock = build(family, device)
    model = copy.deepcopy(stock)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            tx.nn.convert(layer)
    assert type(model.lm_head) is tx.nn.Linear
    check_step(rewritten(loss_of), model, both(family), stock=stock)


# Hugging Face's attention sets a context variable, which Dynamo otherwise refuses in a checkpoint.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_gradient_checkpointing_and_a_number_of_items(device):
    model = build("llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    expected = ["loss [sum]", "mlp [gate, silu, residual]"]
    items = torch.tensor(100, device=device)
    check_step(rewritten(loss_of, "aot_eager"), model, expected, num_items_in_batch=items)


def test_a_model_that_returns_its_logits(device):
    def returns_logits(model, tokens):
        return rewritten(model)(tokens, labels=tokens).loss

    expected = ["logits is an output of the graph", "mlp [gate, silu]"]
    check_step(returns_logits, build("llama", device), expected)


def test_one_graph_serves_all_lengths(device):
    model = build("gpt2", device)
    compiled = rewritten(loss_of, "aot_eager", dynamic=True)
    check_step(compiled, model, both("gpt2"))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_step(compiled, model, [], shape=(5, 40))
