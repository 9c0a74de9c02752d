"""One frozen layer with PEFT's fp32 adapter, under autocast: forward and backward."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import block_case, random
from benchmarks.harness.timing import OURS, Case, Families

# (tokens, inputs, outputs, rank)
SIZES = [(8192, 2048, 2048, 16), (8192, 4096, 14336, 16), (2048, 4096, 4096, 64)]
SCALE = 2


def passes(model: Any, x: Tensor, upstream: Tensor) -> Sequence[Tensor]:
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        result = model(x)
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)


def lora_case(size: tuple[int, int, int, int]) -> Case:
    import peft

    tokens, inputs, outputs, rank = size
    x, upstream = random(tokens, inputs), random(tokens, outputs)
    layer = torch.nn.Linear(inputs, outputs, bias=False, device=x.device, dtype=x.dtype)
    config = peft.LoraConfig(
        r=rank, lora_alpha=SCALE * rank, target_modules=["0"], init_lora_weights=False
    )
    stock: Any = peft.get_peft_model(torch.nn.Sequential(layer), config).get_base_model()
    stock = stock[0]

    def formula(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return F.linear(x, layer.weight.to(x.dtype)) + SCALE * F.linear(F.linear(x, a), b)

    models = {
        OURS: tx.nn.convert(copy.deepcopy(stock)),
        "eager": stock,
        "compile": torch.compile(stock, dynamic=False),
    }
    tensors = [x, *(each.detach() for each in stock.parameters() if each.requires_grad)]
    flops = 2 * tokens * (2 * inputs * outputs + 3 * rank * (inputs + outputs))
    # The formula is only the reference.
    case = block_case("x".join(map(str, size)), formula, formula, tensors, upstream, {}, flops)
    candidates = {name: partial(passes, model, x, upstream) for name, model in models.items()}
    return replace(case, candidates=candidates)


FAMILIES: Families = {"lora": partial(map, lora_case, SIZES)}
