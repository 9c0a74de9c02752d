"""Tiny models of the families that people train, and the judgement of a converted one."""

import pytest
import torch
import transformers

from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate

VOCABULARY = 101
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = ENCODER | {"num_key_value_heads": 2}
# The parameters' type, and that of the products.
PRECISIONS = {
    "fp32": (torch.float32, torch.float32),
    "autocast": (torch.float32, torch.bfloat16),
    "bf16": (torch.bfloat16, torch.bfloat16),
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))


def causal(name, **options):
    """The family of the decoder whose config class is `name` + "Config"."""

    def family():
        special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = getattr(transformers, f"{name}Config")(**DECODER | special | options)
        return transformers.AutoModelForCausalLM.from_config(config)

    family.__name__ = name.lower()
    return family


gpt2 = causal("GPT2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
phi3 = causal("Phi3")
# The cap is low enough to bend a tiny model's logits.
gemma2 = causal("Gemma2", head_dim=8, final_logit_softcapping=0.3)


def qwen_moe():
    # Every token goes to every expert, so that rounding cannot change its route.
    config = transformers.Qwen2MoeConfig(
        **DECODER,
        num_experts=3,
        num_experts_per_tok=3,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=40,
        experts_implementation="eager",  # The others have no fp64.
    )
    return transformers.Qwen2MoeForCausalLM(config)


def bert():
    config = transformers.BertConfig(
        **ENCODER, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    return transformers.BertForMaskedLM(config)


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=72,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def vit():
    return pytest.importorskip("timm").models.VisionTransformer(
        img_size=16, patch_size=4, num_classes=VOCABULARY, embed_dim=32, depth=2, num_heads=4
    )


def build(family, device):
    model = family()
    for name, parameter in model.named_parameters():
        # Biases start at 0, where a dropped one would not show.
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(device)


def with_small_adapters(model):
    """Random ones then add about as much as their layers do, and roundings do not snowball."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.mul_(0.05)
    return model


def reloaded(model, folder, **options):
    """As `from_pretrained` gives it: in evaluation mode, and with its default implementations."""
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def tokens(device, rows=4):
    return torch.randint(3, VOCABULARY, (rows, 19), device=device)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def loss_and_gradients(model, tokens, **options):
    model.zero_grad()
    loss = model(tokens, **{"labels": tokens} | options).loss
    loss.backward()
    found = {name: grad for name, grad in gradients(model).items() if grad is not None}
    return {"loss": loss.detach(), **found}


def assert_generates_alike(ours, stock, beams):
    """Returns our counts."""
    prompts = tokens(stock.device)
    mask = torch.ones_like(prompts)
    mask[0, :5] = 0

    def generate(model):
        output = model.generate(
            prompts,
            attention_mask=mask,
            num_beams=beams,
            min_new_tokens=4,
            max_new_tokens=4,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return output.sequences, {"logits": torch.stack(output.logits)}

    with count_products() as products:
        sequences, logits = generate(ours)
    stock_sequences, stock_logits = generate(stock)
    assert torch.equal(sequences, stock_sequences)
    assert_as_accurate(logits, stock_logits, generate(stock.double())[1], torch.float32)
    return products


def count_layers(model):
    return sum(isinstance(module, torch.nn.Linear) for module in model.modules())


def count_layers_outside_mlps(model, mlps):
    """BERT's and timm's MLPs have no gate, and the others here have one."""
    is_gated = hasattr(model, "config") and model.config.model_type != "bert"
    return count_layers(model) - mlps * (3 if is_gated else 2)
