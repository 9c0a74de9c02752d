"""An epilogue in a file of its own runs in the Hopper kernel and as a pass: examples/epilogue."""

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


def build_example(folder):
    patterns = ["gemm/**/*.c[pu]*", "epilogues/*.cpp", "core/*.cu", "reduce/splitk.cu"]
    sources = [*ROOT.glob("examples/epilogue/*.cu")]
    sources += [path for each in patterns for path in KERNELS.glob(each) if path.suffix != ".cuh"]
    with ThreadPoolExecutor() as pool:
        objects = [target for target, _ in pool.map(lambda s: compile_into(folder, s), sources)]
    subprocess.run([*NVCC, *objects, "-lcublasLt", "-o", folder / "main"], check=True)
    return folder / "main"


def test_it_compiles_to_the_one_tile_that_it_names(tmp_path):
    _, report = compile_into(tmp_path, ROOT / "examples/epilogue/softcap.cu", "-Xptxas=-v")
    kernels = [line for line in report.splitlines() if "Compiling entry" in line]
    assert sum("gemm_kernel" in line for line in kernels) == 1


def test_it_runs_on_every_path(hopper, tmp_path):
    process = subprocess.run([build_example(tmp_path)], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout.count(": 0 wrong")) == (0, 3), process
