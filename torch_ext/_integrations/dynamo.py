"""Tells Dynamo of the functions that it must run and not trace, and names the compile backend."""

from importlib.metadata import entry_points

import torch
from torch._dynamo.backends.registry import register_backend

from torch_ext._compile import backend
from torch_ext._layers.unmet import warn
from torch_ext._ops.devices import can
from torch_ext._ops.tracing import is_exporting, is_for_converts_graph

# Not as decorators, which would import Dynamo with the package.
for _function in (can, warn, is_exporting, is_for_converts_graph):
    torch.compiler.assume_constant_result(_function)

# A package that is not installed has no entry point.
if not entry_points(group="torch_dynamo_backends", name="torch_ext"):
    register_backend(backend, name="torch_ext")
