"""Builds the operator library against the installed PyTorch."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension
from torch.utils import cpp_extension

CSRC = Path("csrc")
DEFAULT_ARCHITECTURES = "8.0+PTX;9.0"
OLDEST_CUDA = (12, 5)
# Sources that need the CUDA toolkit, besides the .cu files.
CUDA_HOST_SOURCES = re.compile(
    r"cuda\.cpp$|/(cublas\w*|route|run|gemm/(segments|adapted))\.cpp$|/(hopper|epilogues)/"
)
# The folders of csrc/ops that are compiled together. Any other is a unit of its own.
UNITS = {
    "base": ("ops", "common", "splitk", "quantize", "rows"),
    "reductions": ("reduce", "edges"),
    "blocks": ("blocks", "mlp", "projections", "loss", "moe"),
}


def why_no_cuda() -> str | None:
    """A GPU need not be present: only a CUDA build of PyTorch and nvcc."""
    if os.environ.get("TORCH_EXT_CPU_ONLY") == "1":
        return "TORCH_EXT_CPU_ONLY is set"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is not a CUDA build"
    home = cpp_extension.CUDA_HOME
    if home is None or not (Path(home) / "bin" / "nvcc").exists():
        return "nvcc was not found (put it on PATH, or set CUDA_HOME)"
    return None


def check_python() -> None:
    """The library is built for the stable ABI, which a free-threaded Python lacks."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            "torch_ext needs a Python with the GIL, and this one is free-threaded.\n"
            "Use the ordinary build, such as python3.14 in place of python3.14t."
        )


def check_nvcc(nvcc: str) -> None:
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if release and (int(release[1]), int(release[2])) < OLDEST_CUDA:
        oldest = ".".join(map(str, OLDEST_CUDA))
        raise SystemExit(
            f"torch_ext needs CUDA {oldest} or later, and {nvcc} is {release[0]}.\n"
            "Set CUDA_HOME to a newer toolkit, or TORCH_EXT_CPU_ONLY=1 to leave the kernels out."
        )


def gencode_flags(architectures: str) -> list[str]:
    """PyTorch's own flags would give sm_90, where wgmma needs sm_90a."""
    named = {"Ampere": "8.0;8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX"}
    named["Blackwell"] = "10.0;12.0+PTX"
    for name, versions in named.items():
        architectures = architectures.replace(name, versions)
    flags = set()
    for entry in re.split(r"[;, ]+", architectures.strip(";, ")):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected entries like 8.0+PTX, got {entry!r}")
        version = match[1] + match[2]
        if int(version) < 80:
            print(f"torch_ext: skipping architecture {entry}; the kernels need 8.0 or later")
            continue
        target = "90a" if version == "90" else version + match[3]
        flags.add(f"-gencode=arch=compute_{target},code=sm_{target}")
        if match[4]:
            flags.add(f"-gencode=arch=compute_{version},code=compute_{version}")
    if not flags:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected 8.0 or later, got {architectures!r}")
    return sorted(flags)


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.rglob(pattern))


def make_extension(gencode: list[str]) -> Extension:
    # -fopenmp: at::parallel_for is inlined, and runs on one thread without it.
    cxx = ["-std=c++20", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden"]
    cxx += os.environ.get("TORCH_EXT_CXXFLAGS", "").split()
    nvcc = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all", *gencode]
    nvcc += os.environ.get("TORCH_EXT_NVCCFLAGS", "").split()
    sources = files("*.cu", "*.cpp")
    if gencode:
        cxx.append("-DTORCH_EXT_CUDA")
    else:
        sources = [path for path in files("*.cpp") if not CUDA_HOST_SOURCES.search(path)]
    factory = cpp_extension.CUDAExtension if gencode else cpp_extension.CppExtension
    extension: Extension = factory(
        "torch_ext._C",
        sources,
        depends=files("*.h", "*.cuh", "*.inc"),
        include_dirs=[str(CSRC.resolve())],
        libraries=["cublasLt"] if gencode else [],
        extra_compile_args={"cxx": cxx, "nvcc": nvcc},
        extra_link_args=["-fopenmp"],
        py_limited_api=True,
    )
    return extension


def merge_operator_sources(sources: list[str], folder: Path) -> list[str]:
    """A few translation units for csrc/ops, since each spends 20 s on PyTorch's headers."""
    unit_of = {member: unit for unit, members in UNITS.items() for member in members}
    groups: dict[str, list[Path]] = {}
    others = []
    for path in map(Path, sources):
        if path.is_relative_to(CSRC / "ops"):
            name = unit_of.get(path.parent.name, path.parent.name)
            groups.setdefault(name, []).append(path.relative_to(CSRC))
        else:
            others.append(str(path))
    folder.mkdir(parents=True, exist_ok=True)
    for name, paths in groups.items():
        unit, text = folder / f"{name}.cpp", "".join(f'#include "{path}"\n' for path in paths)
        if not unit.exists() or unit.read_text() != text:
            unit.write_text(text)
    return others + [str(folder / f"{name}.cpp") for name in groups]


class Build(cpp_extension.BuildExtension):
    """Also records what the library was built against, which is compared before it is loaded."""

    def run(self) -> None:
        # Always ask ninja: setuptools' own test of timestamps misses a change of flags or of torch.
        self.force = True
        (extension,) = self.extensions
        extension.sources = merge_operator_sources(extension.sources, Path(self.build_temp, "ops"))
        super().run()
        targets = re.findall(r",code=(\w+)", " ".join(extension.extra_compile_args["nvcc"]))
        sources = b"".join(Path(path).read_bytes() for path in files("*.*"))
        record = {
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if targets else None,
            "targets": targets,
            "sources": hashlib.sha256(sources).hexdigest()[:16],
        }
        library = Path(self.get_ext_fullpath("torch_ext._C"))
        library.with_name("_build.json").write_text(json.dumps(record))


def setup_arguments() -> dict[str, Any]:
    check_python()
    if reason := why_no_cuda():
        print(f"torch_ext: building the CPU operators only, because {reason}")
        gencode = []
    else:
        nvcc = f"{cpp_extension.CUDA_HOME}/bin/nvcc"
        check_nvcc(nvcc)
        gencode = gencode_flags(os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES)
        wrapper = shlex.join(
            [sys.executable, "-I", str(Path(__file__).resolve().with_name("nvcc.py"))]
        )
        compiler = f"ccache {nvcc}" if shutil.which("ccache") else nvcc
        os.environ["PYTORCH_NVCC"] = f"{wrapper} {os.environ.get('PYTORCH_NVCC', compiler)}"
    os.environ.setdefault("MAX_JOBS", str(os.cpu_count() or 1))
    return {
        "ext_modules": [make_extension(gencode)],
        "cmdclass": {"build_ext": Build},
        "options": {"bdist_wheel": {"py_limited_api": "cp310"}},
    }
