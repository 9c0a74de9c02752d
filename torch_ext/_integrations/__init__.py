"""Makes the operators known to PyTorch's tools, each when that tool is first imported.

Importing them all up front would add seconds to ``import torch_ext``.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.compiler.config

from torch_ext._integrations import functorch  # noqa: F401
from torch_ext._library import BUILD

# PyTorch's module, and ours that registers with it.
_PENDING = {
    "torch._dynamo": "dynamo",
    "torch._functorch.partitioners": "partitioner",
    "torch.distributed.tensor": "sharding",
    "torch.utils.flop_counter": "flops",
}


def _register(tool: str) -> None:
    if ours := _PENDING.pop(tool, None):
        importlib.import_module(f"{__name__}.{ours}")


class _Watcher(importlib.abc.MetaPathFinder):
    """Lets the usual finders load a pending module, and registers right after."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PENDING:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module.__name__)

            loader.exec_module = execute_and_register
        return spec


sys.meta_path.insert(0, _Watcher())
for _tool in [tool for tool in _PENDING if tool in sys.modules]:
    _register(_tool)

# Compile caches hold our backward formulas, and would keep them across an upgrade.
torch.compiler.config.cache_key_tag += f"+torch_ext-{BUILD['sources']}"
