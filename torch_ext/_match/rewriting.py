"""Replaces losses, MLPs and aggregations with our operators, and drops causal masks.

These have backward passes of their own, so this happens on Dynamo's graph, before autograd.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torch_ext._match.aggregation import fuse_aggregations
from torch_ext._match.attention import drop_causal_masks
from torch_ext._match.block import Block, obstacle
from torch_ext._match.calls import call_of, reads_metadata, spelling
from torch_ext._match.effects import subgraph_of
from torch_ext._match.graph import aten, insert, is_tensor, recorded, value
from torch_ext._match.loss import find_losses
from torch_ext._match.mlp import find_mlps
from torch_ext._match.saved import protect_saved_tensors
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import AUTOCAST_SWITCHES, hand_over, in_place_of

logger = logging.getLogger("torch_ext")


def _follow_in_place_calls(graph: Graph) -> None:
    """After ``y.relu_()`` the graph goes on reading y, which hides the step from its readers."""
    for node in graph.nodes:
        call = call_of(node)
        is_pointwise = call.name not in ("addmm", "clone", "permute", "reshape")
        if call.in_place and is_pointwise and is_tensor(node) and call.input.op != "placeholder":
            for reader in [reader for reader in call.input.users if reader > node]:
                reader.replace_input_with(call.input, node)


def _substitute(old: Node, new: Node | int) -> None:
    for user in list(old.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)


def _detach_metadata_readers(block: Block, sizes: Sizes) -> None:
    """They would keep the replaced nodes alive."""
    for node in sorted(block.nodes)[:-1]:
        for reader in list(filter(reads_metadata, node.users)):
            if reader.users:
                with node.graph.inserting_before(reader):
                    _substitute(reader, sizes.insert(recorded(reader)))
            node.graph.erase_node(reader)


def _insert_operator(block: Block, sizes: Sizes) -> Node:
    graph, dtype = block.last.graph, block.layers[0].dtype
    args, kwargs = block.insert_arguments(sizes)
    # The layers' types show how autocast stood for them, which it may no longer do here.
    factors = [block.layers[0].input, *(layer.matrix for layer in block.layers)]
    casts = any(value(factor).dtype != dtype for factor in factors)
    autocast = (value(block.last).device.type, dtype if casts else None, casts)
    has_changed = any(node.target in AUTOCAST_SWITCHES for node in block.strangers())
    region = graph.call_function(_enter_autocast, (*autocast, None)) if has_changed else None
    with torch.autocast(*autocast, cache_enabled=False):
        result = insert(block.op, *args, **kwargs)
    if region:
        graph.call_function(_exit_autocast, (region,))
    wanted = value(block.last).dtype
    return result if value(result).dtype == wanted else insert(aten.to.dtype, result, wanted)


def _replace(block: Block) -> None:
    last, sizes = block.last, Sizes(block.first)
    _detach_metadata_readers(block, sizes)
    with in_place_of(last):
        hand_over(last, _insert_operator(block, sizes))
    for node in sorted(block.nodes, reverse=True):
        node.graph.erase_node(node)


def _describe(block: Block) -> str:
    operands = [block.layers[0].input, *(layer.matrix for layer in block.layers)]
    return f"{block.op} " + ", ".join(str(list(value(operand).shape)) for operand in operands)


def _fuse_first(candidates: list[Block], objection: str | None) -> None:
    reason = None
    for block in candidates:
        if (reason := objection or obstacle(block)) is None:
            features = ", ".join(name for name, present in block.features().items() if present)
            logger.info("fused %s with [%s]", _describe(block), features)
            return _replace(block)
    if reason:
        logger.info("did not fuse %s: %s", _describe(candidates[-1]), reason)


def _hides_values(node: Node) -> bool:
    """Whether recorded tensors may differ from those that earlier or later nodes see."""
    name = spelling(node)
    packet: Any = getattr(aten, name, None) if name.endswith("_") else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    changes_view = any(torch.Tag.inplace_view in getattr(packet, each).tags for each in overloads)
    return changes_view or node.target is torch._C._enter_dual_level


def _regions(
    module: GraphModule, objection: str | None
) -> Iterator[tuple[GraphModule, str | None]]:
    """The graph and its subgraphs, each with what speaks against all of its blocks."""
    if "_checkpoint_context_fn" in module.meta:
        objection = "a selective checkpoint's policy expects to see its products"
    if hiding := next(filter(_hides_values, module.graph.nodes), None):
        objection = f"the graph has {hiding}"
    yield module, objection
    for node in module.graph.nodes:
        if subgraph := subgraph_of(node):
            yield from _regions(subgraph, objection)


def fuse_blocks(root: GraphModule) -> None:
    regions = dict(_regions(root, None))
    drop_causal_masks([module.graph for module, objection in regions.items() if not objection])
    for module, objection in regions.items():
        _follow_in_place_calls(module.graph)
        # Losses first: the last layer of an MLP may be the output layer, where more is gained.
        for find in (find_losses, find_mlps):
            for node in list(module.graph.nodes):
                if not node._erased:
                    _fuse_first(list(find(node)), objection)
        fuse_aggregations(module.graph, objection)
        protect_saved_tensors(module.graph)
        module.recompile()
