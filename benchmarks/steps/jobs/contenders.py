"""Who runs a job, and what each does to its model."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.steps.fp8_recipe import emulate_fp8
from benchmarks.steps.jobs.building import IGNORED, make_batch, stock_model, unsloth_model
from benchmarks.steps.jobs.catalog import Job
from benchmarks.steps.models import training_step

PYTORCH, ONE_LINE, RECIPE = "pytorch", "one-line", "recipe"
LIGER, TORCHAO = "liger_kernel.transformers.monkey_patch", "torchao.float8"
Loss = Callable[[], Tensor]


def language_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def apply_liger(model: Any, job: Job) -> None:
    patches = importlib.import_module(LIGER)
    apply = getattr(patches, f"apply_liger_kernel_to_{job.config['model_type']}")
    apply(model=language_model(model))


def apply_torchao(model: Any, job: Job) -> None:
    importlib.import_module(TORCHAO).convert_to_float8_training(
        model, module_filter_fn=lambda _, name: name != "lm_head"
    )


def compile_layers(model: Any, job: Job) -> None:
    """Traced as a whole, the model would build a causal mask and lose the causal kernel."""
    for layer in language_model(model).model.layers:
        layer.compile(dynamic=False)


def convert(model: Any, job: Job) -> None:
    tx.nn.convert(model, fuse_loss=True, precision="fp8" if job.fp8 else None)


def own_loss(model: Any, tokens: Tensor, labels: Tensor) -> Loss:
    return lambda: model(input_ids=tokens, labels=labels).loss


def head_and_loss(hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden.flatten(0, 1)[rows], weight).float(), targets)


def compiled_loss(model: Any, tokens: Tensor, labels: Tensor) -> Loss:
    """Over the labelled tokens alone. They are found ahead of the step, as a data loader can."""
    shifted = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    rows = (shifted != IGNORED).nonzero().flatten()
    inner, targets = language_model(model), shifted[rows]
    loss = torch.compile(head_and_loss, dynamic=False)
    return lambda: loss(inner.model(tokens).last_hidden_state, inner.lm_head.weight, rows, targets)


@dataclass(frozen=True)
class Contender:
    label: str
    changes: Sequence[Callable[[Any, Job], None]] = ()
    # A module that is imported before Transformers.
    needs: str | None = None
    is_ours: bool = False
    compiles: bool = False
    joins: Callable[[Job], bool] = lambda job: True
    build: Callable[[Job, str], Any] = stock_model
    loss: Callable[[Any, Tensor, Tensor], Loss] = own_loss

    def make_step(self, job: Job, device: str, optimizes: bool = True) -> Callable[[], Tensor]:
        model = self.build(job, device)
        for change in self.changes:
            change(model, job)
        loss = self.loss(model, *make_batch(job, device))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        # The norms' weights alone make an optimizer that takes no room.
        optimized = [weight for weight in weights if optimizes or job.lora or weight.dim() == 1]
        return training_step(loss, optimized, autocast=job.lora, rate=job.rate)


CONTENDERS = {
    PYTORCH: Contender("PyTorch"),
    "liger": Contender("Liger", [apply_liger], LIGER),
    "expert": Contender("compiled layers", [compile_layers], compiles=True, loss=compiled_loss),
    "unsloth": Contender(
        "Unsloth",
        needs="unsloth",
        compiles=True,
        joins=lambda job: job.lora and "num_experts" not in job.config,
        build=unsloth_model,
    ),
    "torchao": Contender(
        "torchao",
        [apply_torchao, compile_layers],
        TORCHAO,
        compiles=True,
        joins=lambda job: job.fp8,
        loss=compiled_loss,
    ),
    RECIPE: Contender("our recipe", [lambda model, _: emulate_fp8(model)], joins=lambda j: j.fp8),
    ONE_LINE: Contender("one line", [convert], is_ours=True),
}


def entries(name: str, jobs: dict[str, Job]) -> dict[str, str]:
    """The contenders of a job, each with the job whose run stands for it."""
    job = jobs[name]
    base = job.base or name
    return {
        key: base if contender.joins(jobs[base]) and not contender.is_ours else name
        for key, contender in CONTENDERS.items()
        if contender.joins(job)
    }
