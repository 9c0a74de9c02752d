"""Trains a character-level transformer on torch_ext's layers, on PyTorch's, or on both in turn."""

import argparse
import math
import time
from dataclasses import dataclass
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


SIZES = {
    "small": Size(width=64, depth=2, heads=4, context=64, batch=16, learning_rate=5e-3),
    "large": Size(width=768, depth=6, heads=12, context=256, batch=64, learning_rate=1e-3),
}


class GatedOutput(nn.Module):
    """residual + gate * (x @ weight.T), with a learnable gate that starts at 0."""

    def __init__(self, inputs: int, outputs: int, ours: bool) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, outputs, bias=False)
        self.gate = nn.Parameter(torch.zeros(()))
        self.ours = ours

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weight = self.projection.weight
        if self.ours:
            # One kernel, which reads the gate from device memory.
            return tx.linear(x, weight, residual=residual, alpha=self.gate, out_dtype=torch.float32)
        return torch.addcmul(residual, self.gate, F.linear(x, weight))


class Block(nn.Module):
    def __init__(self, size: Size, ours: bool) -> None:
        super().__init__()
        linear = tx.nn.Linear if ours else nn.Linear
        self.heads = size.heads
        self.qkv = nn.Sequential(nn.LayerNorm(size.width), linear(size.width, 3 * size.width))
        self.attention_output = GatedOutput(size.width, size.width, ours)
        self.mlp = nn.Sequential(
            nn.LayerNorm(size.width), linear(size.width, 4 * size.width), nn.GELU()
        )
        self.mlp_output = GatedOutput(4 * size.width, size.width, ours)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = self.attention_output(attended.transpose(1, 2).flatten(2), x)
        result: Tensor = self.mlp_output(self.mlp(x), x)
        return result


class GPT(nn.Module):
    def __init__(self, vocabulary: int, size: Size, ours: bool) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, size.width)
        self.positions = nn.Parameter(0.02 * torch.randn(size.context, size.width))
        nn.init.normal_(self.characters.weight, std=0.02)
        self.body = nn.Sequential(
            *(Block(size, ours) for _ in range(size.depth)),
            nn.LayerNorm(size.width),
            (tx.nn.Linear if ours else nn.Linear)(size.width, vocabulary),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.body(self.characters(tokens) + self.positions[: tokens.shape[1]])
        return logits


def train(tokens: Tensor, size: Size, steps: int, ours: bool) -> None:
    """Both kinds of layer start from the same weights and see the same batches."""
    torch.manual_seed(0)
    device = tokens.device
    name = "torch_ext" if ours else "stock"
    model = GPT(int(tokens.max()) + 1, size, ours).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    windows = tokens.unfold(0, size.context + 1, 1)
    starts = torch.randint(len(windows), (steps, size.batch)).to(device)
    print(f"{name}: {sum(p.numel() for p in model.parameters()):,} parameters on {device}")

    losses, mean_loss, since = [], math.nan, time.perf_counter()
    for step in range(1, steps + 1):
        batch = windows[starts[step - 1]]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % math.ceil(steps / 10) == 0 or step == steps:
            mean_loss = torch.stack(losses).mean().item()
            rate = len(losses) * size.batch * size.context / (time.perf_counter() - since)
            print(
                f"  step {step:4}/{steps}  loss {mean_loss:.4f}  {rate:11,.0f} tokens/s", flush=True
            )
            losses, since = [], time.perf_counter()
    print(f"{name}: final loss {mean_loss:.4f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="text to learn (default: Python's help)")
    parser.add_argument("--layers", choices=["torch_ext", "stock", "both"], default="torch_ext")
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
    if len(text) <= size.context:
        parser.error(f"expected more than {size.context} characters of text, got {len(text)}")
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([index[character] for character in text], device=args.device)

    for layers in ["torch_ext", "stock"] if args.layers == "both" else [args.layers]:
        train(tokens, size, args.steps, ours=layers == "torch_ext")


if __name__ == "__main__":
    main()
