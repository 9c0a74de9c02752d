"""Runs the nvcc command that follows, with the flags that suit its source.

PyTorch's builder has one set of flags for all sources, and this stands between it and nvcc.
"""

import os
import re
import sys

# Only Hopper launches their kernels. checks/ptx.py runs all others as another GPU would.
HOPPER_ONLY = re.compile(
    r"/kernels/(gemm/(linear/(?!finish)\w+|hopper/cut_groups|pack_fp8)|fp8/\w+)\.cu$"
)
# The slowest sources start last, and would leave the other cores idle.
SLOWEST = re.compile(r"/kernels/reduce/segmented/(reduce|transform)\.cu$")
FOR_HOPPER = "-gencode=arch=compute_90a,code=sm_90a"


def suited(command: list[str]) -> list[str]:
    if FOR_HOPPER in command and any(map(HOPPER_ONLY.search, command)):
        return [word for word in command if word == FOR_HOPPER or not word.startswith("-gencode")]
    if any(map(SLOWEST.search, command)):
        return [*command, "--threads", "2"]
    return command


if __name__ == "__main__":
    os.execvp(sys.argv[1], suited(sys.argv[1:]))
