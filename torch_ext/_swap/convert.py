"""``convert`` and ``revert``, which walk the table of converters."""

from collections.abc import Callable
from typing import TypeVar

from torch.nn import Module

from torch_ext._layers.unmet import forget_warnings
from torch_ext._ops.products import Precision, check_precision
from torch_ext._swap.converter import Conversion
from torch_ext._swap.converters import CONVERTERS

_Model = TypeVar("_Model", bound=Module)


def check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"{function}: expected model to be a torch.nn.Module, got {type(model).__name__}"
        )


def convert(
    model: _Model,
    filter: Callable[[str, Module], bool] | None = None,
    *,
    blocks: bool = True,
    fuse_loss: bool = False,
    precision: Precision | None = None,
) -> _Model:
    """Moves ``torch.nn.Linear`` and Hugging Face ``Conv1D`` layers onto our kernels, in place.

    Only classes change, and the experts implementation in a Transformers config. A layer with a
    ``forward`` of its own is left alone.

    Args:
        model: any module.
        filter: is asked ``filter(name, layer)`` about each of those, which stays if it is false.
        blocks: runs each module that computes an MLP as one :func:`mlp`, in the calls where nothing
            can tell the difference. Also moves ``torch.nn.EmbeddingBag``, the experts of
            Transformers, and the layers and aggregations of PyTorch Geometric.
        fuse_loss: runs the head and the loss of a Transformers causal language model as one
            :func:`linear_cross_entropy`. In training mode, a call with ``labels`` then returns no
            logits. Where that cannot be done the model runs as before, and warns once. A head
            that TRL has added becomes :func:`linear_logprobs`.
        precision: ``"fp8"`` runs those layers and experts in FP8, but for the output layer, routers
            and layers too small to gain; :func:`coverage` lists them. On GPUs other than Hopper
            they keep their type, and warn once.
    """
    check_model("convert", model)
    check_precision("convert", precision)
    if not (filter is None or callable(filter)):
        raise TypeError(f"convert: expected filter to be callable or None, got {filter!r}")
    for option, value in [("blocks", blocks), ("fuse_loss", fuse_loss)]:
        if not isinstance(value, bool):
            raise TypeError(f"convert: expected {option} to be True or False, got {value!r}")
    conversion = Conversion(model, filter, blocks, fuse_loss, precision)
    # A copy, since a filter may import a library that adds its converters.
    for converter in tuple(CONVERTERS):
        for module in converter.match(conversion):
            converter.apply(conversion, module)
            conversion.matched.add(id(module))
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert`, in place. Layers that were built as :class:`Linear` stay."""
    check_model("revert", model)
    for module in model.modules():
        forget_warnings(module)
        for converter in reversed(CONVERTERS):
            converter.undo(model, module)
    return model
