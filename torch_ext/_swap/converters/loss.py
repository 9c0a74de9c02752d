"""The head and the loss of a Transformers language model."""

from collections.abc import Iterator
from types import MethodType

from torch.nn import Module

from torch_ext._swap import block_class, reverted_class, traces, trl_head
from torch_ext._swap.classes import (
    bypass_of,
    has_foreign_forward,
    is_undecorated,
    own_class,
    swap_class,
)
from torch_ext._swap.converter import BlockConverter, Conversion, Run
from torch_ext._swap.fused_loss import (
    HEAD,
    NO_LANGUAGE_MODEL,
    OWN_FORWARD,
    call_with_fused_loss,
    find_head,
    language_models,
    prepare_cut,
    warn_unfused,
)
from torch_ext._swap.obstacles import Obstacle

_SILENT = Obstacle("ran compiled, or not through its forward", "ask about the uncompiled model")


def _head_of(model: Module) -> str | Obstacle:
    """The name of the head whose loss can be fused."""
    head = find_head(model, reverted_class(own_class(model)))
    if isinstance(head, Obstacle):
        return head
    if has_foreign_forward(model) and not is_undecorated(model, model.forward):
        return OWN_FORWARD
    return head


def _convert_loss(model: Module) -> Obstacle | None:
    head = _head_of(model)
    # Set even without a head, so that coverage knows to explain.
    vars(model)[HEAD] = head if isinstance(head, str) else None
    if isinstance(head, Obstacle):
        return head
    original = reverted_class(own_class(model))
    swap_class(model, block_class(original, original.forward, call_with_fused_loss))
    prepare_cut(model)
    traces.try_again(model)
    if is_undecorated(model, vars(model).get("forward")):
        model.forward = MethodType(type(model).forward, model)
    return bypass_of(model)


class LossConverter(BlockConverter):
    plurals = {"loss": "losses"}  # noqa: RUF012

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.fuse_loss:
            # An engine around the model may have got TRL's head.
            of_trl = [*filter(trl_head.has_trl_head, conversion.model.modules())]
            yield from of_trl or language_models(conversion.model) or [conversion.model]

    def apply(self, conversion: Conversion, module: Module) -> None:
        if trl_head.has_trl_head(module):
            return trl_head.convert_head(module)
        obstacle = _convert_loss(module)
        # An encoder beside a language model was not meant.
        if obstacle is NO_LANGUAGE_MODEL and any(
            _head_of(other) is not NO_LANGUAGE_MODEL for other in self.match(conversion)
        ):
            return
        if obstacle is not None:
            warn_unfused(module, obstacle)

    def undo(self, model: Module, module: Module) -> None:
        vars(module).pop(HEAD, None)
        trl_head.revert_head(module)
        super().undo(model, module)

    def is_converted(self, module: Module) -> bool:
        return HEAD in vars(module)

    def outcomes(self, run: Run, module: Module, block: str) -> list[Obstacle | None]:
        reported = super().outcomes(run, module, block)
        if reported or not self.is_converted(module):
            return reported
        if isinstance(head := _head_of(module), Obstacle):
            return [head]
        return [None if run.callers["loss"] else bypass_of(module) or _SILENT]
