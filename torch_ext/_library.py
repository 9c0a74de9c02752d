"""Loads the compiled operators, after checking that they were built for this PyTorch."""

import json
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parent
_REBUILD = "Rebuild it from its source folder:\n  pip install --no-deps --force-reinstall ."
_IN_SOURCE = (
    "That is its source folder, which hides an installed copy. Run Python from another folder, "
    "or build in place:\n  pip install -e ."
)


def _abi(torch_version: str) -> list[str]:
    """LibTorch's binary interface holds across patch releases only."""
    return torch_version.split(".")[:2]


def _load() -> dict[str, Any]:
    record = _PACKAGE / "_build.json"
    library = next(_PACKAGE.glob("_C*.so"), None)
    if library is None or not record.exists():
        is_source = (_PACKAGE.parent / "build_support").exists()
        advice = _IN_SOURCE if is_source else _REBUILD
        raise ImportError(f"torch_ext has no compiled library in {_PACKAGE}. {advice}")
    build: dict[str, Any] = json.loads(record.read_text())
    cuda_matches = build["cuda"] is None or (
        build["cuda"].split(".")[0] == str(torch.version.cuda).split(".")[0]
    )
    if _abi(build["torch"]) != _abi(torch.__version__) or not cuda_matches:
        raise ImportError(
            f"torch_ext was built for PyTorch {build['torch']}, "
            f"but this is PyTorch {torch.__version__}. {_REBUILD}"
        )
    torch.ops.load_library(str(library))
    return build


def refuse_cuda(*args: object, **kwargs: object) -> None:
    raise RuntimeError(f"torch_ext was built without CUDA, and needs nvcc on PATH. {_REBUILD}")


def _explain_missing_cuda() -> torch.library.Library:
    library = torch.library.Library("torch_ext", "IMPL", "CUDA")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("torch_ext::"):
            library.impl(name, refuse_cuda)
    return library


BUILD = _load()
# Kept, since its registrations end with it.
_CUDA_STAND_INS = None if BUILD["cuda"] else _explain_missing_cuda()
ops = torch.ops.torch_ext


def check_arguments(op: Any, *args: Any, **kwargs: Any) -> None:
    """Raises what the operator would, without running it: its meta function only checks."""
    op._op_dk(torch._C.DispatchKey.Meta, *args, **kwargs)
