"""A build backend that compiles against the PyTorch that is already installed.

The library works only with the PyTorch that it was built for. pip's isolated build would fetch the
newest one, so PyTorch is no build requirement; it is found in the environment that runs pip.
"""

import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from setuptools import build_meta

OLDEST_TORCH = (2, 11)


def _paths_outside_isolation() -> list[str]:
    """pip hides the environment's packages through these two variables."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"]
    output = subprocess.check_output(command, env=environment, text=True)
    return [path for path in json.loads(output.splitlines()[-1]) if path]


def _find_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        sys.path.extend(_paths_outside_isolation())
    oldest = ".".join(map(str, OLDEST_TORCH))
    if importlib.util.find_spec("torch") is None:
        raise SystemExit(
            "torch_ext builds against the PyTorch that you have, and found none.\n"
            f"Install it first:  pip install 'torch>={oldest}'\n"
            "If it is installed, your tool hides it. Install setuptools and ninja, and run\n"
            "  uv pip install --no-build-isolation .   or   python -m build --no-isolation"
        )
    version = importlib.metadata.version("torch")
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        raise SystemExit(
            f"torch_ext needs PyTorch {oldest} or later, and found {version}.\n"
            f"Upgrade it first:  pip install --upgrade 'torch>={oldest}'"
        )


def _with_torch(hook: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(hook)
    def run(*args: Any, **kwargs: Any) -> str:
        _find_torch()
        return hook(*args, **kwargs)

    return run


build_sdist = build_meta.build_sdist
build_wheel = _with_torch(build_meta.build_wheel)
build_editable = _with_torch(build_meta.build_editable)
prepare_metadata_for_build_wheel = _with_torch(build_meta.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _with_torch(build_meta.prepare_metadata_for_build_editable)
