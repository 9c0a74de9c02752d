"""PEFT's LoRA on experts. It parametrises their weights as W + BA, and we take the factors."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext._swap.classes import class_named_like, made_from

_PROXY = "_LoraFactorsProxy"


def _proxy_of(experts: Module, name: str) -> Any:
    """The parametrisation of that weight, if it is one adapter and nothing else."""
    if not parametrize.is_parametrized(experts, name):
        return None
    first, *others = experts.get_submodule(f"parametrizations.{name}").children()
    return first if type(first).__name__ == _PROXY and not others else None


def without_adapter(experts: Module, name: str) -> Any:
    if _proxy_of(experts, name) is None:
        return getattr(experts, name)
    return experts.get_submodule(f"parametrizations.{name}").original


def adapters_of(experts: Any) -> dict[str, Any]:
    """As the operator's keywords. Empty without adapters."""
    keywords: dict[str, Any] = {}
    for index, name in enumerate(("gate_up_proj", "down_proj")):
        if proxy := _proxy_of(experts, name):
            a, b = (proxy.lhs.mT, proxy.rhs.mT) if experts.is_transposed else (proxy.rhs, proxy.lhs)
            given = {"a": a, "b": b, "scale": proxy.scaling}
            keywords |= {f"lora_{key}{index}": each for key, each in given.items()}
    return keywords


def is_wrapper(module: Module) -> bool:
    """Of a PEFT that keeps an adapter's two factors apart."""
    source = sys.modules.get("peft.tuners.lora.layer")
    return hasattr(source, _PROXY) and isinstance(module, getattr(source, "ParamWrapper", ()))


def _new_wrapper(original: type) -> Any:
    """Pickled models name it."""
    return object.__new__(wrapper_class(original))


@functools.cache
def wrapper_class(original: Any) -> type:
    """PyTorch checks a parametrisation by computing it, unless it is registered as unsafe."""
    proxy = getattr(sys.modules["peft.tuners.lora.layer"], _PROXY)

    @contextmanager
    def activate(self: Any, adapters: list[str]) -> Iterator[None]:
        own, weight = [each for each in adapters if each in self.lora_A], self.get_param()
        if len(own) != 1 or self.num_experts == 1 or weight.element_size() < 2:
            with original._activate_lora(self, adapters):
                yield
            return
        experts, name, learns = self.get_base_layer(), self.parameter_name, weight.requires_grad
        factors = proxy(*self.get_delta_factors(own[0]))
        parametrize.register_parametrization(experts, name, factors, unsafe=True)
        experts.parametrizations[name].original.requires_grad_(learns)
        try:
            with parametrize.cached():
                yield
        finally:
            self._remove_parametrizations()

    return class_named_like(
        original, original, _activate_lora=activate, **made_from(original, _new_wrapper)
    )
