"""The plans of the GEMM kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ext._library import BUILD, check_arguments, ops, refuse_cuda
from torch_ext._ops.products import Activation

_MAX_CLUSTER_SIZE = 8
H100_GIGABYTES_PER_SECOND = 3352


class Plan(NamedTuple):
    """How the kernel runs a product; ``csrc/kernels/gemm/plan.h`` explains the fields."""

    consumer_rows: int
    consumer_cols: int
    pingpong: bool = False
    cluster_rows: int = 1
    cluster_cols: int = 1
    swapped: bool = False
    split_k: int = 1
    stream_k: bool = False
    compact: bool = False
    shifts: bool = False
    sums_in_cluster: bool = False

    @property
    def tile(self) -> tuple[int, int]:
        return self.consumer_rows * (1 if self.pingpong else 2), self.consumer_cols


class LightPlan(NamedTuple):
    """The same for the direct or the streaming kernel, in ``csrc/kernels/gemm/light/plan.h``."""

    streams: bool
    rows: int
    cols: int
    row_warps: int = 1
    col_warps: int = 1
    k_lanes: int = 1
    slices: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        return self.rows * self.row_warps, self.cols * self.col_warps


@dataclass(frozen=True)
class GemmPlan:
    """What :func:`gemm_plan` reports. The fields after ``packs`` describe our kernels."""

    #: ``hopper``, ``direct`` or ``stream`` (our kernels), ``cublas``, ``aten`` (CPU), or
    #: ``epilogue`` if there is no product.
    path: str
    #: Whether an operand is first copied into aligned rows.
    packs: bool = False
    #: Rows and columns of the result for one block, or for one thread of ``stream``, and the blocks
    #: of a cluster that share loads.
    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    #: ``cooperative`` or ``pingpong``.
    schedule: str | None = None
    #: Whether ``hopper`` computes the transposed result; ``tile`` and ``cluster`` are of that.
    swapped: bool = False
    split_k: int = 1
    stream_k: bool = False
    #: Whether the slices of K are added up in a cluster, with no workspace or second launch.
    sums_in_cluster: bool = False


def gemm_plan(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    out: Tensor | None = None,
) -> GemmPlan:
    """Tells how :func:`gemm` would run with these arguments, without running it.

    For a linear layer, pass ``input`` and ``weight.T``.
    """
    if not a.is_cuda:
        arguments = (a, b, c, None, None, None, 1.0, 1.0, out_dtype, split_k, activation)
        if out is None:
            check_arguments(ops._gemm.default, *arguments)
        else:
            check_arguments(ops._gemm_out.default, *arguments, out)
        return GemmPlan("aten")
    if not BUILD["cuda"]:
        refuse_cuda()
    index, packs, *fields = ops._explain_gemm(a, b, c, out_dtype, split_k, activation, out)
    path = ("epilogue", "cublas", "hopper", "direct", "stream")[index]
    if path in ("direct", "stream"):
        light = LightPlan(*fields)
        return GemmPlan(
            path,
            tile=light.tile,
            split_k=light.slices,
            sums_in_cluster=path == "direct" and 1 < light.slices <= _MAX_CLUSTER_SIZE,
        )
    if path != "hopper":
        return GemmPlan(path, bool(packs))
    plan = Plan(*fields)
    return GemmPlan(
        path,
        bool(packs),
        plan.tile,
        (plan.cluster_rows, plan.cluster_cols),
        "pingpong" if plan.pingpong else "cooperative",
        bool(plan.swapped),
        plan.split_k,
        bool(plan.stream_k),
        bool(plan.sums_in_cluster),
    )


def ranked_plans(
    size: tuple[int, int, int, int],
    layout: str,
    split_k: int = 0,
    sm_count: int = 132,
    math: str = "half",
    gigabytes_per_second: int = H100_GIGABYTES_PER_SECOND,
) -> list[Plan]:
    """The planner's candidates for a (batch, M, N, K) with contiguous operands, the chosen first.

    ``math`` is ``half``, ``tf32``, ``fp32`` or ``fp8``.
    """
    k_major = layout[0] == "n", layout[1] == "t"
    rows = ops._rank_gemm_plans(size, *k_major, split_k, sm_count, math, gigabytes_per_second)
    return [Plan(*fields) for fields in rows]


@contextmanager
def forced(
    plan: Plan | LightPlan | None = None, *, cublas: bool = False, hopper: bool = False
) -> Iterator[None]:
    """Sends every CUDA product, on any thread, down one path. For tests and benchmarks.

    ``hopper`` only rules out the light kernels.
    """
    fields = None if plan is None else [int(field) for field in plan]
    heavy, light = (None, fields) if isinstance(plan, LightPlan) else (fields, None)
    ops._override_gemm(cublas, heavy, hopper, light)
    try:
        yield
    finally:
        ops._override_gemm(False, None)
