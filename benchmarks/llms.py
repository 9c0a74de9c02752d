"""A training step of Llama-3.2-1B. The GPU holds one model at a time, and each is timed once."""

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
from benchmarks.models import first_steps, training_step, wall_microseconds
from benchmarks.timing import OURS, Result, compare

BATCH, CONTEXT = 4, 2048
LLAMA_1B: dict[str, Any] = {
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


class Measurement(NamedTuple):
    microseconds: float
    peak_bytes: int
    loss: float


def apply_liger(model: Any, **parts: bool) -> None:
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    patches.apply_liger_kernel_to_llama(model=model, **parts)


def convert(model: Any) -> None:
    tx.nn.convert(model, fuse_loss=True)


# What is done to the model, in order.
VARIANTS: dict[str, list[Callable[[Any], None]]] = {
    "pytorch": [],
    "inductor": [lambda model: model.compile()],
    "liger": [apply_liger],
    "converted": [convert],
    "compiled": [convert, lambda model: model.compile(backend="torch_ext")],
    "liger-norms": [partial(apply_liger, swiglu=False, fused_linear_cross_entropy=False), convert],
}
measured: dict[str, Measurement] = {}


def make_step(variant: str) -> Callable[[], torch.Tensor]:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_1B, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (BATCH, CONTEXT))
    for change in VARIANTS[variant]:
        change(model)
    return training_step(model, tokens, autocast=False)


def undoing_patches() -> AbstractContextManager[object]:
    """Liger replaces globals of the model's module, even when it is given an instance."""
    return mock.patch.dict(
        vars(importlib.import_module("transformers.models.llama.modeling_llama"))
    )


def measure(variant: str) -> Measurement:
    if variant not in measured:
        torch._dynamo.reset()
        gc.collect()
        torch.cuda.empty_cache()
        with undoing_patches():
            step, loss, peak = first_steps(partial(make_step, variant))
            time = wall_microseconds({variant: step}, calls=2, rounds=5)[variant]
        measured[variant] = Measurement(time, peak, loss)
        print(f"  note: {variant} {time:.1f} / {peak >> 20} MiB, loss {loss:.4f}", flush=True)
    return measured[variant]


def race(ours: str, *peers: str) -> Iterator[Result]:
    sides = {peer: measure(peer) for peer in peers} | {OURS: measure(ours)}
    losses = {name: side.loss for name, side in sides.items()}
    # The stock model rounds its logits to bf16.
    if not abs(losses[OURS] / losses[peers[0]] - 1) < 2**-8:
        raise AssertionError(f"llama-1b-{ours}: the losses after three steps are {losses}")
    times = {name: side.microseconds for name, side in sides.items()}
    peaks = {name: side.peak_bytes for name, side in sides.items()}
    yield compare(f"llama-1b-{ours}", times, peaks)


def race_with_liger() -> Iterator[Result]:
    if importlib.util.find_spec("liger_kernel"):
        # Inductor takes minutes, so it is a peer only where the run has compiled it anyway.
        yield from race("liger-norms", "pytorch", "liger", *measured.keys() & {"inductor"})


FAMILIES: dict[str, Callable[[], Iterator[Result]]] = {
    "llms": partial(race, "converted", "pytorch"),
    "llms-compiled": partial(race, "compiled", "inductor"),
    "llms-liger": race_with_liger,
}
