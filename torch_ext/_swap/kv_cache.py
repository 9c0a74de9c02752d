"""Keeps Transformers' cache of keys and values out of a block's graph.

Training has one by default. Traced, it would give each layer a graph of its own. An empty layer of
it hands back what it is given, so the graph only notes that, and the cache gets it afterwards.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_ext._match.layouts import IN_ANY_LAYOUT


class Updates(DynamicCache):
    def __init__(self) -> None:
        self.noted: list[tuple[Any, ...]] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.noted.append((IN_ANY_LAYOUT(key_states), IN_ANY_LAYOUT(value_states), layer_idx))
        return key_states, value_states

    @property
    def layers(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("it reads the cache")


def _is_empty(cache: Any, index: Any) -> bool:
    if type(index) is not int or index < 0:
        return False
    if index >= len(cache.layers):
        return cache.layer_class_to_replicate is DynamicLayer
    layer = cache.layers[index]
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and not layer.is_initialized


def can_defer(cache: Any, modules: Iterable[Module]) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    indices = [vars(module)["layer_idx"] for module in modules if "layer_idx" in vars(module)]
    return bool(indices) and all(_is_empty(cache, index) for index in indices)


def apply(updates: Updates, cache: Any) -> bool:
    """False, with nothing changed, if the block used other layers than its modules name."""
    indices = [index for _, _, index in updates.noted]
    if len(set(indices)) < len(indices) or not all(_is_empty(cache, index) for index in indices):
        return False
    for update in updates.noted:
        cache.update(*update)
    return True
