"""Modules that compute an MLP from converted layers."""

from collections.abc import Iterator

from torch.nn import Module

from torch_ext._swap import (
    LayerStatus,
    block_class,
    find_recipes,
    is_layer,
    reverted_class,
    status_of,
)
from torch_ext._swap.classes import (
    bypass_of,
    has_foreign_forward,
    own_class,
    pickles_as_usual,
    swap_class,
)
from torch_ext._swap.converter import BlockConverter, Conversion, Run
from torch_ext._swap.experts_choice import is_experts
from torch_ext._swap.fused_mlp import RECIPES, call_mlp
from torch_ext._swap.obstacles import Obstacle


def _is_mlp(module: Module) -> bool:
    """Leaves on the module the recipes that it finds."""
    if not any(status_of(inner) is LayerStatus.OURS for inner in module.modules()):
        return False
    if is_experts(module) or has_foreign_forward(module) or is_layer(module):
        return False
    original = reverted_class(own_class(module))
    return pickles_as_usual(original) and find_recipes(module, original)


class MlpConverter(BlockConverter):
    block, plural = "MLP", "MLPs"

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.blocks:
            # Children first: a module that only calls an MLP is then no second one.
            yield from filter(_is_mlp, reversed(list(conversion.model.modules())))

    def apply(self, conversion: Conversion, module: Module) -> None:
        original = reverted_class(own_class(module))
        swap_class(module, block_class(original, original.forward, call_mlp))

    def undo(self, model: Module, module: Module) -> None:
        if self.is_converted(module):
            del vars(module)[RECIPES]
        super().undo(model, module)

    def is_converted(self, module: Module) -> bool:
        return RECIPES in vars(module) and not is_experts(module)

    def outcomes(self, run: Run, module: Module) -> list[Obstacle | None]:
        bypass = bypass_of(module) if self.is_converted(module) else None
        return [*super().outcomes(run, module), *([bypass] if bypass else [])]
