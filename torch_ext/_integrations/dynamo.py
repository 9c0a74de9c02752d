"""Names the compile backend where the package is not installed, and so has no entry point."""

from importlib.metadata import entry_points

from torch._dynamo.backends.registry import register_backend

from torch_ext._compile import backend

if not entry_points(group="torch_dynamo_backends", name="torch_ext"):
    register_backend(backend, name="torch_ext")
