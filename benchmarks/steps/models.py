"""Whole training steps of Hugging Face models, and the host's cost of one small layer.

Both are timed by the wall clock, against stock eager PyTorch.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torch_ext as tx
from benchmarks.harness.timing import OURS, Result, compare, peak_bytes_of

STOCK = "stock"
BATCH, CONTEXT = 8, 1024
Step = Callable[[], object]
TrainingStep = Callable[[], torch.Tensor]


def wall_microseconds(
    steps: dict[str, Step], calls: int, rounds: int, device: str = "cuda"
) -> dict[str, float]:
    """The median over interleaved rounds."""
    synchronize = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in steps}
    for i in range(rounds):
        for name in list(steps)[:: 1 if i % 2 else -1]:
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                steps[name]()
            synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def make_model(name: str) -> Any:
    import transformers

    torch.manual_seed(0)
    config: Any
    if name == "gpt2":
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    else:
        config = transformers.LlamaConfig(
            num_hidden_layers=4, hidden_size=2048, intermediate_size=8192, vocab_size=32000
        )
    config.use_cache = False
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config).train()


def training_step(
    forward: TrainingStep, weights: Sequence[torch.Tensor], autocast: bool, rate: float = 1e-4
) -> TrainingStep:
    optimizer = torch.optim.AdamW(weights, lr=rate, fused=True)
    device = weights[0].device.type

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def make_step(name: str, kind: str, ours: bool) -> TrainingStep:
    model = make_model(name)
    tokens = torch.randint(model.config.vocab_size, (BATCH, CONTEXT), device="cuda")
    if ours:
        tx.nn.convert(model)
    weights = list(model.parameters())
    return training_step(lambda: model(tokens, labels=tokens).loss, weights, kind != "fp32")


def first_steps(make: Callable[[], TrainingStep]) -> tuple[TrainingStep, list[float], int]:
    """A new step, its first three losses, and its peak memory with the model and the optimizer."""
    before = torch.cuda.memory_allocated()
    step = make()
    losses = [float(step())]
    peak = peak_bytes_of(lambda: losses.append(float(step())), before)
    return step, [*losses, float(step())], peak


def race_model(name: str, kind: str) -> Result:
    steps: dict[str, Step] = {}
    losses, peaks = {}, {}
    for candidate in (STOCK, OURS):
        make = partial(make_step, name, kind, candidate == OURS)
        steps[candidate], (*_, losses[candidate]), peaks[candidate] = first_steps(make)
    if not abs(losses[OURS] / losses[STOCK] - 1) < 2e-3:
        raise AssertionError(f"{name}-{kind}: the losses after three steps are {losses}")
    return compare(f"{name}-{kind}", wall_microseconds(steps, calls=3, rounds=7), peaks)


def race_host() -> Iterator[Result]:
    """So small that the GPU waits for the host."""
    layers = {OURS: tx.nn.Linear(64, 64), STOCK: torch.nn.Linear(64, 64)}
    for layer in layers.values():
        layer.to("cuda", torch.bfloat16)
    x = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    inputs, upstream = (x, *layers[OURS].parameters()), torch.randn_like(x)
    functions: dict[str, Callable[..., torch.Tensor]] = {OURS: tx.linear, STOCK: F.linear}

    def both_ways(function: Callable[..., torch.Tensor]) -> object:
        return torch.autograd.grad(function(*inputs), inputs, upstream)

    def race(name: str, steps: dict[str, Step]) -> Result:
        times = wall_microseconds(steps, calls=200, rounds=15)
        return Result(name, times, times[STOCK] / times[OURS])

    forward: dict[str, Step] = {name: partial(f, *inputs) for name, f in functions.items()}
    with torch.no_grad():
        results = [race("linear, no grad", forward)]
    yield from results
    yield race("linear", forward)
    yield race(
        "linear and backward", {name: partial(both_ways, f) for name, f in functions.items()}
    )
    yield race("nn.Linear", {name: partial(layer, x) for name, layer in layers.items()})


def race_override() -> Iterator[Result]:
    """Models that `convert` hardly reaches, so small that the GPU waits for the host."""
    import transformers

    config = transformers.FalconConfig(
        vocab_size=512, hidden_size=256, num_hidden_layers=4, num_attention_heads=4
    )
    with torch.device("cuda"):
        falcon = transformers.FalconForCausalLM(config).bfloat16()
        layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 4).bfloat16()
        tokens, x = torch.randint(512, (2, 64)), torch.randn(2, 64, 256).bfloat16()

    def steps(loss: Callable[[], torch.Tensor], enabled: bool) -> None:
        with tx.override_matmul(enabled):
            for _ in range(5):
                loss().backward()

    losses = {"falcon": lambda: falcon(tokens, labels=tokens).loss}
    losses["encoder"] = lambda: encoder(x).sum()
    for name, loss in losses.items():
        candidates: dict[str, Step] = {k: partial(steps, loss, k == OURS) for k in (OURS, STOCK)}
        times = {k: t / 5 for k, t in wall_microseconds(candidates, calls=1, rounds=31).items()}
        yield Result(name, times, times[STOCK] / times[OURS])


EAGER = [("gpt2", "bf16"), ("gpt2", "fp32"), ("llama", "bf16")]
FAMILIES: dict[str, Callable[[], Iterator[Result]]] = {
    "models-converted": lambda: (race_model(*case) for case in EAGER),
    "host": race_host,
    "host-override": race_override,
}
