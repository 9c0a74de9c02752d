"""The jobs' tables, for the docs and the README."""

import math
from collections import defaultdict

from benchmarks.report.pages import table
from benchmarks.steps.jobs.contenders import CONTENDERS, ONE_LINE, PYTORCH, RECIPE
from benchmarks.steps.jobs.standings import Standing

Standings = dict[str, Standing]
# The README's jobs, as it names them. It adds the one on which our best is furthest behind.
HEADLINES = {
    "llama-1b": "Llama 1B",
    "lora-1b": "Llama 1B with LoRA",
    "llama-1b-fp8": "Llama 1B in FP8",
    "qwen3-moe": "Qwen3-MoE, 4 layers",
}


def cell(standing: Standing, contender: str | None) -> str:
    if contender not in standing.counted:
        return "-" if contender is None or contender in standing.faults else ""
    outcome = standing.counted[contender]
    return f"{outcome['microseconds'] / 1000:.0f} / {outcome['peak_bytes'] / 2**30:.1f}"


def ratio(standing: Standing, contender: str | None) -> float | None:
    """The fastest peer's time over the contender's."""
    peer = standing.fastest(ours=False)
    if peer is None or contender not in standing.counted:
        return None
    return standing.time(peer) / standing.time(contender)


def shown_ratio(standing: Standing, contender: str | None) -> str:
    value = ratio(standing, contender)
    return "-" if value is None else f"{value:.2f}"


def label(contender: str | None) -> str:
    return CONTENDERS[contender].label if contender else "-"


def remarks(standings: Standings) -> list[str]:
    """Why a run is absent or special, with the jobs of which that is true."""
    jobs = defaultdict(list)
    for name, standing in standings.items():
        for contender, fault in standing.faults.items():
            jobs[contender, "does not count for", fault].append(f"`{name}`")
        for contender, outcome in standing.counted.items():
            if "note" in outcome:
                jobs[contender, "on", outcome["note"]].append(f"`{name}`")
    return [
        f"- `{contender}` {verb} {', '.join(names)}: {reason.rstrip('.')}."
        for (contender, verb, reason), names in jobs.items()
    ]


def full_table(standings: Standings, setting: str) -> str:
    names = [name for name in CONTENDERS if name != RECIPE]
    rows = [
        [f"`{job}`", f"`{peer}`" if (peer := standing.fastest(ours=False)) else "-"]
        + [cell(standing, name) for name in names]
        + [shown_ratio(standing, ours) for ours in (ONE_LINE, standing.fastest(ours=True))]
        for job, standing in standings.items()
    ]
    header = ["Job", "Fastest peer", *names, "Ratio, one line", "Ratio, at best"]
    parts = [f"`jobs`, measured on {setting}.", table(header, rows, 2)]
    return "\n\n".join(filter(None, [*parts, "\n".join(remarks(standings))]))


def weakest_job(standings: Standings) -> str:
    def best_ratio(job: str) -> float:
        return ratio(standings[job], standings[job].fastest(ours=True)) or math.inf

    return min(standings, key=best_ratio)


def headline_table(standings: Standings, setting: str) -> str:
    titles, weakest = dict(HEADLINES), weakest_job(standings)
    titles.setdefault(weakest, f"Our worst job, `{weakest}`")
    rows = []
    for job, title in titles.items():
        standing = standings[job]
        peer, best = standing.fastest(ours=False), standing.fastest(ours=True)
        row = [title, cell(standing, PYTORCH), cell(standing, ONE_LINE)]
        row += [f"{cell(standing, name)}, {label(name)}" for name in (best, peer)]
        rows.append(row)
    header = ["Training step", "Stock PyTorch", "The one line", "Ours at best", "Fastest peer"]
    text = f"Milliseconds / peak GiB on {setting}.\n\n{table(header, rows, 1)}"
    absent = [
        f"{label(name)} on {count}"
        for name, contender in CONTENDERS.items()
        if name != RECIPE and not contender.is_ours
        if (count := sum(name in standing.faults for standing in standings.values()))
    ]
    missing = f"\n\nPeers that are missing, and on how many jobs: {', '.join(absent)}."
    return text + missing if absent else text


def score_table(standings: Standings) -> str:
    """For each peer, on how many of the jobs that both ran we are the faster."""

    def score(peer: str, ours: list[str | None]) -> str:
        wins = [
            standing.time(name) < standing.time(peer)
            for standing, name in zip(standings.values(), ours, strict=True)
            if name in standing.counted and peer in standing.counted
        ]
        return f"{sum(wins)} of {len(wins)}"

    peers = [
        name
        for name in CONTENDERS
        if any(name in standing.side(ours=False) for standing in standings.values())
    ]
    sides: dict[str, list[str | None]] = {
        "The one line": [ONE_LINE] * len(standings),
        "Ours at best": [standing.fastest(ours=True) for standing in standings.values()],
    }
    rows = [[side, *(score(peer, ours) for peer in peers)] for side, ours in sides.items()]
    return table(["Jobs on which it is faster than", *map(label, peers)], rows, 1)


def chart_rows(standings: Standings) -> dict[str, tuple[str, list[float | None]]]:
    """For each job, its fastest peer and the ratios of PyTorch, the one line and our best."""
    return {
        job: (
            label(standing.fastest(ours=False)),
            [ratio(standing, name) for name in (PYTORCH, ONE_LINE, standing.fastest(ours=True))],
        )
        for job, standing in standings.items()
    }
