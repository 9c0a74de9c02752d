"""Trains a character-level transformer on torch_ext's layers, on those in FP8, or on PyTorch's."""

import argparse
import math
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torch_ext as tx


@dataclass(frozen=True)
class Size:
    width: int
    depth: int
    heads: int
    context: int
    batch: int
    learning_rate: float
    warm_up_steps: int


SIZES = {
    "small": Size(64, depth=2, heads=4, context=64, batch=16, learning_rate=5e-3, warm_up_steps=10),
    # A higher rate or a shorter warm-up lets attention's logits grow into the hundreds. Two runs
    # that differ only in rounding then end a few percent apart.
    "large": Size(
        768, depth=6, heads=12, context=256, batch=64, learning_rate=4e-4, warm_up_steps=100
    ),
}

LAYERS = ["torch_ext", "fp8", "stock"]
VALIDATION_BATCHES = 8


def make_linear(inputs: int, outputs: int, layers: str) -> nn.Linear:
    if layers == "stock":
        return nn.Linear(inputs, outputs)
    return tx.nn.Linear(inputs, outputs, precision="fp8" if layers == "fp8" else None)


class GatedOutput(nn.Module):
    """residual + gate * (x @ weight.T), with a learnable gate that starts at 0."""

    def __init__(self, inputs: int, outputs: int, layers: str) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, outputs, bias=False)
        self.gate = nn.Parameter(torch.zeros(()))
        self.layers = layers

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weight = self.projection.weight
        if self.layers == "stock":
            return torch.addcmul(residual, self.gate, F.linear(x, weight))
        # One product, which reads the gate from device memory.
        return tx.linear(
            x,
            weight,
            residual=residual,
            alpha=self.gate,
            out_dtype=torch.float32,
            precision="fp8" if self.layers == "fp8" else None,
        )


class Block(nn.Module):
    def __init__(self, size: Size, layers: str) -> None:
        super().__init__()
        linear = partial(make_linear, layers=layers)
        self.heads = size.heads
        self.qkv = nn.Sequential(nn.LayerNorm(size.width), linear(size.width, 3 * size.width))
        self.attention_output = GatedOutput(size.width, size.width, layers)
        self.mlp = nn.Sequential(
            nn.LayerNorm(size.width), linear(size.width, 4 * size.width), nn.GELU()
        )
        self.mlp_output = GatedOutput(4 * size.width, size.width, layers)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = self.attention_output(attended.transpose(1, 2).flatten(2), x)
        result: Tensor = self.mlp_output(self.mlp(x), x)
        return result


class GPT(nn.Module):
    def __init__(self, vocabulary: int, size: Size, layers: str) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, size.width)
        self.positions = nn.Parameter(0.02 * torch.randn(size.context, size.width))
        nn.init.normal_(self.characters.weight, std=0.02)
        self.body = nn.Sequential(
            *(Block(size, layers) for _ in range(size.depth)),
            nn.LayerNorm(size.width),
            (nn.Linear if layers == "stock" else tx.nn.Linear)(size.width, vocabulary),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.body(self.characters(tokens) + self.positions[: tokens.shape[1]])
        return logits


def loss_of(model: GPT, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def split(tokens: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """The windows to train on, and batches from the text's last twentieth, which is held out."""
    cut = len(tokens) - max(len(tokens) // 20, size.context + 1)
    training, held_out = (
        part.unfold(0, size.context + 1, 1) for part in (tokens[:cut], tokens[cut:])
    )
    count = VALIDATION_BATCHES * size.batch
    return training, held_out[torch.arange(count) * len(held_out) // count].unflatten(
        0, (-1, size.batch)
    )


def train(tokens: Tensor, size: Size, steps: int, layers: str) -> None:
    """All kinds of layer start from the same weights and see the same batches."""
    torch.manual_seed(0)
    device = tokens.device
    model = GPT(int(tokens.max()) + 1, size, layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(
            (step + 1) / size.warm_up_steps, 0.55 + 0.45 * math.cos(math.pi * step / steps)
        ),
    )
    windows, held_out = split(tokens, size)
    starts = torch.randint(len(windows), (steps, size.batch)).to(device)
    print(f"{layers}: {sum(p.numel() for p in model.parameters()):,} parameters on {device}")

    losses, mean_loss, validation, since = [], math.nan, math.nan, time.perf_counter()
    for step in range(1, steps + 1):
        loss = loss_of(model, windows[starts[step - 1]])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % math.ceil(steps / 10) == 0 or step == steps:
            mean_loss = torch.stack(losses).mean().item()
            rate = len(losses) * size.batch * size.context / (time.perf_counter() - since)
            with torch.no_grad():
                validation = torch.stack([loss_of(model, x) for x in held_out]).mean().item()
            figures = f"loss {mean_loss:.4f}  validation {validation:.4f}  {rate:11,.0f} tokens/s"
            print(f"  step {step:4}/{steps}  {figures}", flush=True)
            losses, since = [], time.perf_counter()
    print(f"{layers}: final loss {mean_loss:.4f}, validation {validation:.4f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="text to learn (default: Python's help)")
    parser.add_argument(
        "--layers",
        choices=[*LAYERS, "both", "all"],
        default="torch_ext",
        help="both is torch_ext and stock",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=SIZES, help="default: small on a CPU, else large")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)
    size = SIZES[args.size or ("small" if args.device == "cpu" else "large")]
    if args.steps < 1:
        parser.error(f"expected --steps of at least 1, got {args.steps}")

    try:
        text = (
            args.file.read_text(encoding="utf-8-sig") if args.file else "\n".join(topics.values())
        )
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.file} as UTF-8 text: {error}")
    if len(text) < (least := 2 * (size.context + 1)):
        parser.error(f"expected at least {least} characters of text, got {len(text)}")
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([index[character] for character in text], device=args.device)

    for layers in {"both": ["torch_ext", "stock"], "all": LAYERS}.get(args.layers, [args.layers]):
        train(tokens, size, args.steps, layers)


if __name__ == "__main__":
    main()
