"""The plans of the GEMM kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._library import BUILD, check_arguments, ops, refuse_cuda
from torch_ext._ops.products import Activation

_MAX_CLUSTER_SIZE = 8
H100_GIGABYTES_PER_SECOND = 3352
MATH_BYTES = {"half": 2, "tf32": 4, "fp32": 4, "fp64": 8, "fp8": 1}


class Shape(NamedTuple):
    """A product of contiguous operands on some GPU, as the planner sees it."""

    batch: int
    m: int
    n: int
    k: int
    a_k_major: bool = True
    b_k_major: bool = True
    #: An index into ``MATH_BYTES``.
    math: int = 0
    sm_count: int = 132
    out_bytes: int = 2
    c_bytes: int = 0
    smooth_activation: bool = False
    gigabytes_per_second: int = H100_GIGABYTES_PER_SECOND
    #: 1 for a, and 2 for b.
    gathered: int = 0
    long_epilogue: bool = False
    has_uneven_rows: bool = False

    @classmethod
    def of(cls, size: Sequence[int], layout: str, math: str = "half", **others: Any) -> "Shape":
        """For a (batch, M, N, K), and a layout such as ``nt``."""
        batch, m, n, k = size
        k_major = layout[0] == "n", layout[1] == "t"
        others.setdefault("out_bytes", max(MATH_BYTES[math], 2))
        return cls(batch, m, n, k, *k_major, list(MATH_BYTES).index(math))._replace(**others)

    @property
    def math_name(self) -> str:
        return list(MATH_BYTES)[self.math]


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


def ranked_plans(shape: Shape, split_k: int = 0, among: Sequence[Plan] = ()) -> list[Plan]:
    """The Hopper kernel's candidates, or else the given plans, with the chosen one first."""
    fields = [field for plan in among for field in plan]
    return list(map(Plan._make, ops._rank_gemm_plans(shape, split_k, fields)))


def ranked_light_plans(shape: Shape) -> list[LightPlan]:
    return list(map(LightPlan._make, ops._rank_light_plans(shape)))


def chosen_light_plan(shape: Shape) -> LightPlan | None:
    """None where the Hopper kernel, or cuBLAS for fp64, is chosen instead."""
    fields = ops._choose_light_plan(shape)
    return LightPlan._make(fields) if fields else None


@contextmanager
def forced(
    plan: Plan | LightPlan | None = None,
    *,
    cublas: bool = False,
    hopper: bool = False,
    logs: bool = False,
) -> Iterator[None]:
    """Sends every CUDA product, on any thread, down one path. For tests and benchmarks.

    ``hopper`` only rules out the light kernels. ``logs`` fills ``_take_plan_log``.
    """
    fields = None if plan is None else [int(field) for field in plan]
    heavy, light = (None, fields) if isinstance(plan, LightPlan) else (fields, None)
    ops._override_gemm(cublas, heavy, hopper, light, logs)
    try:
        yield
    finally:
        ops._override_gemm(False, None)
