"""The two cost models in C++, and the files that hold their fitted numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ext._library import ops
from torch_ext._ops.plan import LightPlan, Plan, Shape

SOURCES = Path(__file__).parents[2] / "csrc/kernels/gemm"
FIELD = re.compile(r"(?<=^  double )(\w+) = ([\d.e+-]+);", re.MULTILINE)
# What the light kernels' model takes for cuBLAS.
CUBLAS_PLAN = LightPlan(False, 0, 0, 0, 0, 0, 0)


def read_constants(header: Path) -> list[float]:
    return [float(x) for _, x in FIELD.findall(header.read_text())]


def write_constants(header: Path, constants: Sequence[float]) -> None:
    remaining = iter(constants)
    header.write_text(FIELD.sub(lambda m: f"{m[1]} = {next(remaining):g};", header.read_text()))


class Details(NamedTuple):
    modelled: Tensor
    #: What the planner goes by: the corrected time, with the numbers of the last build.
    estimated: Tensor
    features: Tensor


@dataclass(frozen=True)
class Model:
    kind: type[Plan] | type[LightPlan]
    folder: Path
    operator: str
    #: Of the network's first layer.
    width: int

    def constants(self) -> list[float]:
        return read_constants(self.folder / "cost_constants.h")

    def write(self, constants: Sequence[float]) -> None:
        write_constants(self.folder / "cost_constants.h", constants)

    def times(self, rows: Tensor, constants: Sequence[float]) -> Tensor:
        """Each row is a shape and a plan."""
        times: Tensor = getattr(ops, self.operator)(rows, constants, False)
        return times[:, 0]

    def details(self, rows: Tensor) -> Details:
        values = getattr(ops, self.operator)(rows, self.constants(), True)
        return Details(values[:, 0], values[:, 1], values[:, 2:].float())


HOPPER = Model(Plan, SOURCES, "_estimate_gemm_times", 96)
LIGHT = Model(LightPlan, SOURCES / "light", "_estimate_light_times", 64)
MODELS = (HOPPER, LIGHT)


def rows_of(shape: Shape, plans: Sequence[tuple[int, ...]]) -> Tensor:
    return torch.tensor([shape + plan for plan in plans])


def exceed_allowance(shape: Shape, plans: Sequence[Plan]) -> list[bool]:
    """For each, whether it takes too much memory to run whole."""
    return (HOPPER.details(rows_of(shape, plans)).features[:, 0] > 0).tolist() if plans else []
