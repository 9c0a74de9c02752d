"""Builds cub_peer.cu on first use, and calls it on tensors."""

import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.cpp_extension import CUDA_HOME

SOURCE = Path(__file__).with_suffix(".cu")


@functools.cache
def _load() -> tuple[ctypes.CDLL, Tensor]:
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    library = SOURCE.parents[1] / "build" / "peers" / f"cub_{target}_{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-O3", f"-arch={target}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run([f"{CUDA_HOME}/bin/nvcc", *flags, SOURCE, "-o", library], check=True)
    return ctypes.CDLL(str(library)), torch.empty(1 << 22, dtype=torch.uint8, device="cuda")


def _call(name: str, *arguments: Tensor | int) -> None:
    library, scratch = _load()
    stream = torch.cuda.current_stream().cuda_stream
    words = [
        x.data_ptr() if isinstance(x, Tensor) else x
        for x in (scratch, len(scratch), stream, *arguments)
    ]
    if status := library[name](*map(ctypes.c_int64, words)):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def reduce(x: Tensor, op: str) -> Tensor:
    value = x.new_empty(())
    if op == "sum":
        _call("cub_sum", x, value, len(x))
        return value
    index = x.new_empty((), dtype=torch.int64)
    _call("cub_argmax", x, value, index, len(x))
    return index


def segment_sum(x: Tensor, offsets: Tensor) -> Tensor:
    out = x.new_empty(len(offsets) - 1, 1)
    _call("cub_segment_sum", x, out, offsets, len(out))
    return out
