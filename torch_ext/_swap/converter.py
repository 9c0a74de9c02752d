"""What ``convert``, ``revert`` and ``coverage`` ask of each kind of layer or block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._ops.products import Precision
from torch_ext._swap import reverted_class
from torch_ext._swap.classes import own_class, swap_class
from torch_ext._swap.obstacles import Obstacle
from torch_ext._swap.report import Finding, Fused, Unfused, Unseen


@dataclass(frozen=True)
class Conversion:
    """One call of ``convert``."""

    model: Module
    filter: Callable[[str, Module], bool] | None
    blocks: bool
    fuse_loss: bool
    precision: Precision | None
    #: The ids of the modules that converters have been applied to so far.
    matched: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Run:
    """What ``coverage`` saw of one forward pass."""

    model: Module
    inputs: list[Tensor]
    #: What each call gave to ``obstacles.report``, by the module's id and the kind of block.
    outcomes: Mapping[tuple[int, str], list[Obstacle | None]]
    #: By the kind of operator in the catalogue, the names of the modules that called one.
    callers: Mapping[str, set[str]]

    def operand_of(self, module: Module) -> Tensor:
        """A tensor on the device where the module multiplies. Its weights may be offloaded."""
        tensors = [*module.parameters(recurse=False), *self.inputs, torch.empty(0)]
        return next((tensor for tensor in tensors if tensor.is_cuda), tensors[0])


class Converter(ABC):
    """Matches, applies, undoes and explains. ``converters.CONVERTERS`` lists them."""

    @abstractmethod
    def match(self, conversion: Conversion) -> Iterable[Module]:
        """The modules to convert. Each is converted before the next is asked for."""

    @abstractmethod
    def apply(self, conversion: Conversion, module: Module) -> None:
        """Converts a module that was matched."""

    def undo(self, model: Module, module: Module) -> None:
        """Is called for every module. This restores the class; an override removes what else."""
        if not getattr(module, "_built_as_ours", False):
            swap_class(module, reverted_class(own_class(module)))

    def explain(self, run: Run, name: str, module: Module) -> Iterable[Finding]:
        """Is called for every module, and says what became of those of this kind."""
        return ()

    def explain_miss(self, run: Run, module: Module) -> Obstacle | None:
        """Why PyTorch ran the module's products, if it is of this kind."""
        return None


class BlockConverter(Converter):
    """For a block that decides at each call whether it is fused, and tells ``obstacles.report``."""

    #: The kinds of block that it reports, each with the word that ``coverage`` counts it under.
    plurals: Mapping[str, str | None]

    @abstractmethod
    def is_converted(self, module: Module) -> bool:
        """Whether the module is a converted block of this kind."""

    def outcomes(self, run: Run, module: Module, block: str) -> list[Obstacle | None]:
        """An obstacle for each call that ran step by step, and None for each fused one."""
        return run.outcomes.get((id(module), block), [])

    def has_run(self, run: Run, module: Module) -> bool:
        """Whether it is known to have run, though it reported nothing."""
        return False

    def explain(self, run: Run, name: str, module: Module) -> Iterator[Finding]:
        kind = type(module).__name__
        reported = {block: self.outcomes(run, module, block) for block in self.plurals}
        for block, outcomes in reported.items():
            if obstacles := dict.fromkeys(each for each in outcomes if each is not None):
                yield from (Unfused(name, kind, block, *obstacle) for obstacle in obstacles)
            elif outcomes:
                yield Fused(name, kind, block)
        if self.is_converted(module) and not (any(reported.values()) or self.has_run(run, module)):
            yield Unseen(name)
