"""The jobs' tables, for the docs and the README."""

import math
from collections import defaultdict

from benchmarks.report.pages import table
from benchmarks.steps.jobs.contenders import CONTENDERS, ONE_LINE, PYTORCH, RECIPE
from benchmarks.steps.jobs.standings import Standing

Standings = dict[str, Standing]
# As the README and its chart name the jobs.
TITLES = {
    "llama-1b": "Llama 1B",
    "qwen3-0.6b": "Qwen3 0.6B",
    "llama-8b": "Llama 8B, 8 layers",
    "qwen3-moe": "Qwen3-MoE, 4 layers",
    "checkpointed": "Llama 1B with checkpointing",
    "short": "Qwen3 0.6B on 512 tokens",
    "lora-1b": "Llama 1B with LoRA",
    "lora-8b": "Llama 8B with LoRA",
    "chat": "Qwen3 1.7B with LoRA on chats",
    "qlora-8b": "Llama 8B with QLoRA",
    "lora-moe": "Qwen3-MoE with LoRA on experts",
    "lora-moe-attention": "Qwen3-MoE with LoRA on attention",
    "other-gpus": "Llama 1B, path of other GPUs",
    "other-gpus-moe": "Qwen3-MoE, path of other GPUs",
    "llama-1b-fp8": "Llama 1B in FP8",
    "llama-8b-fp8": "Llama 8B in FP8",
}
# The README's table adds the job on which we do worst.
HEADLINES = ["llama-1b", "qwen3-0.6b", "short", "lora-1b", "llama-1b-fp8", "qwen3-moe"]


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
        + [shown_ratio(standing, ONE_LINE)]
        for job, standing in standings.items()
    ]
    header = ["Job", "Fastest peer", *names, "Ratio"]
    parts = [f"`jobs`, measured on {setting}.", table(header, rows, 2)]
    return "\n\n".join(filter(None, [*parts, "\n".join(remarks(standings))]))


def weakest_job(standings: Standings) -> str:
    return min(standings, key=lambda job: ratio(standings[job], ONE_LINE) or math.inf)


def headline_table(standings: Standings, setting: str) -> str:
    titles, weakest = {job: TITLES[job] for job in HEADLINES}, weakest_job(standings)
    titles.setdefault(weakest, f"Our worst job: {TITLES[weakest]}")
    rows = []
    for job, title in titles.items():
        standing = standings[job]
        peer = standing.fastest(ours=False)
        row = [title, cell(standing, PYTORCH), cell(standing, ONE_LINE)]
        rows.append([*row, f"{cell(standing, peer)}, {label(peer)}"])
    header = ["Training step", "Stock PyTorch", "The one line", "Fastest peer"]
    text = f"Milliseconds / peak GiB on {setting}.\n\n{table(header, rows, 1)}"
    absent = [
        f"{label(name)} on {count}"
        for name, contender in CONTENDERS.items()
        if name != RECIPE and not contender.is_ours
        if (count := sum(name in standing.faults for standing in standings.values()))
    ]
    missing = f"\n\nPeers that are missing, and on how many jobs: {', '.join(absent)}."
    return text + missing if absent else text


def chart_rows(standings: Standings) -> dict[str, tuple[str, list[float | None]]]:
    """For each job, its fastest peer and the ratios of PyTorch and the one line."""
    return {
        TITLES[job]: (
            label(standing.fastest(ours=False)),
            [ratio(standing, name) for name in (PYTORCH, ONE_LINE)],
        )
        for job, standing in standings.items()
    }
