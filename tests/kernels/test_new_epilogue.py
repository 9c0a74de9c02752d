"""An epilogue in a file of its own gets every path of the GEMM: examples/epilogue."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
NVCC = ["nvcc", "-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}/csrc"]
NVCC += ["-gencode=arch=compute_90a,code=sm_90a"]
KERNELS = ROOT / "csrc/kernels"


def compile_into(folder, source, *flags):
    target = folder / f"{source.parent.name}_{source.stem}.o"
    command = [*NVCC, *flags, "-c", source, "-o", target]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return target, process.stderr


def test_it_compiles_to_the_one_tile_that_it_names(tmp_path):
    _, report = compile_into(tmp_path, ROOT / "examples/epilogue/softcap.cu", "-Xptxas=-v")
    kernels = [line for line in report.splitlines() if "Compiling entry" in line]
    assert sum("gemm_kernel" in line for line in kernels) == 1


def test_it_runs_on_every_path(hopper, tmp_path):
    sources = [*ROOT.glob("examples/epilogue/*.cu"), *KERNELS.glob("gemm/*.c[pu]*")]
    sources += [*KERNELS.glob("gemm/hopper/*.c[pu]*"), *KERNELS.glob("gemm/light/*.c[pu]*")]
    sources += [KERNELS / "core/target.cu"]
    sources = [path for path in (*sources, KERNELS / "reduce/splitk.cu") if path.suffix != ".cuh"]
    with ThreadPoolExecutor() as pool:
        objects = [target for target, _ in pool.map(lambda s: compile_into(tmp_path, s), sources)]
    subprocess.run([*NVCC, *objects, "-lcublasLt", "-o", tmp_path / "main"], check=True)
    process = subprocess.run([tmp_path / "main"], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout.count(": 0 wrong")) == (0, 3), process
