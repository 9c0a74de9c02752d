"""What a device can do. A compiled graph takes the answers as constants."""

import torch

from torch_ext._library import ops

_OLDEST_GPU = (8, 0)
_HAS_KERNELS: dict[torch.device, bool] = {}


def _is_real_gpu(device: torch.device) -> bool:
    """A fake tensor may name a GPU that the machine lacks."""
    return device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()


def has_kernels(device: torch.device) -> bool:
    """Whether our operators run there at all. They do not on a T4 or a V100."""
    answer = _HAS_KERNELS.get(device)
    if answer is None:
        is_old = _is_real_gpu(device) and torch.cuda.get_device_capability(device) < _OLDEST_GPU
        answer = _HAS_KERNELS[device] = device.type in ("cpu", "cuda", "meta") and not is_old
    return answer


def is_off_hopper(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> bool:
    """Whether a GPU multiplies without our Hopper kernel. The CPU does not count as off it."""
    if not has_kernels(device):
        return True
    if device.type == "cuda" and not _is_real_gpu(device):
        return False
    return bool(ops._runs_on_cublas.default(device, dtype))


def product_dtype(operand: torch.Tensor) -> torch.dtype:
    """The type in which the operand is multiplied, which autocast may choose."""
    kind = "cuda" if operand.is_cuda else "cpu"
    autocasts = operand.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocasts else operand.dtype
