"""Tiny models of the families that people train, and the judgement of a converted one."""

import timm
import torch
import transformers

VOCABULARY = 101
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = ENCODER | {"num_key_value_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))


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
    return timm.models.VisionTransformer(
        img_size=16, patch_size=4, num_classes=VOCABULARY, embed_dim=32, depth=2, num_heads=4
    )


def build(family, device):
    model = family()
    for name, parameter in model.named_parameters():
        # Biases start at 0, where a dropped one would not show.
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(device)


def tokens(device, rows=4):
    return torch.randint(3, VOCABULARY, (rows, 19), device=device)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def count_layers(model):
    return sum(isinstance(module, torch.nn.Linear) for module in model.modules())


def assert_as_accurate(ours, stock, exact, dtype):
    """Each tensor is within three times stock's error, plus an ulp: stock's may be 0 by chance."""
    assert ours.keys() == exact.keys()
    for name, wanted in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (stock[name].dtype, stock[name].shape), name
        our_error, stock_error = ((x[name].double() - wanted).norm() for x in (ours, stock))
        assert our_error <= 3 * stock_error + torch.finfo(dtype).eps * wanted.norm(), name
