"""Writes figures into docs/benchmarks.md and its charts, and a few jobs into the README.

The jobs, and each family of blocks, graphs or FP8, have a table of their own, which stays as it is
unless they were run. Each of the other families has a row in a shared one. Their chart needs all
that it shows.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.harness.timing import OURS, REFERENCE
from benchmarks.report import job_tables as tables
from benchmarks.report.charts import ratio_chart, step_chart
from benchmarks.report.pages import fill, replace_rows, section_of, table
from benchmarks.steps.jobs.catalog import JOBS
from benchmarks.steps.jobs.standings import Runs, standing_of

ROOT = Path(__file__).parents[2]
Family = dict[str, Any]

DESCRIPTIONS = {
    "train": "bf16; the three passes of Llama-3-8B and GPT-2 layers, and squares",
    "train-large": "those with M, N and K of 4096 or more",
    "train-large-device-scalars": "the same, with tensors for `alpha` and `beta`",
    "decode": "bf16; 1 to 128 rows",
    "deep": "bf16; a small result or a long K",
    "ragged": "bf16; large, with rows that are no multiple of 16 bytes",
    "batched": "bf16; 8 to 16,384 matrices",
    "sweep-aligned": "bf16; 100 random shapes, sides 8 to 16,384 in multiples of 8",
    "sweep-unaligned": "bf16; 100 with any sides",
    "wide-fp32": "two large products in fp32",
    "wide-tf32": "the same in tf32",
    "decode-deep-fp32": "the `decode` and `deep` shapes in fp32",
    "sweep-fp32": "the aligned sweep in fp32",
    "sweep-fp32-unaligned": "the unaligned sweep in fp32",
    "sweep-tf32": "the aligned sweep in tf32",
    "awkward": "thin, tiny and broadcast products, and reductions of views and odd segments",
    "awkward-sweep": "65 random calls of those kinds, forward and backward",
    "fused-device-scalars": "`alpha * a @ b + beta * c` with tensor scalars",
    "fused-bias-gelu": "bias and tanh GELU",
    "fused-accumulate": "a bf16 weight gradient added into fp32",
    "splitk": "fp32 partials, bf16 `c` and result, tensor scalars",
    "reduce": "sum and argmax of 2^16 to 2^28 values",
    "segment": "fp32 sum of 2^26 values",
    "segment-bf16": "bf16 sum",
    "segment-max": "fp32 max",
    "segment-argmax": "fp32 argmax",
    "segment-odd-widths": "rows of 3, 17, 33 and 127",
    "segment-sum-backward": "the gradient of sum",
    "segment-max-backward": "the gradient of max",
    "softmax": "segment softmax, forward and backward",
    "cpu-segment": "segment sum on the CPU",
    "crowded": "bf16; three training shapes, while another kernel holds 16 SMs",
    "elsewhere": "a bf16 layer with a bias, on the path of other GPUs",
    "cpu-linear": "bf16 and fp32 layers on the CPU, forward and backward",
    "models-converted": "training steps after `convert`, against eager PyTorch alone",
    "host": "the host's time for a 64 x 64 layer",
    "host-override": "the host's time for small Falcon and encoder steps under `override_matmul`",
}
OWN_TABLES = ["loss", "mlp", "grouped", "moe", "gather", "graphs", "fp8", "fp8_layer"]
OWN_TABLES += ["loss-elsewhere", "mlp-elsewhere", "moe-elsewhere", "norm", "rotary"]
OWN_TABLES += ["logprobs", "ignored", "lora", "fp8_choice"]
# Families that have a mean for each last word of their cases' names.
PARTS = {
    "fp8_choice": ["chosen"],
    "logprobs": ["training", "forward"],
    "gather": ["forward", "training"],
    "grouped": ["forward", "dgrad", "wgrad"],
}
CHARTED = {
    "train": "bf16, training shapes",
    "crowded": "bf16, with 16 SMs held as by NCCL",
    "decode": "bf16, a few rows",
    "sweep-aligned": "bf16, random aligned shapes",
    "sweep-unaligned": "bf16, random unaligned shapes",
    "ragged": "bf16, large and unaligned",
    "awkward-sweep": "Random awkward calls",
    "fused-device-scalars": "bf16 with tensor scalars",
    "wide-fp32": "fp32, large",
    "wide-tf32": "tf32, large",
    "segment": "Segment sum",
}


def ratios(family: Family) -> list[str]:
    return [f"{family['geometric_mean']:.2f}", f"{family['worst']:.2f}"]


def means(name: str, family: Family) -> str:
    if name not in PARTS:
        return f"{family['geometric_mean']:.2f}"

    def mean(word: str) -> float:
        cases = [case for case in family["cases"] if case["name"].endswith(word)]
        return statistics.geometric_mean(case["ratio"] for case in cases)

    return ", ".join(f"{mean(word):.2f} for {word}" for word in PARTS[name])


def peers(family: Family) -> str:
    names = {name for case in family["cases"] for name in case["microseconds"]}
    return ", ".join(sorted(names - {OURS, REFERENCE}))


def write_rows(page: Path, families: dict[str, Family], setting: str) -> None:
    shared = {name: families[name] for name in DESCRIPTIONS if name in families}
    raced = [
        [f"`{name}`", DESCRIPTIONS[name], peers(family), *ratios(family)]
        for name, family in shared.items()
        if family["worst"]
    ]
    steps = [
        [case["name"], *(f"{case['microseconds'][side] / 1000:.1f}" for side in ("stock", "ours"))]
        + [f"{case[key]:.2f}" for key in ("ratio", "memory_ratio")]
        for case in shared.get("models-converted", {"cases": []})["cases"]
    ]
    streams = [
        [f"`{name}`", DESCRIPTIONS[name], f"{family['lowest_terabytes_per_second']:.2f}"]
        for name, family in shared.items()
        if name.startswith("segment")
    ]
    caption = f"Measured on {setting}."
    if shared.keys() != DESCRIPTIONS.keys() and caption not in section_of(page, "setting"):
        raise SystemExit(
            f"expected all families beside figures from another setting than {setting}"
        )
    fill(page, caption, "setting")
    for name, rows in {"families": raced, "models": steps, "bandwidth": streams}.items():
        replace_rows(page, rows, name)


def block_table(family: Family) -> str:
    cases = family["cases"]
    names = list(dict.fromkeys(name for case in cases for name in case["microseconds"]))
    has_memory = any(case["peak_bytes"] for case in cases)
    keys = {"ratio": "Ratio"} | ({"memory_ratio": "Peak memory"} if has_memory else {})
    header = ["Case", *names, *keys.values()]

    def cell(case: dict[str, Any], name: str) -> str:
        if name not in case["microseconds"]:
            return ""
        time = case["microseconds"][name]
        return (
            f"{time / 1000:.2f} / {case['peak_bytes'][name] >> 20}" if has_memory else f"{time:.0f}"
        )

    rows = [
        [case["name"], *(cell(case, name) for name in names), *(f"{case[key]:.2f}" for key in keys)]
        for case in cases
    ]
    if REFERENCE in names:
        header.append(f"Time over {REFERENCE}")
        for row, case in zip(rows, cases, strict=True):
            row.append(f"{case['microseconds'][OURS] / case['microseconds'][REFERENCE]:.2f}")
    return table(header, rows, 1)


def merged_runs(reports: list[dict[str, Any]]) -> Runs:
    """A later run replaces an earlier one, unless it failed and that did not."""
    runs: Runs = {}
    for report in reports:
        for job, outcomes in report.get("runs", {}).items():
            known = runs.setdefault(job, {})
            known |= {k: v for k, v in outcomes.items() if "losses" in v or k not in known}
    return runs


def write_jobs(runs: Runs, setting: str) -> None:
    standings = {name: standing_of(name, JOBS, runs) for name in JOBS}
    fill(ROOT / "docs/benchmarks.md", tables.full_table(standings, setting), "jobs")
    fill(ROOT / "README.md", tables.headline_table(standings, setting), "jobs")
    (ROOT / "docs/steps.svg").write_text(step_chart(tables.chart_rows(standings), setting))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("json", type=Path, nargs="*", default=[Path("benchmark-results.json")])
    reports = [json.loads(path.read_text()) for path in parser.parse_args().json]
    setting, *others = {f"{report['gpu']}, PyTorch {report['torch']}" for report in reports}
    if others:
        parser.error(f"expected runs in one setting, got {setting} and {others[0]}")
    families = {name: family for report in reports for name, family in report["families"].items()}
    blocks = [name for name in OWN_TABLES if families.get(name, {}).get("cases")]
    in_rows = [name for name in DESCRIPTIONS if name in families]
    runs = merged_runs(reports)

    page = ROOT / "docs/benchmarks.md"
    for name in blocks:
        family = families[name]
        note = f" The geometric mean of the ratios is {means(name, family)}."
        caption = f"`{name}`, measured on {setting}.{note if len(family['cases']) > 1 else ''}"
        fill(page, f"{caption}\n\n{block_table(family)}", name)
    if runs:
        write_jobs(runs, setting)
    if in_rows:
        write_rows(page, families, setting)
    if CHARTED.keys() <= families.keys():
        chart = ratio_chart({label: families[name] for name, label in CHARTED.items()})
        (ROOT / "docs/benchmarks.svg").write_text(chart)
    print("Wrote the figures of", ", ".join([*blocks, *in_rows, *runs]) or "nothing")


if __name__ == "__main__":
    main()
