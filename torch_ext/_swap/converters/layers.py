"""Layers that become a subclass of ours: linear layers, embedding bags and the like."""

from abc import abstractmethod
from collections.abc import Iterator

from torch.nn import Module

from torch_ext._swap import OTHER_LAYERS, LayerStatus, converted_class, is_linear, status_of
from torch_ext._swap.classes import bypass_of, own_class, swap_class
from torch_ext._swap.converter import Conversion, Converter, Run
from torch_ext._swap.obstacles import UNUSUAL_TENSOR, Obstacle


class _SubclassConverter(Converter):
    @abstractmethod
    def is_layer(self, module: Module) -> bool:
        """Whether the module is of this kind, converted or not."""

    def apply(self, conversion: Conversion, module: Module) -> None:
        swap_class(module, converted_class(own_class(module)))

    def explain_miss(self, run: Run, module: Module) -> Obstacle | None:
        if not self.is_layer(module):
            return None
        status = status_of(module)
        if status is LayerStatus.CONVERTIBLE:
            return Obstacle("is not converted", "tx.nn.convert(model)")
        return (bypass_of(module) or UNUSUAL_TENSOR) if status is LayerStatus.OURS else None


class LinearConverter(_SubclassConverter):
    """``torch.nn.Linear`` and Hugging Face's ``Conv1D``, which ``filter`` is asked about."""

    def is_layer(self, module: Module) -> bool:
        return is_linear(module)

    def match(self, conversion: Conversion) -> Iterator[Module]:
        # Those that are ours already have something to change only with a precision.
        asked = [LayerStatus.CONVERTIBLE, *([LayerStatus.OURS] if conversion.precision else [])]
        for name, layer in conversion.model.named_modules():
            is_asked = is_linear(layer) and status_of(layer) in asked
            if is_asked and (conversion.filter is None or conversion.filter(name, layer)):
                yield layer


class LayerConverter(_SubclassConverter):
    """Any other layer. ``filter`` is not asked, since it may read a Linear's attributes."""

    def __init__(self, stock: type, ours: type) -> None:
        self._stock = stock
        OTHER_LAYERS[stock] = ours

    def is_layer(self, module: Module) -> bool:
        return isinstance(module, self._stock) and not is_linear(module)

    def match(self, conversion: Conversion) -> Iterator[Module]:
        if conversion.blocks:
            for layer in filter(self.is_layer, conversion.model.modules()):
                if status_of(layer) is LayerStatus.CONVERTIBLE:
                    yield layer
