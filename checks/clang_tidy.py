"""Runs clang-tidy on the host C++, in the units that the build compiles, one for each core."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

from build_support.extension import files, merge_operator_sources

CLANG_TIDY = os.environ.get("CLANG_TIDY", "clang-tidy")
INCLUDES = [*cpp_extension.include_paths(), f"{cpp_extension.CUDA_HOME}/include"]
FLAGS = ["-std=c++20", "-Icsrc", "-DTORCH_EXT_CUDA", *(f"-isystem{path}" for path in INCLUDES)]


def is_clean(source: str) -> bool:
    command = [CLANG_TIDY, "--quiet", source, "--", *FLAGS]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode != 0:
        print(process.stdout, process.stderr, flush=True)
    return process.returncode == 0


if __name__ == "__main__":
    sources = sys.argv[1:] or merge_operator_sources(files("*.cpp"), Path("build/tidy"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(is_clean, sources))
    sys.exit(0 if all(results) else 1)
