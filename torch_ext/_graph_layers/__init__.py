"""The classes that PyTorch Geometric's layers and aggregations become.

Each class of a layer's ancestry gets a subclass of ours right before it in the order of lookup, so
that a subclass's ``super()`` reaches ours too. Pickled models name ``Linear`` and ``_new_twin``.
"""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as geometric
from torch_geometric.config_mixin import ConfigMixin
from torch_geometric.nn import Aggregation, GATConv, MessagePassing
from torch_geometric.nn.aggr.fused import FusedAggregation

from torch_ext._graph_layers.functions import REPLACEMENTS, is_index, unwrapped
from torch_ext._graph_layers.fused_messages import call_propagate
from torch_ext._graph_layers.message_recipe import message_recipe
from torch_ext._graph_layers.rebinding import Function, Rebinding
from torch_ext._ops.blas import is_plain, is_supported
from torch_ext._ops.edges import take_rows
from torch_ext._ops.products import plain_linear
from torch_ext._swap import is_linear
from torch_ext._swap.classes import (
    class_named_like,
    made_from,
    own_class,
    pickles_as_usual,
    swap_class,
)
from torch_ext._swap.converter import BlockConverter, Conversion
from torch_ext._swap.converters import CONVERTERS
from torch_ext._swap.converters.layers import LayerConverter
from torch_ext._swap.obstacles import call_obstacle, global_obstacle

_ROOTS = (MessagePassing, Aggregation)
_REDUCTIONS = {
    geometric.SumAggregation.forward: "sum",
    geometric.MeanAggregation.forward: "mean",
    geometric.MinAggregation.forward: "min",
    geometric.MaxAggregation.forward: "max",
}


class Linear(geometric.Linear):  # type: ignore[misc]
    """PyG's linear layer, which is no ``torch.nn.Linear``, on our kernels."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if is_supported(x) and is_supported(weight):
            return plain_linear(x, weight, bias, None)
        return F.linear(x, weight, bias)

    if hasattr(geometric.Linear, "__deepcopy__"):

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            """PyG 2.6 builds the copy from its own class."""
            copy = super().__deepcopy__(memo)
            copy.__class__ = Linear
            return copy


def _index_select(self: Any, src: Tensor, index: Tensor) -> Any:
    if is_plain(src) and is_index(index):
        return take_rows(src, unwrapped(index), self.node_dim)
    return MessagePassing._index_select(self, src, index)


def _set_jittable_templates(self: Any, *args: Any, **kwargs: Any) -> None:
    """PyG writes its generated methods into the class of the layer, which must be the original."""
    stock = object.__new__(self._original)
    vars(stock).update(inspector=self.inspector, fuse=self.fuse)
    stock._set_jittable_templates(*args, **kwargs)


def _config(self: Any) -> Any:
    """PyG's store of configurations knows only the class that was registered."""
    stock = object.__new__(self._original)
    vars(stock).update(vars(self))
    return stock.config()


def _can_fold(layer: Any, edge_attr: Tensor) -> bool:
    projection = layer.lin_edge
    return (
        isinstance(projection, Linear)
        and type(projection).forward is Linear.forward
        and (call_obstacle(projection, "lin_edge") or global_obstacle()) is None
        and projection.bias is None
        and is_plain(projection.weight)
        and is_plain(edge_attr)
        and edge_attr.dim() <= 2
    )


def _folding_edge_features(stock: Function) -> Function:
    """GAT widens each edge's features only to score them. Two linear maps in a row are one."""

    def edge_update(
        self: Any, alpha_j: Tensor, alpha_i: Any, edge_attr: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if edge_attr is not None and alpha_j.shape[0] > 0 and _can_fold(self, edge_attr):
            weight = self.lin_edge.weight.view(self.heads, self.out_channels, -1)
            folded = (weight * self.att_edge.view(self.heads, -1, 1)).sum(1)
            features = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
            alpha_j, edge_attr = alpha_j + plain_linear(features, folded, None, None), None
        return stock(self, alpha_j, alpha_i, edge_attr, *args, **kwargs)

    return edge_update


def _counting_in_fp32(stock: Function) -> Function:
    """PyG counts degrees in the features' type, where bf16 stops at 256. Our sums go on."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype not in (torch.float16, torch.bfloat16):
            return stock(self, x, *args, **kwargs)
        return [result.to(x.dtype) for result in stock(self, x.float(), *args, **kwargs)]

    return forward


def _rebound_methods(cls: type) -> dict[str, Any]:
    """PyG has no hook for the scatters and softmaxes that its own methods call."""
    methods = {}
    for name, stock in vars(cls).items():
        if type(stock) is FunctionType:
            rebinding = Rebinding("torch_geometric", REPLACEMENTS)
            if (ours := rebinding.apply(stock)) is not stock:
                if cls is GATConv and name == "edge_update":
                    ours = _folding_edge_features(ours)
                if cls is FusedAggregation and name == "forward":
                    ours = _counting_in_fp32(ours)
                methods[name] = rebinding.method(cls, name, ours)
    return methods


def _inherits(cls: type, root: type, *methods: str) -> bool:
    return all(getattr(cls, name) is getattr(root, name) for name in methods)


def _layer_members(cls: Any) -> dict[str, Any]:
    def propagate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_propagate(self, cls.propagate, args, kwargs)

    collects_as_usual = _inherits(cls, MessagePassing, "_collect", "_lift", "_index_select")
    members = {
        "propagate": propagate,
        # What PyG binds to a layer after explaining it.
        "_jinja_propagate": propagate,
        "_message_recipe": message_recipe(cls.message) if collects_as_usual else None,
        "_update_arguments": tuple(inspect.signature(cls.update).parameters)[2:],
    }
    if cls is MessagePassing:
        members |= {f.__name__: f for f in (_index_select, _set_jittable_templates)}
    return members


def _aggregation_members(cls: Any) -> dict[str, Any]:
    reduces_as_usual = _inherits(cls, Aggregation, "reduce", "__call__")
    return {"_reduction": _REDUCTIONS.get(cls.forward) if reduces_as_usual else None}


@functools.cache
def _converted_class(cls: type) -> type:
    members = _layer_members(cls) if issubclass(cls, MessagePassing) else _aggregation_members(cls)
    bases = [_converted_class(base) for base in cls.__bases__ if issubclass(base, _ROOTS)]
    if issubclass(cls, ConfigMixin):
        members["config"] = _config
    members = _rebound_methods(cls) | members | made_from(cls, _new_twin)
    ours = class_named_like(cls, cls, *bases, **members)
    # PyG's lists of what it can fuse go by the exact class.
    for known in (FusedAggregation.FUSABLE_AGGRS, FusedAggregation.DEGREE_BASED_AGGRS):
        if cls in known:
            known.add(ours)
    return ours


def _new_twin(original: type) -> Any:
    return object.__new__(_converted_class(original))


class GraphConverter(BlockConverter):
    """Layers that pass messages, and aggregations."""

    plurals = {"messages": "graph layers"}  # noqa: RUF012

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.blocks:
            for module in conversion.model.modules():
                is_graph_layer = isinstance(module, _ROOTS) and not is_linear(module)
                if is_graph_layer and pickles_as_usual(own_class(module)):
                    yield module

    def apply(self, conversion: Conversion, module: Module) -> None:
        swap_class(module, _converted_class(own_class(module)))

    def is_converted(self, module: Module) -> bool:
        return hasattr(type(module), "_message_recipe")


# Before the MLPs, which may be made of PyG's linear layers.
CONVERTERS[:0] = [LayerConverter(geometric.Linear, Linear), GraphConverter()]
