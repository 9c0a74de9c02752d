"""A training step of a language model. The GPU holds one at a time, and each is timed once."""

import gc
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import torch_ext as tx
from benchmarks.fp8_recipe import emulate_fp8
from benchmarks.models import first_steps, training_step, wall_microseconds
from benchmarks.timing import OURS, Result, compare

BATCH, CONTEXT = 4, 2048
LLAMA_1B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
# Qwen3-30B-A3B, cut to 4 of its 48 layers.
QWEN3_MOE: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
MODELS = {"llama-1b": LLAMA_1B, "qwen3-moe": QWEN3_MOE}


class Measurement(NamedTuple):
    microseconds: float
    peak_bytes: int
    losses: list[float]


def apply_liger(model: Any, **parts: bool) -> None:
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")(model=model, **parts)


def apply_torchao(model: Any) -> None:
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name("rowwise")
    float8.convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: name != "lm_head"
    )


def compile_ours(model: Any) -> None:
    model.compile(backend="torch_ext")


convert = partial(tx.nn.convert, fuse_loss=True)
convert_to_fp8 = partial(convert, precision="fp8")
apply_liger_norms = partial(apply_liger, swiglu=False, fused_linear_cross_entropy=False)

# What is done to the model, in order.
VARIANTS: dict[str, list[Callable[[Any], object]]] = {
    "pytorch": [],
    "inductor": [lambda model: model.compile()],
    "liger": [apply_liger],
    "converted": [convert],
    "compiled": [convert, compile_ours],
    "liger-norms": [apply_liger_norms, convert],
    "torchao": [apply_torchao, lambda model: model.compile()],
    "recipe": [emulate_fp8],
    "fp8": [convert_to_fp8],
    "fp8-compiled": [convert_to_fp8, compile_ours],
    "fp8-liger-norms": [apply_liger_norms, convert_to_fp8],
}
measured: dict[tuple[str, str], Measurement] = {}


def make_step(name: str, variant: str) -> Callable[[], torch.Tensor]:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name], use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (BATCH, CONTEXT))
    for change in VARIANTS[variant]:
        change(model)
    return training_step(model, tokens, autocast=False)


def undoing_patches(name: str) -> AbstractContextManager[object]:
    """Liger replaces globals of the model's module, even when it is given an instance."""
    kind = MODELS[name]["model_type"]
    return mock.patch.dict(
        vars(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"))
    )


def measure(name: str, variant: str) -> Measurement:
    if (name, variant) not in measured:
        torch._dynamo.reset()
        gc.collect()
        torch.cuda.empty_cache()
        with undoing_patches(name):
            step, losses, peak = first_steps(partial(make_step, name, variant))
            time = wall_microseconds({variant: step}, calls=2, rounds=5)[variant]
        measured[name, variant] = Measurement(time, peak, losses)
        shown = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"  note: {variant} {time:.1f} / {peak >> 20} MiB, losses {shown}", flush=True)
    return measured[name, variant]


def check_losses(name: str, ours: str, peer: str) -> None:
    # The stock model rounds its logits to bf16. The FP8 recipe itself learns one batch more slowly
    # than that model, and by the third step a last bit of the weights moves its loss by 1%.
    reference, steps, bound = ("recipe", 2, 0.01) if "fp8" in ours else (peer, 3, 2**-8)
    actual, wanted = (measure(name, variant).losses[:steps] for variant in (ours, reference))
    if not abs(actual[-1] / wanted[-1] - 1) < bound:
        raise AssertionError(
            f"{name}-{ours}: the losses are {actual}, and {reference} has {wanted}"
        )


def race(name: str, ours: str, *peers: str) -> Iterator[Result]:
    sides = {peer: measure(name, peer) for peer in peers} | {OURS: measure(name, ours)}
    check_losses(name, ours, peers[0])
    times = {candidate: side.microseconds for candidate, side in sides.items()}
    peaks = {candidate: side.peak_bytes for candidate, side in sides.items()}
    yield compare(f"{name}-{ours}", times, peaks)


def has_liger() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def race_with_liger(name: str) -> Iterator[Result]:
    if has_liger():
        # Inductor takes minutes, so it is a peer only where the run has compiled it anyway.
        compiled = ["inductor"] if (name, "inductor") in measured else []
        yield from race(name, "liger-norms", "pytorch", "liger", *compiled)


def race_at_best(name: str) -> Iterator[Result]:
    """The fastest of our variants, which names the case, against every peer."""
    ours, peers = ["converted", "compiled"], ["pytorch", "inductor"]
    if has_liger():
        ours.append("liger-norms")
        peers.append("liger")
    yield from race(name, min(ours, key=lambda each: measure(name, each).microseconds), *peers)


def race_in_fp8(name: str) -> Iterator[Result]:
    """Each of our variants against every peer."""
    ours, peers = ["fp8", "fp8-compiled"], ["pytorch", "inductor"]
    if has_liger():
        ours.append("fp8-liger-norms")
        peers.append("liger")
    if importlib.util.find_spec("torchao"):
        peers.append("torchao")
    for variant in ours:
        yield from race(name, variant, *peers)


FAMILIES: dict[str, Callable[[], Iterator[Result]]] = {
    "llms": partial(race, "llama-1b", "converted", "pytorch"),
    "llms-compiled": partial(race, "llama-1b", "compiled", "inductor"),
    "llms-liger": partial(race_with_liger, "llama-1b"),
    "llms-moe": partial(race, "qwen3-moe", "converted", "pytorch"),
    "llms-moe-best": partial(race_at_best, "qwen3-moe"),
    "llms-fp8": partial(race_in_fp8, "llama-1b"),
}
