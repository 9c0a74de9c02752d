"""Adds PyTorch Geometric's layers to what ``convert`` takes."""

# It adds its own converters, since loading a pickle may import it first, and PyG from there.
import torch_ext._graph_layers  # noqa: F401
