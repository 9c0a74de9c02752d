"""Runs every kernel but Hopper's from its PTX, as a newer GPU would, and compares with the CPU.

CUDA_FORCE_PTX_JIT would take PyTorch's own kernels away too. So a copy of the library has its
binaries marked as being for an old GPU, which leaves the driver only the PTX.
"""

import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ext as tx
from checks.kernel_coverage import check_coverage

# A fat binary starts with its magic number, version and header size; its length follows.
FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
# An entry starts with its kind, version, header size and length.
ENTRY, ELF_KIND, ARCHITECTURE_OFFSET = struct.Struct("<HHIQ"), 2, 28
HOPPER_ONLY = "hopper|::(direct|quantize|pack_fp8)_kernel"


def hide_binaries(library: Path) -> None:
    image = bytearray(library.read_bytes())
    for start in [match.end() for match in re.finditer(re.escape(FAT_BINARY), image)]:
        at = start + 8
        end = at + struct.unpack_from("<Q", image, start)[0]
        while at < end:
            kind, _, header, length = ENTRY.unpack_from(image, at)
            if kind == ELF_KIND:
                struct.pack_into("<I", image, at + ARCHITECTURE_OFFSET, 50)
            at += header + length
    library.write_bytes(image)


class CompareWithCpu(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.namespace == "torch_ext" and any(map(torch.is_tensor, args)):
            cpu_args, cpu_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
            expected = op(*cpu_args, **cpu_kwargs)
            # A block also rounds between its products, to the type of its input.
            is_block = re.search("mlp|moe|cross_entropy|logprobs", op.name())
            outputs: Any = tree_leaves
            if re.search("(cross_entropy|logprobs)_forward", op.name()):
                outputs = partial(
                    normalised, labelled=int((args[2] >= 0).sum()), width=args[1].shape[1]
                )
            for actual, wanted in zip(outputs(result), outputs(expected), strict=True):
                if wanted is not None:
                    compare(actual.cpu(), wanted, op, args[0].dtype if is_block else wanted.dtype)
        return result


def normalised(outputs: list[Tensor], labelled: int, width: int) -> list[Tensor]:
    """The results and the input's gradient. A kernel may leave a factor of each row apart."""
    *results, row_factors, input_sums, _, _, _ = outputs
    return [*results, input_sums[: labelled * width].view(-1, width) * row_factors[:labelled, None]]


def compare(actual: Tensor, wanted: Tensor, op: Any, rounded_to: torch.dtype) -> None:
    """Both sides round alike, after sums in different orders."""
    bound = 0.0
    if wanted.is_floating_point() and wanted.numel() > 0:
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        epsilon = 2**-10 if is_tf32 else max(torch.finfo(rounded_to).eps, 2**-16)
        bound = 2 * epsilon * float(wanted.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(
        actual, wanted, rtol=0, atol=bound, equal_nan=True, msg=lambda text: f"{op}: {text}"
    )


def run_kernels() -> None:
    square = torch.empty(512, 512, dtype=torch.bfloat16, device="cuda")
    if tx.gemm_plan(square, square).path != "cublas":
        sys.exit("the driver did not pick the PTX")
    torch.manual_seed(0)
    with CompareWithCpu():
        check_coverage(lambda name: not re.search(HOPPER_ONLY, name))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(tx.__path__[0], Path(folder, "torch_ext")))
        hide_binaries(next(package.glob("_C*.so")))
        command = [sys.executable, "-c", "from checks import ptx; ptx.run_kernels()"]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        sys.exit(subprocess.run(command, cwd=folder, env=environment, check=False).returncode)


if __name__ == "__main__":
    main()
