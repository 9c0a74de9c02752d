"""Runs clang-tidy on the host C++, or on the sources that are named."""

import os
import sys
from pathlib import Path

import torch

from checks.host_sources import all_pass, flags_for

if __name__ == "__main__":
    tidy, flags = os.environ.get("CLANG_TIDY", "clang-tidy"), flags_for(Path(torch.__path__[0]))
    sys.exit(not all_pass(lambda source: [tidy, "--quiet", source, "--", *flags], sys.argv[1:]))
