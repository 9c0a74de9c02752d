"""A mixture of experts: forward and backward, in bf16."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import block_case, random
from benchmarks.harness.timing import REFERENCE, Case, Families

# (tokens, experts, top k, hidden, inner, skew)
SIZES = [
    (8192, 128, 8, 2048, 768, 1),
    (16384, 64, 8, 2048, 1024, 0),
    (8192, 8, 2, 4096, 14336, 1),
]


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    if rows.dtype == torch.float64:  # The exact result, which grouped_mm does not give.
        return torch.cat(list(map(F.linear, rows.split(counts.tolist()), weight)))
    return F.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))


def formula(ids: Tensor, x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The steps of Transformers 5's experts on `grouped_mm`."""
    sorted_ids, slots = ids.flatten().sort()
    counts = torch.histc(sorted_ids.int(), bins=len(up), min=0, max=len(up) - 1)
    gate, other = grouped_linear(x[slots // ids.shape[1]], up, counts).chunk(2, dim=-1)
    outputs = grouped_linear(F.silu(gate) * other, down, counts)
    outputs = torch.empty_like(outputs).index_copy_(0, slots, outputs)
    return (outputs.view(*ids.shape, -1) * weights.unsqueeze(-1)).sum(1)


def moe_case(size: tuple[int, int, int, int, int, int]) -> Case:
    tokens, experts, k, hidden, inner, skew = size
    logits = torch.randn(tokens, experts, device="cuda")
    top, ids = (logits + 0.7 * skew * torch.randn_like(logits[0])).topk(k)
    x, upstream = random(tokens, hidden), random(tokens, hidden)
    up = random(experts, 2 * inner, hidden, scale=hidden**-0.5)
    down = random(experts, hidden, inner, scale=inner**-0.5)
    evenly_routed = x.repeat(k, 1).view(experts, -1, hidden)

    def ours(x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return tx.moe(x, ids, weights, up, down)

    def products() -> Sequence[Tensor]:
        rows = evenly_routed
        wide, narrow = rows @ up.mT, rows @ down
        return narrow @ down.mT, rows.mT @ narrow, wide @ up, wide.mT @ rows

    name = f"{tokens}x{hidden}x{inner} {k} of {experts}" + (" skewed" if skew else "")
    tensors = x, top.softmax(-1).to(x.dtype), up, down
    flops = 6 * tokens * k * 3 * hidden * inner
    return block_case(
        name, partial(formula, ids), ours, tensors, upstream, {REFERENCE: products}, flops
    )


FAMILIES: Families = {"moe": partial(map, moe_case, SIZES)}
