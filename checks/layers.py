"""Fails if a file depends on a folder that is not below its own."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. Those on one level do not use each other.
LEVELS = {
    "csrc/kernels": ["core", "reduce", "gemm rows lora", "epilogues", "blocks", "fp8"],
    "csrc/ops": [
        "common",
        "reduce splitk rows",
        "edges quantize",
        "products",
        "blocks",
        "mlp moe loss projections lora",
    ],
    "torch_ext": [
        "_library",
        "_ops",
        "compat",
        "_layers",
        "_conv1d _embedding_bag _linear4bit",
        "_match",
        "_swap",
        "_graph_layers _compile",
        "nn",
        "_integrations",
    ],
    "benchmarks": ["harness", "blocks products reductions", "steps", "accuracy report", "refit"],
}


def uses(path: Path) -> Iterator[Path]:
    """The headers or modules that a file names, from the root of the repository."""
    if path.suffix != ".py":
        yield from (Path("csrc", name) for name in re.findall(r'#include "(.+)"', path.read_text()))
        return
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (Path(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.parents[node.level - 1] if node.level else Path()
            module = package.joinpath(*(node.module or "").split("."))
            yield from (module / alias.name for alias in node.names)


def faults_in(root: str, levels: list[str]) -> Iterator[str]:
    height = {name: i for i, level in enumerate(levels) for name in level.split()}

    def owner(path: Path) -> str:
        return Path(path.relative_to(root).parts[0]).stem

    for path in sorted(Path(root).rglob("*")):
        if path.suffix not in (".py", ".h", ".cpp", ".cu", ".cuh"):
            continue
        own = owner(path)
        if own not in height:
            # A single file outside the levels is an entry point, which may use them all.
            if path.parent != Path(root):
                yield f"{path}: expected its folder in LEVELS, in checks/layers.py"
            continue
        for used in uses(path):
            if root == "csrc/kernels" and not used.is_relative_to(root):
                yield f"{path}: a kernel includes {used}"
            elif Path(root) in used.parents and (other := owner(used)) != own:
                is_entry_point = other not in height and Path(root, f"{other}.py").exists()
                if is_entry_point or height.get(other, -1) >= height[own]:
                    yield f"{path}: uses {used}, but {other} is not below {own}"


if __name__ == "__main__":
    faults = [fault for root, levels in LEVELS.items() for fault in faults_in(root, levels)]
    sys.exit("\n".join(faults) or None)
