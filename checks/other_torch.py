"""Compiles every host source, those for CUDA included, against the PyTorch in a given folder."""

import runpy
import sys
from pathlib import Path

from checks.host_sources import all_pass, flags_for

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print("Compiling against PyTorch", runpy.run_path(str(folder / "version.py"))["__version__"])
    command = ["c++", "-fsyntax-only", "-fopenmp", *flags_for(folder)]
    sys.exit(not all_pass(lambda source: [*command, source]))
