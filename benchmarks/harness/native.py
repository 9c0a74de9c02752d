"""Builds a .cu file on first use, and calls its functions on tensors."""

import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.cpp_extension import CUDA_HOME


@functools.cache
def _load(source: Path) -> ctypes.CDLL:
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    library = Path(__file__).parents[2] / "build/peers" / f"{source.stem}_{target}_{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-O3", f"-arch={target}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run([f"{CUDA_HOME}/bin/nvcc", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def call(source: Path, name: str, *arguments: Tensor | int) -> None:
    words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    if status := _load(source)[name](*map(ctypes.c_int64, words)):
        raise RuntimeError(f"{name} failed with CUDA error {status}")
