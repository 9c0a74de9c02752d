"""The docs' charts, as SVG."""

import math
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


def ratio_chart(families: dict[str, Any]) -> str:
    """On a logarithmic axis: a dot for each case, and a bar from 1 to the geometric mean."""
    bottom = TOP + PITCH * len(families)

    def x(ratio: float) -> int:
        return round(430 + 90 * math.log2(min(max(ratio, 0.25), 8)))

    shapes = []
    for tick in (0.25, 0.5, 1, 2, 4, 8):
        shapes.append(f'<path d="M{x(tick)} {TOP - 14}V{bottom - 8}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x(tick)}" y="{bottom + 8}" text-anchor="middle">{tick}x</text>')
    for i, (label, family) in enumerate(families.items()):
        y, mean = TOP + PITCH * i, family["geometric_mean"]
        shapes += [text(8, y, label), bar(x(1), x(mean), y, BLUE if mean >= 1 else ORANGE)]
        dots = "".join(f"M{x(case['ratio'])} {y}h0" for case in family["cases"])
        shapes.append(f'<path d="{dots}" stroke="#234" stroke-width="4" stroke-linecap="round"/>')
    title = "Speed over the fastest peer: geometric mean (bar) and each case (dot)"
    return picture(title, shapes, bottom + 20)


def step_chart(steps: dict[str, tuple[float, int, bool]]) -> str:
    """For each label: microseconds, peak bytes, and whether it is ours."""
    slowest, largest, _ = map(max, zip(*steps.values(), strict=True))
    shapes = []
    for i, (label, (time, peak, is_ours)) in enumerate(steps.items()):
        y = TOP + PITCH * i
        shapes.append(text(8, y, label))
        for start, share, figure in [
            (215, time / slowest, f"{time / 1000:.0f} ms"),
            (470, peak / largest, f"{peak / 2**30:.1f} GiB"),
        ]:
            end = start + round(180 * share)
            shapes += [bar(start, end, y, BLUE if is_ours else GREY), text(end + 6, y, figure)]
    title = "A training step of Llama-3.2-1B on 8,192 tokens: time and peak memory"
    return picture(title, shapes, TOP + PITCH * len(steps))
