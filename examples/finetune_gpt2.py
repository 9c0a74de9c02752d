"""Fine-tunes a pretrained GPT-2 with and without ``convert``, and checks that the two agree.

Downloads the model, unless --model names a folder.
"""

import argparse
import copy
import inspect
from typing import Any

import torch
import transformers

import torch_ext as tx


def finetune(model: Any, batches: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for tokens in batches:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    # In eval mode, so that dropout does not tell the two runs apart.
    stock: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ours = tx.nn.convert(copy.deepcopy(stock.to(device).eval()))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    text = torch.tensor(tokenizer(inspect.getsource(argparse), verbose=False).input_ids)
    batches = text[: args.steps * 2 * 64].view(args.steps, 2, 64).to(device)

    with torch.no_grad():
        expected, actual = (model(batches[0]).logits for model in (stock, ours))
    error = float((actual - expected).norm() / expected.norm())
    print(f"relative difference of the logits on {device}: {error:.1e}")
    curves = finetune(stock, batches), finetune(ours, batches)
    for step, (before, after) in enumerate(zip(*curves, strict=True)):
        print(f"step {step:3}  stock {before:.5f}  converted {after:.5f}")
    if not (error < 1e-5 and torch.allclose(*curves, rtol=1e-3)):
        raise SystemExit("the converted model differs by more than rounding")


if __name__ == "__main__":
    main()
