"""Converts a tiny model of each causal architecture in Transformers, and compares it with stock.

It fails if a loss or a gradient differs, or if the converted model raises.
"""

import argparse
import copy
import functools
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import torch_ext as tx

NAMES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, WIDTH, HEADS, LAYERS = 160, 64, 4, 4
MOST_PARAMETERS = 30e6
# By patterns for the names of a config's numbers. The first match counts.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    # A state-space layer is twice as wide as the model.
    r"mamba_n_heads": 2 * HEADS,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(mamba_)?(chunk_size|d_state|state_size)|mamba_d_head": WIDTH // HEADS,
    r"hidden_size|d_model|n_embd|emb(ed)?_dim|(word_embed_proj_|model_)?dim|embedding_size": WIDTH,
    r"(num_|n_)?(hidden_|decoder_|encoder_)?layers?": LAYERS,
    r"(num_|n_)?(decoder_|encoder_)?(attention_)?heads?": HEADS,
    r"num_(key_value|kv)_heads": HEADS,
    r".*head_dim|kv_channels|d_head|d_kv|rotary_dim": WIDTH // HEADS,
    r".*(intermediate|ffn).*(size|dim).*|dff|d_ff|d_inner|n_inner": 96,
    r"(q|kv|o)_lora_rank": 32,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|n_shared_experts": 1,
}

# Those that some configs leave at None, though their models need them.
REQUIRED = r"head_dim|num_key_value_heads|n_routed_experts|num_experts_per_tok|n_shared_experts"


class Outcome(NamedTuple):
    #: "right", "wrong", "raises", or "no stock" if that cannot be built so small or trained.
    verdict: str
    remark: str
    fused: tuple[str, ...] = ()


def shrunk(config: Any) -> Any:
    """A new config, so that what it derives from its sizes is derived again."""
    options: dict[str, Any] = {}
    for name, value in vars(config).items():
        size = next((x for pattern, x in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = shrunk(value)
        elif type(value) is int and size is not None and value > 0:
            options[name] = min(size, value)
        elif value is None and re.fullmatch(REQUIRED, name):
            options[name] = size
        elif type(value) is float and re.search("drop|jitter", name):
            options[name] = 0.0
        elif type(value) is int and name.endswith("_token_id") and value >= VOCABULARY:
            options[name] = 1
    if hasattr(config, "is_decoder"):
        options["is_decoder"] = True
    return type(config)(**options)


def tiny_model(name: str) -> Any:
    config = shrunk(transformers.AutoConfig.for_model(name))
    build: Any = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        if (count := build(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it keeps {count:,} parameters")
    model = build(config, dtype=torch.float32).train()
    for parameter in model.parameters():
        # Where biases start at 0, a dropped one would not show.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def step(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    torch.manual_seed(0)
    loss = model(input_ids=tokens, labels=tokens.clone(), use_cache=False).loss
    loss.backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.detach(), **grads}


def first_difference(
    ours: dict[str, Tensor], stock: dict[str, Tensor], exact: Callable[[], dict[str, Tensor]]
) -> str | None:
    """Both are fp32. A gradient that cancels, as that of the keys' bias, is left with noise."""
    noise = 1e-6 * max(float(x.norm()) for name, x in stock.items() if name != "loss")
    for name in {**stock, **ours}:
        actual, wanted = (each.get(name, torch.zeros(())) for each in (ours, stock))
        if (error := (actual - wanted).norm()) <= 1e-4 * wanted.norm() + noise:
            continue
        # A model with large weights magnifies every rounding, stock's too.
        truth = exact().get(name, torch.zeros(()))
        if not (actual - truth).norm() <= 3 * (wanted - truth).norm():
            return f"{name} is off by {error:.2g} in {wanted.norm():.2g}"
    return None


def check(name: str, device: str = "cpu") -> Outcome:
    torch.manual_seed(0)
    tokens = torch.randint(3, VOCABULARY, (2, 16), device=device)
    try:
        stock = tiny_model(name).to(device)
        model = copy.deepcopy(stock)
        expected = step(stock, tokens)
        if not all(x.isfinite().all() for x in expected.values()):
            raise ValueError("its gradients are not finite")
    except Exception as error:
        return Outcome("no stock", f"{error!r:.120}")
    exact = functools.cache(lambda: step(copy.deepcopy(stock).double(), tokens))
    stock.zero_grad()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch_ext: fuse_loss")
            tx.nn.convert(model, fuse_loss=True)
            if difference := first_difference(step(model, tokens), expected, exact):
                return Outcome("wrong", difference)
            report = tx.nn.coverage(model, input_ids=tokens, labels=tokens, use_cache=False)
    except Exception as error:
        return Outcome("raises", f"{error!r:.120}")
    return Outcome("right", report.summary, tuple(each.block for each in report.fused))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="model types, such as llama")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"expected the model type of a causal model, got {unknown.pop()!r}")
    transformers.logging.set_verbosity_error()
    verdicts: Counter[str] = Counter()
    blocks: Counter[str] = Counter()
    for name in args.names:
        verdict, remark, fused = check(name, args.device)
        print(f"{name:28}{verdict:10}{remark}", flush=True)
        verdicts[verdict] += 1
        blocks.update(set(fused))
    print("Architectures:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    print("With a fused", ", ".join(f"{block}: {count}" for block, count in blocks.items()))
    sys.exit(verdicts["wrong"] + verdicts["raises"] > 0 or not verdicts["right"])


if __name__ == "__main__":
    main()
