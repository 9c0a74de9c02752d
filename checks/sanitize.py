"""Runs compute-sanitizer's four tools over every kernel, side by side."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

WORKLOAD = [sys.executable, "-m", "checks.variants"]
OURS_ONLY = ["--kernel-name", "kns=torch_ext"]
# The kernel of PyTorch's grouped_mm, which our path for other GPUs calls.
GROUPED_MM = "kns=GroupProblemShape"
TOOLS = {
    "memcheck": OURS_ONLY,
    # racecheck crashes on that kernel if it is left out, also in a program without our library.
    "racecheck": [*OURS_ONLY, "--kernel-name", GROUPED_MM],
    # initcheck must see PyTorch's kernels too, since they write some of our inputs. But that one
    # reads parts of its own workspace that nothing wrote.
    "initcheck": ["--kernel-name-exclude", GROUPED_MM],
    "synccheck": OURS_ONLY,
}


def is_clean(name: str) -> bool:
    command = [sys.executable, "-m", "checks.kernel_coverage"]
    if name in TOOLS:
        command = [
            "compute-sanitizer",
            "--tool",
            name,
            "--error-exitcode=1",
            *TOOLS[name],
            *WORKLOAD,
        ]
    # Each tensor gets an allocation of its own, so that a step past its end is seen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    clean = process.returncode == 0
    report = process.stdout.splitlines()[-1] if clean else process.stdout + process.stderr
    print(f"{name}: {report}", flush=True)
    return clean


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        sys.exit(0 if all(list(pool.map(is_clean, sys.argv[1:] or ["coverage", *TOOLS]))) else 1)
