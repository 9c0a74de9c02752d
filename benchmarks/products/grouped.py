"""The three grouped products of a layer of experts, in bf16."""

import importlib
import importlib.util
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, REFERENCE, Case, Families, Inputs, relative_error
from benchmarks.products.gemm import random_matrix


class Layer(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    n: int
    k: int
    skewed: bool


LAYERS = [
    Layer(8192, 128, 8, 1536, 2048, True),
    Layer(8192, 128, 8, 2048, 768, True),
    Layer(8192, 64, 8, 2048, 2048, False),
    Layer(8192, 8, 2, 4096, 14336, True),
    Layer(1024, 128, 8, 1536, 2048, True),
]
DECODING = Layer(32, 128, 8, 1536, 2048, True)


def routed_offsets(layer: Layer) -> Tensor:
    """A token's experts are the top k of normal logits. With a skew, each expert has a bias."""
    logits = torch.randn(layer.tokens, layer.experts, device="cuda")
    if layer.skewed:
        logits += 0.7 * torch.randn(layer.experts, device="cuda")
    counts = logits.topk(layer.top_k).indices.flatten().bincount(minlength=layer.experts)
    return F.pad(counts.cumsum(0), (1, 0)).int()


def in_fp64(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    groups = [slice(*bounds) for bounds in pairwise(offsets.tolist())]
    if b.dim() == 3:
        return torch.cat([a[rows].double() @ w.double() for rows, w in zip(groups, b, strict=True)])
    return torch.stack([a[:, rows].double() @ b[rows].double() for rows in groups])


def grouped_case(layer: Layer, offsets: Tensor, product: str) -> Case:
    """The weights are [experts, N, K], as in nn.Linear."""
    tokens, experts, top_k, n, k, skewed = layer
    rows, ends = tokens * top_k, offsets[1:].clone()

    def make_inputs() -> Inputs:
        if product == "wgrad":
            return random_matrix(rows, n).T, random_matrix(rows, k)
        weights = random_matrix(experts, n, k)
        if product == "dgrad":
            return random_matrix(rows, n), weights
        return random_matrix(rows, k), weights.mT

    def even_bmm(a: Tensor, b: Tensor) -> Tensor:
        if product == "wgrad":
            return torch.bmm(a.T.view(experts, -1, n).mT, b.view(experts, -1, k))
        return torch.bmm(a.unflatten(0, (experts, -1)), b)

    def quack(a: Tensor, b: Tensor) -> Any:
        bounds = {"cu_seqlens_k" if product == "wgrad" else "cu_seqlens_m": offsets}
        return importlib.import_module("quack.gemm_interface").gemm(a, b, **bounds)

    # An expert without rows has a gradient to write, but no weight to read.
    matrices = experts if product == "wgrad" else int(offsets.diff().count_nonzero())
    return Case(
        name=f"{tokens} {top_k}/{experts} {n}x{k}{'' if skewed else ' even'} {product}",
        make_inputs=make_inputs,
        candidates={
            OURS: lambda a, b: tx.grouped_gemm(a, b, offsets=offsets),
            "torch": lambda a, b: F.grouped_mm(a, b, offs=ends),
            REFERENCE: even_bmm,
        }
        | ({"quack": quack} if importlib.util.find_spec("quack") else {}),
        error_of=lambda result, ab: relative_error(result, in_fp64(ab[0], ab[1], offsets)),
        tolerance=2**-8,
        bytes_moved=2 * (rows * (n + k) + matrices * n * k),
        flops=2 * rows * n * k,
        measures_memory=True,
    )


def cases() -> Iterator[Case]:
    for layer in LAYERS:
        offsets = routed_offsets(layer)
        for product in ("forward", "dgrad", "wgrad"):
            yield grouped_case(layer, offsets, product)
    yield grouped_case(DECODING, routed_offsets(DECODING), "forward")


FAMILIES: Families = {"grouped": cases}
