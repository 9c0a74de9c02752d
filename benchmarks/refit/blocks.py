"""Times the plans of the blocks' products and of grouped ones, inside whole calls."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import torch_ext as tx
from benchmarks.harness.passes import both_passes
from benchmarks.harness.passes import random as normal
from benchmarks.products.grouped import Layer, routed_offsets
from benchmarks.refit.measure import alone_on_the_gpu
from benchmarks.refit.products import MODELS, log_uniform, token_count
from benchmarks.refit.timings import AnyPlan, Record
from torch_ext._library import ops
from torch_ext._ops.plan import Plan, Shape, forced

Call = Callable[[], object]
# (experts, top k, hidden, inner): Qwen3-30B, OLMoE, DeepSeek-V2-Lite, Granite, gpt-oss, Mixtral.
EXPERTS = [(128, 8, 2048, 768), (64, 8, 2048, 1024), (64, 6, 2048, 1408), (32, 8, 1024, 512)]
EXPERTS += [(32, 4, 2880, 2880), (8, 2, 4096, 14336)]
MOST_MULTIPLICATIONS = 1e11
ROUNDS = 3


def _mlp(generator: random.Random) -> Call | None:
    hidden, inner, *_ = generator.choice(list(MODELS.values()))
    tokens, inner = token_count(generator, 128, 32768), inner // 64 * 64
    if tokens * hidden * inner > 2 * MOST_MULTIPLICATIONS:
        return None
    x, up, down = normal(tokens, hidden), normal(inner, hidden, scale=0.02), normal(hidden, inner)
    if generator.random() < 0.3:
        return partial(both_passes, partial(tx.mlp, activation="gelu"), (x, up, down), x)
    return partial(both_passes, lambda *t: tx.mlp(*t[:3], gate=t[3]), (x, up, down, up.flip(0)), x)


def _loss(generator: random.Random) -> Call | None:
    hidden, *_, classes = generator.choice(list(MODELS.values()))
    tokens = token_count(generator, 128, 16384)
    if tokens * hidden * classes > 3 * MOST_MULTIPLICATIONS:
        return None
    x, weight = normal(tokens, hidden), normal(classes, hidden, scale=0.02).requires_grad_()
    target = torch.randint(classes, (tokens,), device="cuda")
    return partial(tx.linear_cross_entropy, x, weight, target)


def _experts(generator: random.Random, is_block: bool) -> Call | None:
    experts, k, hidden, inner = generator.choice(EXPERTS)
    if generator.random() < 0.4:
        experts = log_uniform(generator, k, 256)
        hidden, inner = (128 * log_uniform(generator, 2, 32) for _ in range(2))
    tokens = token_count(generator, 16, 16384)
    if max(tokens * k, 400 * experts) * hidden * inner > MOST_MULTIPLICATIONS:
        return None
    x, up = normal(tokens, hidden), normal(experts, 2 * inner, hidden, scale=0.02)
    if not is_block:
        offsets = routed_offsets(Layer(tokens, experts, k, 0, 0, generator.random() < 0.7))
        grouped = lambda a, b: tx.grouped_gemm(a, b.mT, offsets=offsets)  # noqa: E731
        return partial(both_passes, grouped, (x.repeat(k, 1), up), normal(tokens * k, 2 * inner))
    logits = normal(tokens, experts) + normal(experts, scale=generator.choice([0, 0.7]))
    weights, ids = logits.topk(k)
    precision: Any = "fp8" if generator.random() < 0.2 else None
    moe = lambda x, *rest: tx.moe(x, ids, *rest, precision=precision)  # noqa: E731
    return partial(both_passes, moe, (x, weights, up, normal(experts, hidden, inner)), x)


def _drawn_call(generator: random.Random) -> Call:
    makers: list[Callable[[random.Random], Call | None]] = [_mlp, _mlp, _loss]
    makers += [partial(_experts, is_block=x) for x in (True, True, False)]
    make = generator.choice(makers)
    while (call := make(generator)) is None:
        pass
    return call


def _kernel_times(calls: Call) -> list[float]:
    """Of the launches that the planner logs. Each may start before the last one ends."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler, alone_on_the_gpu():
        calls()
    events = profiler.profiler.kineto_results.events()
    on_gpu = (x for x in events if x.device_type().name == "CUDA")
    kernels = sorted((x.start_ns(), x.end_ns(), x.name()) for x in on_gpu)
    return [
        (end - max(start, before[1])) / 1000
        for before, (start, end, name) in zip([(0, 0, ""), *kernels], kernels, strict=False)
        if "gemm_kernel" in name and ("Fused" in name or "GroupScheduler" in name)
    ]


def measure_block(seed: str) -> list[Record]:
    def run(plans: list[Any]) -> None:
        for plan in plans:
            with forced(plan, logs=True):
                call()

    with alone_on_the_gpu():
        torch.cuda.empty_cache()
        call = _drawn_call(random.Random(seed))
        run([None])
    candidates = {Shape(*x): list(map(Plan._make, rest)) for x, _, *rest in ops._take_plan_log()}
    plans = list({plan for each in candidates.values() for plan in each})
    turns = [plan for _ in range(ROUNDS) for plan in random.sample(plans, len(plans))]
    measured = _kernel_times(partial(run, turns))
    log = ops._take_plan_log()
    # Some product took a pass instead, so the launches cannot be told apart.
    if len(log) != len(measured):
        return []
    samples: dict[Shape, dict[AnyPlan, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (shape, plan, *_), time in zip(log, measured, strict=True):
        if Plan(*plan) in candidates[Shape(*shape)]:
            samples[Shape(*shape)][Plan(*plan)].append(time)
    return [
        Record("block", shape, {plan: statistics.median(x) for plan, x in each.items()})
        for shape, each in samples.items()
    ]
