"""Prints how much slower the built planner's picks are than the fastest plans, on products that
the fit never saw. It needs no GPU."""

import argparse
from collections.abc import Sequence

import torch

from benchmarks.refit import power, timings
from benchmarks.refit.models import CUBLAS_PLAN, SOURCES, exceed_allowance
from benchmarks.refit.samples import eligible_times
from benchmarks.refit.timings import ROUTED, Record
from benchmarks.report.pages import fill, table
from torch_ext._ops.plan import Plan, chosen_light_plan, ranked_plans

PAGE = SOURCES.parents[2] / "docs/benchmarks.md"
SOURCE_NAMES = {
    "model": "layers of real models",
    "block": "blocks and groups",
    "random": "random sizes",
    "light": "small, thin or tiny",
    "benchmark": "the named families",
    "sustained": "long runs at the power limit",
}


def regret_of(record: Record) -> float | None:
    """None if the pick was not timed."""
    source, shape, timed = record
    times = eligible_times(record)
    if source in ("block", "sustained"):
        # All of a block's candidates are timed, and only a few for a long time.
        among = [plan for plan in timed if isinstance(plan, Plan)]
        time = times.get(ranked_plans(shape, among=among)[0])
    elif shape.math_name != "fp8" and (light := chosen_light_plan(shape)):
        time = times.get(light)
    elif shape.math_name == "fp64":
        time = times[CUBLAS_PLAN]
    else:
        plan = ranked_plans(shape)[0]
        time = timed[ROUTED] if exceed_allowance(shape, [plan])[0] else times.get(plan)
    return None if time is None else max(time / min(times.values()) - 1, 0)


def figures(regrets: Sequence[float | None]) -> list[str]:
    known = torch.tensor([x for x in regrets if x is not None], dtype=torch.float64)
    shares = [known.mean(), known.quantile(0.9), known.quantile(0.99)]
    return [str(len(known)), *(f"{x:.1%}" for x in shares), str(len(regrets) - len(known))]


def regret_table() -> str:
    rows = []
    at_the_limit = timings.by_card(power.FOLDER, held_out=True)
    for card, records in timings.by_card(held_out=True).items():
        records += [x for x in at_the_limit.get(card, []) if x.source == "sustained"]
        regrets = list(map(regret_of, records))
        rows.append([f"**{card.upper()}**", "**all**", *figures(regrets)])
        for source, name in SOURCE_NAMES.items():
            if some := [x for x, y in zip(regrets, records, strict=True) if y.source == source]:
                rows.append(["", name, *figures(some)])
    header = ["Card", "Products", "Count", "Mean", "9 in 10 within", "99 in 100 within", "Untimed"]
    return table(header, rows, 2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refit.regret", description=__doc__)
    parser.add_argument("--write", action="store_true", help="also into docs/benchmarks.md")
    writes = parser.parse_args().write
    print(text := regret_table())
    if writes:
        fill(PAGE, text, "regret")


if __name__ == "__main__":
    main()
