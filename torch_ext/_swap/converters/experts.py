"""The experts of Transformers' mixtures."""

from collections.abc import Iterator

from torch.nn import Module

from torch_ext._swap import experts_class, reverted_class, traces
from torch_ext._swap.classes import own_class, pickles_as_usual, swap_class
from torch_ext._swap.converter import BlockConverter, Conversion, Converter, Run
from torch_ext._swap.expert_adapters import is_wrapper, wrapper_class
from torch_ext._swap.experts_choice import PREVIOUS, can_select, is_experts, select, unselect
from torch_ext._swap.fused_experts import why_not_ours
from torch_ext._swap.obstacles import Obstacle


class ExpertsConverter(BlockConverter):
    plurals = {"experts": "experts"}  # noqa: RUF012

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.blocks:
            for experts in filter(is_experts, reversed(list(conversion.model.modules()))):
                original = reverted_class(own_class(experts))
                if pickles_as_usual(original) and can_select(conversion.model, experts):
                    yield experts

    def apply(self, conversion: Conversion, module: Module) -> None:
        select(conversion.model, module)
        traces.try_again(module)
        swap_class(module, experts_class(reverted_class(own_class(module))))

    def undo(self, model: Module, module: Module) -> None:
        if self.is_converted(module):
            unselect(model, module)
        super().undo(model, module)

    def is_converted(self, module: Module) -> bool:
        return PREVIOUS in vars(module)

    def explain_miss(self, run: Run, module: Module) -> Obstacle | None:
        if not is_experts(module):
            return None
        return why_not_ours(run.model, module, run.operand_of(module).device)


class ExpertAdapterConverter(Converter):
    """PEFT's wrapper around converted experts."""

    def match(self, conversion: Conversion) -> Iterator[Module]:
        for wrapper in filter(is_wrapper, conversion.model.modules()):
            if any(PREVIOUS in vars(inner) for inner in wrapper.modules()):
                yield wrapper

    def apply(self, conversion: Conversion, module: Module) -> None:
        swap_class(module, wrapper_class(reverted_class(own_class(module))))
