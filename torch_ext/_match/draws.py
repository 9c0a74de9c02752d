"""Keeps random numbers in the program's order, where an operator draws its adapters' masks.

A reentrant checkpoint may run only one of its two passes fused, and both must get the same masks.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from torch_ext._match.calls import call_of, spelling
from torch_ext._match.graph import aten
from torch_ext._match.layers import keeps_values
from torch_ext._match.steps import nodes_between


def draws(node: Node) -> bool:
    given = {**call_of(node).arguments, **node.kwargs}
    if any(rate for name, rate in given.items() if name.startswith("lora_dropout")):
        return True
    name = spelling(node)
    packet: Any = getattr(aten, name, None) if name else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    is_random = any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in overloads)
    return (is_random or "dropout" in name) and not keeps_values(node)


def reorders_draws(steps: Collection[Node], place: Node) -> bool:
    """For an operator that runs before ``place``, and draws for the steps in the given order."""
    own = [*filter(draws, steps)]
    if not own:
        return False
    others = (node for node in nodes_between(min(own), place) if node not in own)
    return own != sorted(own) or any(map(draws, others))
