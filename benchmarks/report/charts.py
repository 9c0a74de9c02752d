"""The docs' charts, as SVG."""

import math
from collections.abc import Callable, Iterable
from typing import Any

TOP, PITCH = 48, 24
BLUE, ORANGE, GREY = "#7db7e8", "#f0a868", "#bbb"


def picture(title: str, shapes: list[str], height: int) -> str:
    size = f'width="720" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="8" y="18" font-weight="bold">{title}</text>',
    ]
    return "\n".join([*lines, *shapes, "</svg>\n"])


def text(x: int, y: int, words: str) -> str:
    return f'<text x="{x}" y="{y + 4}">{words}</text>'


def bar(start: int, end: int, y: int, colour: str) -> str:
    return f'<path d="M{start} {y}H{end}" stroke="{colour}" stroke-width="16"/>'


def grid(x: Callable[[float], int], ticks: Iterable[float], top: int, bottom: int) -> list[str]:
    shapes = []
    for tick in ticks:
        shapes.append(f'<path d="M{x(tick)} {top - 14}V{bottom - 8}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x(tick)}" y="{bottom + 8}" text-anchor="middle">{tick}x</text>')
    return shapes


def ratio_chart(families: dict[str, Any]) -> str:
    """On a logarithmic axis: a dot for each case, and a bar from 1 to the geometric mean."""
    bottom = TOP + PITCH * len(families)

    def x(ratio: float) -> int:
        return round(430 + 90 * math.log2(min(max(ratio, 0.25), 8)))

    shapes = grid(x, (0.25, 0.5, 1, 2, 4, 8), TOP, bottom)
    for i, (label, family) in enumerate(families.items()):
        y, mean = TOP + PITCH * i, family["geometric_mean"]
        shapes += [text(8, y, label), bar(x(1), x(mean), y, BLUE if mean >= 1 else ORANGE)]
        dots = "".join(f"M{x(case['ratio'])} {y}h0" for case in family["cases"])
        shapes.append(f'<path d="{dots}" stroke="#234" stroke-width="4" stroke-linecap="round"/>')
    title = "Speed over the fastest peer: geometric mean (bar) and each case (dot)"
    return picture(title, shapes, bottom + 20)


def step_chart(jobs: dict[str, tuple[str, list[float | None]]], setting: str) -> str:
    """For each job: its fastest peer, and the speed over it of PyTorch and the one line."""
    top = TOP + PITCH
    bottom = top + PITCH * len(jobs)

    def x(ratio: float) -> int:
        return round(450 + 88 * math.log2(min(max(ratio, 0.25), 3)))

    def dot(centre: int, y: int, colour: str) -> str:
        return f'<circle cx="{centre}" cy="{y}" r="5" fill="{colour}" stroke="#234"/>'

    series = {"stock PyTorch": GREY, "our one line": BLUE}
    shapes = [*grid(x, (0.25, 0.5, 0.75, 1, 1.5, 2, 3), top, bottom), text(610, 40, "Fastest peer")]
    for i, (name, colour) in enumerate(series.items()):
        shapes += [dot(280 + 130 * i, 40, colour), text(290 + 130 * i, 40, name)]
    for i, (job, (peer, ratios)) in enumerate(jobs.items()):
        y = top + PITCH * i
        shapes += [text(8, y, job), text(610, y, peer)]
        shapes.append(f'<path d="M{x(0.25)} {y}H{x(3)}" stroke="#eee"/>')
        # Staggered, so that equal ratios do not hide each other.
        for shift, colour, ratio in zip((-2, 2), series.values(), ratios, strict=True):
            shapes += [dot(x(ratio), y + shift, colour)] if ratio else []
    return picture(f"A training step's speed over the fastest peer: {setting}", shapes, bottom + 20)
