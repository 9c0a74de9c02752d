"""One contender on one job, in a process of its own, since Liger and Unsloth patch globally."""

import gc
import importlib
import os
import time
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.steps.jobs.building import stock_model
from benchmarks.steps.jobs.catalog import Job
from benchmarks.steps.jobs.contenders import CONTENDERS, PYTORCH, RECIPE, own_loss
from benchmarks.steps.jobs.turns import Outcome, Turns, serve
from benchmarks.steps.models import first_steps, wall_microseconds
from torch_ext._ops.plan import forced

# Longer than any step that a stopped process has left in the GPU's queue.
SETTLING_SECONDS = 0.4
LIGER_TUNING = "LIGER_FUSED_MOE_AUTOTUNE"


class Task(NamedTuple):
    name: str
    job: Job
    contender: str
    device: str


def rehearse(task: Task, turns: Turns) -> None:
    """Compiles and loads kernels on a small part of the model, so that many can do so at once."""
    contender = CONTENDERS[task.contender]
    # Under LoRA the first layer has a graph of its own, since its input needs no gradient.
    job = task.job.resized(num_hidden_layers=2 if task.job.lora else 1)
    if contender.loss is own_loss and task.contender != "liger":
        job = job.resized(vocab_size=1024)
    turns.reserve(job.estimated_bytes(has_optimizer=False, keeps_logits=False))
    float(contender.make_step(job, task.device, optimizes=False)())
    gc.collect()
    torch.cuda.empty_cache()


def measure(task: Task, turns: Turns) -> Outcome:
    job, contender = task.job, CONTENDERS[task.contender]
    if contender.build is stock_model:
        # Otherwise layers past the limit would quietly run uncompiled.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        rehearse(task, turns)
    keeps_logits = task.contender in (PYTORCH, RECIPE)
    turns.reserve(job.estimated_bytes(has_optimizer=True, keeps_logits=keeps_logits))
    step, losses, peak = first_steps(partial(contender.make_step, job, task.device))
    if task.contender == RECIPE:
        return {"losses": losses}
    # A full collection of the compiler's objects takes longer than a step.
    gc.freeze()
    turns.be_alone()
    settled = time.monotonic() + SETTLING_SECONDS
    while time.monotonic() < settled:
        float(step())
    times = wall_microseconds({task.contender: step}, calls=2, rounds=3, device=task.device)
    return {"microseconds": times[task.contender], "peak_bytes": peak, "losses": losses}


def work(task: Task, turns: Turns) -> Outcome:
    if needed := CONTENDERS[task.contender].needs:
        importlib.import_module(needed)
    # Seconds of imports, for which no memory need be reserved.
    if task.job.lora:
        importlib.import_module("peft")
    kind = task.job.config["model_type"]
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    if task.job.other_gpus:
        # A graph from the shared cache may have been lowered for Hopper.
        torch.compiler.config.cache_key_tag += "-other-gpus"
    with forced(cublas=True) if task.job.other_gpus else nullcontext():
        outcome = measure(task, turns)
    if (
        task.contender == "liger"
        and "num_experts" in task.job.config
        and LIGER_TUNING in os.environ
    ):
        outcome["note"] = f"it ran with `{LIGER_TUNING}={os.environ[LIGER_TUNING]}`"
    return outcome


if __name__ == "__main__":
    serve(work)
