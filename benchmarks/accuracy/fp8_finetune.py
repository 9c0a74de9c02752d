"""Fine-tunes a pretrained model in bf16 and with all its projections in FP8, and prints the
validation losses as a Markdown table. The learning rate is chosen first, by bf16 runs alone.
"""

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_ext as tx

RATES = (1e-4, 3e-4, 1e-3)
SEEDS = (1, 2, 3)
BATCH, CONTEXT, HELD_OUT_EVERY = 8, 512, 20


@cache
def windows_of(model: str, text: Path) -> tuple[Tensor, Tensor]:
    """For training, and for validation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    lines = tokenizer(text.read_text().splitlines(keepends=True)).input_ids
    windows = torch.tensor([*itertools.chain(*lines)]).unfold(0, CONTEXT, CONTEXT)
    is_held_out = torch.arange(len(windows)) % HELD_OUT_EVERY == 0
    return windows[~is_held_out], windows[is_held_out]


def validation_loss(
    args: argparse.Namespace, windows: tuple[Tensor, Tensor], run: tuple[float, int, str | None]
) -> float:
    """After one run, in the precision that it trained in. The seed orders the batches."""
    (rate, seed, precision), (training, held_out) = run, (x.to(args.device) for x in windows)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tx.nn.convert(model.to(args.device).train(), fuse_loss=True)
    for layer in model.base_model.modules():
        if isinstance(layer, tx.nn.Linear):
            layer.precision = "fp8" if precision else None

    def loss_of(tokens: Tensor) -> Any:
        with torch.autocast(args.device, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
    for rows in itertools.islice(itertools.cycle(order.to(args.device).split(BATCH)), args.steps):
        loss_of(training[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(sum(loss_of(x) * len(x) for x in held_out.split(BATCH)) / len(held_out))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy.fp8_finetune", description=__doc__
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    run = partial(validation_loss, args, windows_of(args.model, args.text))
    # One run of a small model leaves the GPU waiting for the host.
    with ProcessPoolExecutor(2 * len(SEEDS), multiprocessing.get_context("spawn")) as pool:
        tried = dict(zip(RATES, pool.map(run, [(x, 0, None) for x in RATES]), strict=True))
        print("bf16 by learning rate:", ", ".join(f"{k:g}: {x:.4f}" for k, x in tried.items()))
        rate = min(RATES, key=tried.__getitem__)
        losses = list(pool.map(run, itertools.product([rate], SEEDS, (None, "fp8"))))
    print("| Seed | bf16 | FP8 | Difference |\n|---|--:|--:|--:|")
    for seed, plain, fp8 in zip(SEEDS, losses[0::2], losses[1::2], strict=True):
        print(f"| {seed} | {plain:.4f} | {fp8:.4f} | {fp8 / plain - 1:+.2%} |")


if __name__ == "__main__":
    main()
