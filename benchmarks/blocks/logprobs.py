"""Tokens' log-probabilities with their entropy, in bf16: for training, and forward alone."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.passes import block_case, both_passes, optional_peers, random
from benchmarks.harness.timing import REFERENCE, Case, Families

# (tokens, hidden, vocabulary)
SIZES = [(8192, 1024, 151936), (8192, 4096, 128256)]
TEMPERATURE = 0.8
Pair = tuple[Tensor, Tensor]


def logprobs_case(size: tuple[int, int, int], trains: bool) -> Case:
    tokens, hidden, classes = size
    tensors = random(tokens, hidden), random(classes, hidden, scale=2 * hidden**-0.5)
    target = torch.randint(classes, (tokens,), device="cuda")
    upstream = random(size[0]).float() if trains else None

    def formula(x: Tensor, weight: Tensor) -> Pair:
        logits = F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32)) / TEMPERATURE
        logprobs = logits.log_softmax(1)
        entropy = -(logprobs.exp() * logprobs).sum(1)
        return logprobs.gather(1, target[:, None])[:, 0], entropy.detach()

    def ours(x: Tensor, weight: Tensor) -> Pair:
        found: Any = tx.linear_logprobs(x, weight, target, temperature=TEMPERATURE, statistics=True)
        return found.logprobs, found.entropy.detach()

    def trl(x: Tensor, weight: Tensor) -> Pair:
        utils = importlib.import_module("trl.trainer.utils")
        options = TEMPERATURE, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy",)
        found = utils._ChunkedLogProbFunction.apply(x, weight, None, target, *options)
        return found[0], found[1].detach()

    def liger(x: Tensor, weight: Tensor) -> Pair:
        module = importlib.import_module("liger_kernel.ops.fused_linear_scaled_cross_entropy")
        function = module.LigerFusedLinearScaledCrossEntropyFunction
        losses, entropy = function.apply(x, weight, target, TEMPERATURE, -100, 1, True)
        return -losses, entropy.detach()

    def products() -> Sequence[Tensor]:
        logits = tensors[0] @ tensors[1].T
        return (logits @ tensors[1], logits.T @ tensors[0]) if trains else (logits,)

    def peer(function: Callable[..., Pair]) -> Callable[[], Callable[[], Sequence[Tensor]]]:
        return lambda: partial(both_passes, function, tensors, upstream, trains)

    others = optional_peers(trl=("trl", peer(trl)), liger=("liger_kernel", peer(liger)))
    name = f"{'x'.join(map(str, size))} {'training' if trains else 'forward'}"
    flops = (6 if trains else 2) * size[0] * size[1] * size[2]
    others |= {REFERENCE: products}
    return block_case(name, formula, ours, tensors, upstream, others, flops, trains)


def logprobs_cases() -> Iterator[Case]:
    return (logprobs_case(size, trains) for size in SIZES for trains in (True, False))


FAMILIES: Families = {"logprobs": logprobs_cases}
