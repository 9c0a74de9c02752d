"""Which modules are worth tracing, by their children. Only a trace shows what they compute."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import Module

from torch_ext._layers.precision import wants_fp8

#: The attribute of a block's class.
IS_BLOCK = "_torch_ext_is_block"
#: What a block reports when it has run inside a graph, whatever was fused there.
SEEN = "seen"
# The layers of a diffusion transformer have up to 16, and a Llama's 21 with a script's adapters.
_MOST_LAYERS = 24
# They mark a whole model, or loops that a trace would unroll.
_NOT_IN_A_BLOCK = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.modules.conv._ConvNd,
    torch.jit.ScriptModule,
    torch.fx.GraphModule,
)


def is_block(module: Module) -> bool:
    return hasattr(type(module), IS_BLOCK)


def is_adapter(module: Module) -> bool:
    """One of PEFT's, unless it is merged into its layer."""
    return "base_layer" in module._modules and not getattr(module, "merged", False)


def is_lora(module: Module) -> bool:
    """PEFT's plain LoRA on a linear layer, in a form that can join that layer's product."""
    given: Any = module
    is_of_peft = all(name in module._modules for name in ("base_layer", "lora_A", "lora_dropout"))
    if not is_of_peft or "lora_E" in module._modules or not _is_layer(module):
        return False
    dropouts = [given.lora_dropout[x] for x in given.active_adapters if x in given.lora_dropout]
    has_several_masks = len(dropouts) > 1 and any(getattr(each, "p", 0) for each in dropouts)
    types = {x.dtype for x in module.parameters()}
    lacks_range = {
        torch.float16,
        torch.float32,
    } <= types and not torch._C._is_any_autocast_enabled()
    is_variant = getattr(module, "lora_variant", None)
    return not (
        is_variant or has_several_masks or lacks_range or wants_fp8(_without_adapter(module))
    )


def _without_adapter(module: Module) -> Any:
    return dict(module.named_children()).get("base_layer", module)


def _is_layer(module: Module) -> bool:
    hugging_face = sys.modules.get("transformers.pytorch_utils")
    classes = (nn.Linear, hugging_face.Conv1D) if hugging_face else nn.Linear
    return isinstance(_without_adapter(module), classes)


def _named_layers(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    for name, child in module.named_children():
        if _is_layer(child):
            yield prefix + name, child
        else:
            yield from _named_layers(child, f"{prefix}{name}.")


def layers_of(module: Module) -> dict[str, Module]:
    return {} if _is_layer(module) else dict(_named_layers(module, ""))


def _sides(layer: Any) -> tuple[int, int]:
    layer = _without_adapter(layer)
    is_linear = isinstance(layer, nn.Linear)
    return (layer.in_features, layer.out_features) if is_linear else (layer.nx, layer.nf)


def has_sides_of_mlp(module: Module) -> bool:
    sides = [*map(_sides, layers_of(module).values())]
    if "att" in type(module).__name__.lower() or len(sides) not in (2, 3):
        return False
    if isinstance(module, nn.Sequential) and not len(sides) == 2 < len(module):
        return False
    for index, (hidden, _) in enumerate(sides):
        first = sides[:index] + sides[index + 1 :]
        widths = (hidden, 2 * hidden) if len(first) == 1 else (hidden,)
        if len(set(first)) == 1 and first[0][1] in widths:
            return True
    return False


def is_norm(module: Module) -> bool:
    """One that is written out. PyTorch's own are one kernel already."""
    bases = (cls for cls in type(module).__mro__ if cls not in (Module, object))
    if len(module._modules) or any(cls.__module__.startswith("torch.") for cls in bases):
        return False
    return "norm" in type(module).__name__.lower()


def kind_of(module: Module) -> str:
    """What ``coverage`` calls a block that ran as written."""
    return "norm" if is_norm(module) else "MLP" if has_sides_of_mlp(module) else "layer"


def _is_foreign(module: Module) -> bool:
    """Graph layers are converted in their own way, and PyTorch's wrappers keep state."""
    homes = [cls.__module__ for cls in type(module).__mro__]
    wraps = homes[0].startswith("torch.") and not homes[0].startswith("torch.nn.modules.")
    is_added = homes[0].startswith(("torch.nn.utils.", "torch.distributed.fsdp._fully_shard"))
    return (
        isinstance(module, _NOT_IN_A_BLOCK)
        or (wraps and not is_added)
        or any(
            home.startswith(("torch_geometric.", "transformers.modeling_utils")) for home in homes
        )
    )


def _is_stack(module: Module) -> bool:
    """One graph serves all of its members, where a graph of the whole would hold each."""
    members = Counter(type(x).__name__ for x in module.children() if len(layers_of(x)) > 1)
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return is_list and any(count > 1 for count in members.values())


def _has_forward(module: Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is not Module.forward


def is_group_of_layers(module: Module) -> bool:
    """Such as an MLP, an attention with its projections, or a transformer's layer."""
    count = len(layers_of(module))
    if not (2 <= count <= _MOST_LAYERS and _has_forward(module)):
        return False
    if any(_is_foreign(x) or _is_stack(x) for x in module.modules()):
        return False
    return not any(_has_forward(x) and len(layers_of(x)) == count for x in module.children())
