"""Writes figures into docs/benchmarks.md, the charts, and the README.

Each family of blocks, graphs or FP8 has its own table. The others share one, and need a full run.
"""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.charts import ratio_chart, step_chart
from benchmarks.timing import OURS, REFERENCE

ROOT = Path(__file__).parents[1]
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
    "awkward-sweep": "60 random calls of those kinds, forward and backward",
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
    "models-converted": "training steps after `convert`",
    "models-compiled": "a training step under our backend",
    "host": "the host's time for a 64 x 64 layer",
    "host-override": "the host's time for small Falcon and encoder steps under `override_matmul`",
}
BLOCKS = {
    "loss": "Output layer with its loss",
    "mlp": "MLP",
    "grouped": "Grouped product",
    "moe": "Mixture of experts",
    "llms": "Llama-3.2-1B step, converted",
    "llms-compiled": "The same, compiled",
    "llms-liger": "The same, with Liger's norms",
    "llms-moe": "Qwen3-MoE step, converted",
    "llms-moe-best": "The same, at our best",
}
GRAPHS = {"gather": "Sum of gathered rows", "graphs": "Graph network's step, converted"}
FP8 = {
    "fp8": "FP8 product",
    "fp8_layer": "Layer in FP8, with its quantisation",
    "llms-fp8": "Llama-3.2-1B step in FP8: eager, compiled, and with Liger's norms",
}
# The families of each of the README's tables, apart from the full run's.
SECTIONS = {"blocks": BLOCKS, "graphs": GRAPHS, "fp8": FP8}
# Families that have a mean for each last word of their cases' names.
PARTS = {"gather": ["forward", "training"], "grouped": ["forward", "dgrad", "wgrad"]}
HEADLINES = {
    "models-converted": "GPT-2 and Llama steps, converted",
    "models-compiled": "GPT-2 step, our compile backend",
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
STEPS = {
    "pytorch": "PyTorch",
    "inductor": "Inductor",
    "liger": "Liger",
    "torchao": "torchao's FP8 under Inductor",
    "converted": "torch_ext",
    "compiled": "torch_ext, compiled",
    "liger-norms": "torch_ext with Liger's norms",
    "fp8": "torch_ext in FP8",
    "fp8-compiled": "torch_ext in FP8, compiled",
    "fp8-liger-norms": "torch_ext in FP8, Liger's norms",
}


def table(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def ratios(family: Family) -> list[str]:
    return [f"{family['geometric_mean']:.2f}", f"{family['worst']:.2f}"]


def parts(name: str, family: Family) -> dict[str, Family]:
    """By what each adds to the family's label."""
    if name not in PARTS:
        return {"": family}
    found = {}
    for word in PARTS[name]:
        each = [case["ratio"] for case in family["cases"] if case["name"].endswith(word)]
        found[f", {word}"] = {"geometric_mean": statistics.geometric_mean(each), "worst": min(each)}
    return found


def peers(family: Family) -> str:
    names = {name for case in family["cases"] for name in case["microseconds"]}
    return ", ".join(sorted(names - {OURS, REFERENCE}))


def full_tables(families: dict[str, Family]) -> str:
    raced = [
        [f"`{name}`", DESCRIPTIONS[name], peers(family), *ratios(family)]
        for name, family in families.items()
        if family["worst"] and name in DESCRIPTIONS
    ]
    steps = [
        [case["name"], *(f"{case['microseconds'][side] / 1000:.1f}" for side in ("stock", "ours"))]
        + [f"{case[key]:.2f}" for key in ("ratio", "memory_ratio")]
        for name in ("models-converted", "models-compiled")
        for case in families[name]["cases"]
    ]
    streams = [
        [f"`{name}`", DESCRIPTIONS[name], f"{family['lowest_terabytes_per_second']:.2f}"]
        for name, family in families.items()
        if name.startswith("segment")
    ]
    return "\n\n".join(
        [
            table(["Family", "Cases", "Peers", "Geometric mean", "Worst"], raced, 3),
            table(["Training step", "Stock, ms", "Ours, ms", "Ratio", "Peak memory"], steps, 1),
            table(["Family", "Cases", "Lowest TB/s"], streams, 2),
        ]
    )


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


def steps_of(families: dict[str, Family]) -> dict[str, tuple[float, int, bool]]:
    """The microseconds and peak bytes of each charted variant, and whether it is ours."""
    found = {}
    names = [name for name in families if name.startswith("llms") and "moe" not in name]
    for case in (case for name in names for case in families[name]["cases"]):
        for side, time in case["microseconds"].items():
            variant = case["name"].removeprefix("llama-1b-") if side == OURS else side
            found[variant] = time, case["peak_bytes"][side], side == OURS
    return {label: found[variant] for variant, label in STEPS.items() if variant in found}


def fill(page: Path, text: str, part: str = "") -> None:
    opening = f"<!-- generated {part}".rstrip()
    pattern = re.compile(rf"(?<={opening} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda _: f"\n{text}\n\n", page.read_text(), count=1))


def headlines(families: dict[str, Family], labels: dict[str, str], setting: str) -> str:
    rows = [
        [label + suffix, *ratios(part)]
        for name, label in labels.items()
        for suffix, part in parts(name, families[name]).items()
    ]
    return table([setting, "Geometric mean", "Worst"], rows, 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("json", type=Path, nargs="*", default=[Path("benchmark-results.json")])
    reports = [json.loads(path.read_text()) for path in parser.parse_args().json]
    setting, *others = {f"{report['gpu']}, PyTorch {report['torch']}" for report in reports}
    if others:
        parser.error(f"expected runs in one setting, got {setting} and {others[0]}")
    families = {name: family for report in reports for name, family in report["families"].items()}
    blocks = [name for name in BLOCKS | GRAPHS | FP8 if families.get(name, {}).get("cases")]
    missing = DESCRIPTIONS.keys() - families.keys()
    if missing and not blocks:
        parser.error(f"expected blocks or a full run, got none of {', '.join(sorted(missing))}")

    page, readme = ROOT / "docs/benchmarks.md", ROOT / "README.md"
    for name in blocks:
        means = ", ".join(
            f"{part['geometric_mean']:.2f}{suffix.replace(',', ' for')}"
            for suffix, part in parts(name, families[name]).items()
        )
        several = len(families[name]["cases"]) > 1
        note = f" The geometric mean of the ratios is {means}." if several else ""
        fill(page, f"`{name}`, measured on {setting}.{note}\n\n{block_table(families[name])}", name)
    for section, labels in SECTIONS.items():
        if measured := {name: label for name, label in labels.items() if name in blocks}:
            fill(readme, headlines(families, measured, setting), section)
    if {"llms", "llms-liger"} <= set(blocks):
        (ROOT / "docs/steps.svg").write_text(step_chart(steps_of(families)))
    if not missing:
        (ROOT / "docs/benchmarks.svg").write_text(
            ratio_chart({label: families[name] for name, label in HEADLINES.items()})
        )
        fill(page, f"Measured on {setting}.\n\n{full_tables(families)}")
        fill(readme, headlines(families, HEADLINES, setting))
    print("Wrote the figures of", ", ".join(blocks if missing else families))


if __name__ == "__main__":
    main()
