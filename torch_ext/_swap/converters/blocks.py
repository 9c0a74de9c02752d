"""Modules whose calls are traced: layers of a transformer, their attention, MLPs and norms."""

from collections.abc import Iterator

from torch.nn import Module

from torch_ext._swap import LayerStatus, block_class, reverted_class, status_of, traces
from torch_ext._swap.classes import (
    bypass_of,
    has_foreign_forward,
    own_class,
    pickles_as_usual,
    swap_class,
)
from torch_ext._swap.converter import BlockConverter, Conversion, Run
from torch_ext._swap.experts_choice import is_experts
from torch_ext._swap.fused_block import call_block
from torch_ext._swap.obstacles import Obstacle
from torch_ext._swap.structure import (
    SEEN,
    has_sides_of_mlp,
    is_block,
    is_group_of_layers,
    is_lora,
    is_norm,
    kind_of,
)


def _has_converted_layer(module: Module) -> bool:
    return any(status_of(inner) is LayerStatus.OURS for inner in module.modules())


def _can_be_subclassed(module: Module) -> bool:
    """A class that watches its subclasses may register them, or ask for arguments.

    Transformers only puts a subclass's ``forward`` under its checkpoint.
    """
    original = reverted_class(own_class(module))
    homes = [cls.__module__ for cls in original.__mro__[:-1] if "__init_subclass__" in vars(cls)]
    watches = any(home not in ("transformers.modeling_layers", "typing") for home in homes)
    return pickles_as_usual(original) and (not watches or has_sides_of_mlp(module))


def _is_worth_tracing(module: Module) -> bool:
    # Experts choose their way at each call, by what no guard sees.
    is_group = is_group_of_layers(module) and not any(map(is_experts, module.modules()))
    if not (is_norm(module) or ((is_group or is_lora(module)) and _has_converted_layer(module))):
        return False
    return not has_foreign_forward(module) and _can_be_subclassed(module)


class TracedConverter(BlockConverter):
    plurals = {  # noqa: RUF012
        "MLP": "MLPs",
        "norm": "norms",
        "rotation": "rotations",
        "adapter": "adapters",
        "layer": None,
    }

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.blocks and _has_converted_layer(conversion.model):
            yield from filter(_is_worth_tracing, conversion.model.modules())

    def apply(self, conversion: Conversion, module: Module) -> None:
        original = reverted_class(own_class(module))
        swap_class(module, block_class(original, original.forward, call_block))
        traces.try_again(module)

    def is_converted(self, module: Module) -> bool:
        return is_block(module)

    def has_run(self, run: Run, module: Module) -> bool:
        return (id(module), SEEN) in run.outcomes

    def outcomes(self, run: Run, module: Module, block: str) -> list[Obstacle | None]:
        bypass = bypass_of(module) if is_block(module) and block == kind_of(module) else None
        return [*super().outcomes(run, module, block), *([bypass] if bypass else [])]
