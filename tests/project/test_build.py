"""What the build prints and what it refuses, on stand-in sources."""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import torch_ext
from build_support import extension
from checks import ptxas
from tests.helpers.support import ROOT


@pytest.fixture
def project(tmp_path):
    """The checkout without its native code."""
    folder = tmp_path / "a project"
    for name in ("torch_ext", "build_support"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("Makefile", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    (folder / "csrc/kernels").mkdir(parents=True)
    return folder


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("diagnostic", ["warning", "error"])
def test_make_prints_a_short_line_for_a_file_and_all_diagnostics(project, diagnostic):
    (project / "csrc/kernels/only.cpp").write_text(f"#{diagnostic} look here\n")
    command = ["make", "build", f"PYTHON={sys.executable}", "TORCH_EXT_CPU_ONLY=1"]
    process = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert "[1/1] kernels/only.cpp" in process.stdout.splitlines(), process.stderr
    assert f"only.cpp:1:2: {diagnostic}: " in process.stdout
    # Only a command that failed is shown whole.
    failed = diagnostic == "error"
    assert (process.returncode != 0, "-std=c++20" in process.stdout) == (failed, failed)


def test_the_distribution_has_the_version_of_the_package(project):
    script = "import build_support.backend as backend; backend.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=project, check=True, capture_output=True)
    assert (project / f"dist/torch_ext-{torch_ext.__version__}.tar.gz").exists()


def test_the_build_stops_where_it_finds_no_torch(tmp_path):
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"])
    packages = Path(importlib.util.find_spec("setuptools").origin).parents[1]
    for name in ("setuptools", "_distutils_hack"):
        (tmp_path / name).symlink_to(packages / name)
    script = f"""import sys; sys.path.append({str(tmp_path)!r})
import build_support.backend as backend; backend.build_wheel('.')"""
    python = tmp_path / "empty" / "bin" / "python"
    process = subprocess.run([python, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "pip install 'torch>=2.11'" in process.stderr


def test_the_build_stops_on_a_free_threaded_python(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(SystemExit, match="needs a Python with the GIL"):
        extension.setup_arguments()


def test_the_build_stops_on_an_old_toolkit(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.touch(0o755)
    script = "#!/bin/sh\necho Cuda compilation tools, release {}, V0\n"
    for release in ("12.5", "12.10", "13.0"):
        nvcc.write_text(script.format(release))
        extension.check_nvcc(str(nvcc))
    nvcc.write_text(script.format("12.4"))
    monkeypatch.setattr(extension.cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(extension, "why_no_cuda", lambda: None)
    with pytest.raises(SystemExit, match=r"needs CUDA 12\.5 or later, .* is release 12\.4"):
        extension.setup_arguments()


def ptxas_output(name, spilled):
    return f"""ptxas info    : Function properties for _ZN9torch_ext4gemm6hopper11{name}IfEEv
    {spilled} bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads
"""


def test_the_ptxas_check_finds_spills_and_serialised_wgmmas():
    clean = ptxas_output("gemm_kernel", 0) + ptxas_output("other_kernel", 8)
    serialised = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions "
    serialised += "are serialized due to insufficient register resources for the function 'f'"
    assert not ptxas.faults(clean)
    assert "40 bytes spill stores" in ptxas.faults(clean + ptxas_output("gemm_kernel", 40))[0]
    assert ptxas.faults(clean + serialised) == [serialised]
    assert ptxas.faults("ninja: no work to do.")
