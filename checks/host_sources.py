"""Runs a compiler or a linter on the host C++, in the units that the build compiles."""

import os
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

from build_support.extension import files, merge_operator_sources


def flags_for(torch_folder: Path) -> list[str]:
    """Those of a build with CUDA, against the headers of that PyTorch."""
    headers = torch_folder / "include"
    includes = [headers, headers / "torch/csrc/api/include", f"{cpp_extension.CUDA_HOME}/include"]
    return ["-std=c++20", "-Icsrc", "-DTORCH_EXT_CUDA", *(f"-isystem{path}" for path in includes)]


def all_pass(command_for: Callable[[str], list[str]], sources: Iterable[str] = ()) -> bool:
    """One source for each core at a time. It prints the output of those that fail."""

    def passes(source: str) -> bool:
        process = subprocess.run(command_for(source), capture_output=True, text=True, check=False)
        if process.returncode != 0:
            print(process.stdout, process.stderr, flush=True)
        return process.returncode == 0

    sources = sources or merge_operator_sources(files("*.cpp"), Path("build/units"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(passes, sources)))
