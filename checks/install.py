"""Installs the committed tree in each way, and runs an example from outside the checkout.

The packages go to temporary folders. The build uses this Python's PyTorch, and follows the usual
variables, such as TORCH_CUDA_ARCH_LIST.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments: str | Path, cwd: Path, packages: Path | None = None) -> str:
    environment = os.environ | ({"PYTHONPATH": str(packages)} if packages else {})
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=cwd, env=environment, text=True
    )


def wheel(clone: Path) -> Path:
    python("-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir=dist", ".", cwd=clone)
    return next(clone.glob("dist/*.whl"))


def sdist(clone: Path) -> Path:
    python("-m", "build", "--sdist", cwd=clone)
    return next(clone.glob("dist/*.tar.gz"))


WAYS: dict[str, Callable[[Path], str | Path]] = {
    "folder": lambda clone: clone,
    "wheel": wheel,
    "sdist": sdist,
    "git": lambda clone: f"git+file://{clone}",
}


def check(way: str, clone: Path, outside: Path) -> None:
    source, target = WAYS[way](clone), outside / way
    install = ["-m", "pip", "install", "--no-cache-dir"]
    if way == "wheel":
        plan = python(*install, "--dry-run", source, cwd=outside).splitlines()[-1]
        assert "torch-" not in plan, f"pip would replace PyTorch: {plan}"
    python(*install, "-q", "--no-deps", "--target", target, source, cwd=outside)
    assert (target / "torch_ext" / "py.typed").exists()

    report = python("-m", "torch_ext", cwd=outside, packages=target)
    assert str(target) in report, report
    python(clone / "examples" / "graph_attention.py", "--steps=5", cwd=outside, packages=target)
    by_entry_point = "import torch; torch.compile(torch.mm, backend='torch_ext')"
    python("-c", by_entry_point, cwd=outside, packages=target)
    print(f"{way}: ok;", "; ".join(report.splitlines()[1:3]), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call(["git", "clone", "-q", ROOT, Path(folder, "clone")])
        for name in sys.argv[1:] or WAYS:
            check(name, Path(folder, "clone"), Path(folder))
