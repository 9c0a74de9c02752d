"""Tiny mixtures of experts from Transformers, with routes that no rounding can change."""

import copy
import importlib

import pytest
import torch
import transformers

import torch_ext as tx
from tests.helpers import models

EXPERTS, HIDDEN, INNER = 5, 64, 64
# What Transformers chooses by itself, which changes to batched products for a few tokens.
DEFAULT = transformers.MixtralModel(
    transformers.MixtralConfig(num_hidden_layers=0, hidden_size=32, vocab_size=4)
).config._experts_implementation
# The routers score every expert, and `fixed_routes` keeps two.
_COMMON = {"hidden_size": HIDDEN, "num_experts_per_tok": EXPERTS, "intermediate_size": INNER}
_COMMON["experts_implementation"] = "eager"  # The others have no fp64.
qwen3 = models.causal("Qwen3Moe", **_COMMON, num_experts=EXPERTS, moe_intermediate_size=INNER)
mixtral = models.causal("Mixtral", **_COMMON, num_local_experts=EXPERTS)
olmoe = models.causal("Olmoe", **_COMMON, num_experts=EXPERTS)
deepseek = models.causal(
    "DeepseekV3",
    **_COMMON,
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    num_key_value_heads=4,
    n_routed_experts=EXPERTS,
    moe_intermediate_size=INNER,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=0,
)
gpt_oss = models.causal("GptOss", **_COMMON, num_local_experts=EXPERTS, head_dim=16)
# moe lacks its activation, so it runs on grouped products.
mish = models.causal("Mixtral", **_COMMON, num_local_experts=EXPERTS, hidden_act="mish")


def fixed_routes(experts, arguments):
    """Two experts by a token's position, with the router's scores. The last expert gets none."""
    x, ids, scores = arguments
    position = torch.arange(len(x), device=x.device) % 19
    chosen = torch.stack([position % 3, (position % 3 + 1 + position // 10) % 4], 1)
    return x, chosen, torch.zeros_like(scores).scatter(1, ids, scores).gather(1, chosen)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def build(family, device):
    model = models.build(family, device)
    for experts in experts_of(model):
        experts.register_forward_pre_hook(fixed_routes)
    return model


def converted(model, **options):
    return tx.nn.convert(copy.deepcopy(model), **options)


def layer(name, device, dtype=torch.float64, **options):
    """The experts alone, of the family whose config class is `name` + "Config"."""
    if not hasattr(transformers, f"{name}Config"):
        pytest.skip(f"needs a Transformers with {name}")
    config = getattr(transformers, f"{name}Config")(experts_implementation="eager")
    source = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    sizes = dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN)
    sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], INNER)
    counts = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]
    for key, value in (sizes | dict.fromkeys(counts, EXPERTS) | options).items():
        setattr(config, key, value)
    experts = getattr(source, f"{name.removesuffix('Text')}Experts")(config)
    if not hasattr(experts, "is_transposed"):
        pytest.skip(f"needs a Transformers whose {name} takes an experts implementation")
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=HIDDEN**-0.5)
    return experts.to(device, dtype)


def routed(device, dtype=torch.float64, tokens=37):
    """An input, three experts for each token, their scores, and an upstream gradient."""
    x, upstream = torch.randn(2, tokens, HIDDEN, device=device, dtype=dtype)
    ids = torch.rand(tokens, EXPERTS, device=device).argsort()[:, :3]
    return x, ids, torch.rand(tokens, 3, device=device, dtype=dtype), upstream


def outcome(experts, x, ids, scores, upstream):
    x, scores = x.detach().requires_grad_(), scores.detach().requires_grad_()
    leaves = {"input": x, "scores": scores, **dict(experts.named_parameters())}
    result = experts(x, ids, scores)
    grads = torch.autograd.grad(result, list(leaves.values()), upstream)
    return {"result": result.detach(), **dict(zip(leaves, grads, strict=True))}
