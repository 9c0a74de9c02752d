"""The planners' constants, in the headers that hold them."""

import re
from pathlib import Path

HEADER = Path(__file__).parents[2] / "csrc/kernels/gemm/cost_constants.h"
LIGHT_HEADER = HEADER.parent / "light/cost_constants.h"
FIELD = re.compile(r"(?<=^  double )(\w+) = ([\d.e+-]+);", re.MULTILINE)


def read(header: Path = HEADER) -> list[float]:
    return [float(value) for _, value in FIELD.findall(header.read_text())]


def write(values: list[float], header: Path = HEADER) -> None:
    remaining = iter(values)
    header.write_text(FIELD.sub(lambda m: f"{m[1]} = {next(remaining):.3g};", header.read_text()))
