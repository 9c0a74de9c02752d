"""Makes the operators known to PyTorch's tools and other libraries, each when it is first imported.

Importing them all up front would add seconds to ``import torch_ext``.
"""

import importlib
import importlib.abc
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.compiler.config

from torch_ext._library import BUILD

# The tool's module, and ours that registers with it.
_PENDING = {
    "torch.func": "functorch",
    "torch._dynamo": "dynamo",
    "torch._inductor.lowering": "inductor",
    "torch._functorch.partitioners": "partitioner",
    "torch.distributed.tensor": "sharding",
    "torch.utils.flop_counter": "flops",
    "transformers.integrations.moe": "experts",
    "torch_geometric.nn": "graphs",
}


@contextmanager
def _warning_on_failure(tool: str) -> Iterator[None]:
    """This runs inside the user's import, which must succeed even if the tool has changed."""
    try:
        yield
    except Exception as error:
        message = f"torch_ext could not make its operators known to {tool}: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _register(tool: str) -> None:
    if ours := _PENDING.pop(tool, None):
        with _warning_on_failure(tool):
            importlib.import_module(f"{__name__}.{ours}")


def _register_after_loading(loader: Any) -> None:
    execute = loader.exec_module

    def execute_and_register(module: ModuleType) -> None:
        execute(module)
        _register(module.__name__)

    loader.exec_module = execute_and_register


class _Watcher(importlib.abc.MetaPathFinder):
    """Lets the usual finders load a pending module, and registers right after."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PENDING:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                with _warning_on_failure(name):
                    _register_after_loading(spec.loader)
                return spec
        return None


sys.meta_path.insert(0, _Watcher())
for _tool in [tool for tool in _PENDING if sys.modules.get(tool) is not None]:
    _register(_tool)

# Compile caches hold our backward formulas, and would keep them across an upgrade.
_config: Any = torch.compiler.config
_config.cache_key_tag = f"{_config.cache_key_tag}+torch_ext-{BUILD['sources']}"
# PyTorch 2.16 keeps an assignment for its own thread. The others read this default.
_config._config["cache_key_tag"].env_value_default = _config.cache_key_tag
