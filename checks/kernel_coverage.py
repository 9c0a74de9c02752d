"""Fails unless the variants launch each kernel in the binary."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import torch_ext as tx
from checks.variants import launch_all


def kernels_in_the_binary() -> set[str]:
    library = next(Path(tx.__path__[0]).glob("_C*.so"))
    listing = subprocess.check_output(["cuobjdump", "--list-text", library], text=True)
    symbols = "\n".join(re.findall(r"(_Z\w+)\.sm_", listing))
    return set(subprocess.check_output(["c++filt"], input=symbols, text=True).splitlines())


def check_coverage(is_wanted: Callable[[str], bool] = bool) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch_all()
    # The probe is only asked for its attributes.
    kernels = {k for k in kernels_in_the_binary() if is_wanted(k) and "probe_kernel" not in k}
    missed = kernels - {event.name for event in profile.events()}
    print(*sorted(missed), f"launched {len(kernels - missed)} of {len(kernels)} kernels", sep="\n")
    sys.exit(1 if missed or not kernels else 0)


if __name__ == "__main__":
    check_coverage()
