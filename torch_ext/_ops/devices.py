"""What a device can do. A compiled graph takes the answers as constants."""

from typing import Literal

import torch

from torch_ext._library import ops

#: Run our operators at all, which a T4 or a V100 cannot; multiply without cuBLAS, in groups too;
#: run the blocks' epilogues inside those products; multiply in FP8.
Ability = Literal["run", "multiply", "fuse", "fp8"]
_OLDEST_GPU = (8, 0)
_RUNS: dict[torch.device, bool] = {}


def _is_real_gpu(device: torch.device) -> bool:
    """A fake tensor may name a GPU that the machine lacks."""
    return device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()


def can(device: torch.device, ability: Ability, dtype: torch.dtype = torch.bfloat16) -> bool:
    """The CPU does all of it, in its own way."""
    runs = _RUNS.get(device)
    if runs is None:
        is_old = _is_real_gpu(device) and torch.cuda.get_device_capability(device) < _OLDEST_GPU
        runs = _RUNS[device] = device.type in ("cpu", "cuda", "meta") and not is_old
    if ability == "run" or not runs or not _is_real_gpu(device):
        return runs
    return bool(ops._device_can.default(device, ability, dtype))


def product_dtype(operand: torch.Tensor) -> torch.dtype:
    """The type in which the operand is multiplied, which autocast may choose."""
    kind = "cuda" if operand.is_cuda else "cpu"
    autocasts = operand.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocasts else operand.dtype
