"""Prints the errors of FP8 recipes on the tensors of a pretrained model, as a Markdown table.

It needs no GPU, and downloads the model.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import both_passes
from benchmarks.harness.timing import relative_error
from benchmarks.steps.fp8_recipe import BLOCK, Grain, rounded

TOKENS = 1024
# From a layer's input, its weight and its result's gradient, to the result and both gradients.
Recipe = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]


def emulated(grain: Grain, of_grad: torch.dtype = torch.float8_e4m3fn) -> Recipe:
    operand, gradient = partial(rounded, grain=grain), partial(rounded, grain=grain, dtype=of_grad)
    return lambda x, weight, grad: (
        operand(x) @ operand(weight).T,
        gradient(grad) @ operand(weight.T).T,
        gradient(grad.T) @ operand(x.T).T,
    )


RECIPES: dict[str, Recipe] = {
    "Ours": lambda x, w, grad: both_passes(partial(tx.linear, precision="fp8"), (x, w), grad),
    "1 x 128 for every operand": emulated((1, BLOCK)),
    "A scale for each row": emulated((1, None)),
    "The same, with e5m2 gradients": emulated((1, None), torch.float8_e5m2),
    "A scale for each tensor": emulated((None, None)),
}


def layer_tensors(name: str) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Of each linear layer below the head, in one training step on Python's help."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    calls: list[tuple[Tensor, Tensor, Tensor]] = []
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda own, x, y: calls.append((x[0][0], own.weight, y)))
    loss = model(tokens, labels=tokens).loss
    grads = torch.autograd.grad(loss, [result for _, _, result in calls])
    return [(x.detach(), w.detach(), grad[0]) for (x, w, _), grad in zip(calls, grads, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.fp8", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    errors: dict[str, list[list[float]]] = {name: [] for name in RECIPES}
    for x, weight, grad in layer_tensors(parser.parse_args().model):
        exact = both_passes(F.linear, (x.double(), weight.double()), grad.double())
        for name, recipe in RECIPES.items():
            errors[name].append(list(map(relative_error, recipe(x, weight, grad), exact)))
    print("| Recipe | Result | Input's gradient | Weight's gradient |\n|---|--:|--:|--:|")
    for name, rows in errors.items():
        cells = (f"{each.mean():.2f} / {each.max():.1f}" for each in 100 * torch.tensor(rows).T)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
