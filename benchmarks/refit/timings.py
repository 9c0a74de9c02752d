"""The timed plans that the planner is fitted to. Each card has a file of compressed JSON lines."""

import json
import lzma
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch_ext._ops.plan import LightPlan, Plan, Shape

FOLDER = Path(__file__).parent / "data"
# Timed beside the plans: `torch.bmm`, and what we run if the light kernels are ruled out.
CUBLAS, ROUTED = "cublas", "routed"
AnyPlan = Plan | LightPlan | str


class Record(NamedTuple):
    #: ``model``, ``random``, ``light``, ``block`` or ``benchmark``; or one of power.py.
    source: str
    shape: Shape
    microseconds: dict[AnyPlan, float]


def is_held_out(source: str, shape: Shape) -> bool:
    """The benchmarks' products and a quarter of all sizes, on any card, are never fitted."""
    return source == "benchmark" or zlib.crc32(str(list(shape[:4])).encode()) % 4 == 0


def append(path: Path, records: Iterable[Record]) -> None:
    with lzma.open(path, "at") as file:
        for source, shape, times in records:
            # In a fixed order the plans compress well.
            plans = sorted(times, key=str)
            names = [x if isinstance(x, str) else list(map(int, x)) for x in plans]
            rounded = [float(f"{times[plan]:.4g}") for plan in plans]
            line = [source, list(map(int, shape)), names, rounded]
            print(json.dumps(line, separators=(",", ":")), file=file)


def read(path: Path) -> list[Record]:
    def plan_of(x: str | list[int]) -> AnyPlan:
        if isinstance(x, str):
            return x
        return Plan._make(x) if len(x) == len(Plan._fields) else LightPlan._make(x)

    with lzma.open(path, "rt") as file:
        return [
            Record(source, Shape._make(shape), dict(zip(map(plan_of, plans), times, strict=True)))
            for source, shape, plans, times in map(json.loads, file)
        ]


def by_card(folder: Path = FOLDER, *, held_out: bool) -> dict[str, list[Record]]:
    return {
        path.name.removesuffix(".jsonl.xz"): [
            x for x in read(path) if is_held_out(x.source, x.shape) == held_out
        ]
        for path in sorted(folder.glob("*.jsonl.xz"))
    }
