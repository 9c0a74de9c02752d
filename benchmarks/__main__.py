"""Races torch_ext against its peers by family, prints a table and writes JSON."""

import argparse
import dataclasses
import json
import os
import statistics
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.blocks import logprobs, lora, loss_and_mlp, moe, norm
from benchmarks.harness.timing import OURS, REFERENCE, Case, Result, on_other_gpus, race
from benchmarks.products import awkward, crowded, fp8, fused, gemm, grouped, layers
from benchmarks.reductions import gather, reduce, segment
from benchmarks.steps import graphs, models
from benchmarks.steps.jobs import race as jobs
from benchmarks.steps.jobs.catalog import JOBS
from benchmarks.steps.jobs.contenders import CONTENDERS

BLOCKS = loss_and_mlp.FAMILIES | moe.FAMILIES


def show(value: float | None, digits: int = 2) -> str:
    return f"{value:.{digits}f}" if value else "-"


def details(result: Result) -> str:
    times, peaks = result.microseconds, result.peak_bytes
    parts = [
        f"{name} {time:.1f}" + (f" / {peaks[name] >> 20} MiB" if peaks else "")
        for name, time in times.items()
    ]
    if REFERENCE in times:
        parts.append(f"(time x {times[OURS] / times[REFERENCE]:.3f} of the {REFERENCE})")
    if result.memory_ratio:
        parts.append(f"(peak memory x {result.memory_ratio:.3f})")
    return "  ".join(parts)


def run_family(name: str, cases: Iterable[Case | Result]) -> dict[str, Any]:
    print(f"\n{name:32}   ratio TFLOP/s   TB/s  microseconds")
    results = []
    for case in cases:
        results.append(result := race(case) if isinstance(case, Case) else case)
        print(
            f"  {result.name:32}{show(result.ratio):>6}{show(result.teraflops, 0):>8}"
            f"{show(result.terabytes_per_second):>7}  {details(result)}",
            flush=True,
        )
        torch.cuda.empty_cache()
    ratios = [result.ratio for result in results if result.ratio]
    return {
        "geometric_mean": statistics.geometric_mean(ratios) if ratios else None,
        "worst": min(ratios, default=None),
        "lowest_terabytes_per_second": min((r.terabytes_per_second for r in results), default=0),
        "cases": [dataclasses.asdict(result) for result in results],
    }


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "families", nargs="*", default=["*"], help="names or patterns like 'sweep*'"
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark-results.json"))
    parser.add_argument("--seed", type=int, default=0, help="of the data and the sweep's shapes")
    group = parser.add_argument_group("the family `jobs`")
    group.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    group.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    group.add_argument("--resume", action="store_true", help="keep the results in the JSON file")
    group.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    group.add_argument("--timeout", type=float, default=900, help="seconds for each contender")
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    report: dict[str, Any] = {"families": {}, "runs": {}}

    def save() -> None:
        args.json.write_text(json.dumps(report, indent=1))

    def race_jobs() -> Iterable[Result]:
        options = {key: vars(args)[key] for key in ("contenders", "processes", "timeout")}
        return jobs.race(args.jobs, report["runs"], save, **options)

    known: dict[str, Callable[[], Iterable[Case | Result]]] = {}
    known |= gemm.families(args.seed) | fused.FAMILIES | reduce.FAMILIES | segment.FAMILIES
    known |= crowded.FAMILIES | layers.FAMILIES | BLOCKS | gather.FAMILIES
    known |= grouped.FAMILIES | fp8.FAMILIES | graphs.FAMILIES | norm.FAMILIES | logprobs.FAMILIES
    known |= lora.FAMILIES
    known |= awkward.families(args.seed) | models.FAMILIES
    known |= {
        f"{x}-elsewhere": partial(on_other_gpus, cases)
        for x, cases in BLOCKS.items()
        if x != "ignored"
    }
    known["jobs"] = race_jobs
    for pattern in args.families:
        if not any(fnmatch(name, pattern) for name in known):
            parser.error(f"expected a family among {', '.join(known)}, got {pattern!r}")
    if args.processes < 1:
        parser.error(f"expected at least one process, got {args.processes}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA device")

    setting = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    report |= setting
    if args.resume and args.json.exists():
        report |= json.loads(args.json.read_text())
        if any(report[key] != value for key, value in setting.items()):
            parser.error(f"{args.json} is from {report['gpu']} with PyTorch {report['torch']}")

    torch.manual_seed(args.seed)
    families = report["families"]
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, cases in known.items():
            if any(fnmatch(name, pattern) for pattern in args.families):
                families[name] = run_family(name, cases())
                save()

    print(f"\n{report['gpu']:34}geometric mean   worst   lowest TB/s")
    for name, family in families.items():
        print(
            f"  {name:32}{show(family['geometric_mean'], 3):>14}{show(family['worst'], 3):>8}"
            f"{show(family['lowest_terabytes_per_second']):>14}"
        )


if __name__ == "__main__":
    main()
