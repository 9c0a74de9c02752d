"""Replaces the blocks of Dynamo's graph with our operators, for the backend and for ``convert``.

These have backward passes of their own, so this happens before autograd.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Graph, GraphModule, Node

from torch_ext._match.adapters import Adapted, find_adapters
from torch_ext._match.aggregation import fuse_aggregations
from torch_ext._match.attention import drop_causal_masks
from torch_ext._match.block import Block, ProductBlock
from torch_ext._match.calls import call_of, constant, spelling
from torch_ext._match.effects import subgraph_of
from torch_ext._match.gates import IS_PROBE
from torch_ext._match.graph import aten, is_tensor, recorded, value
from torch_ext._match.loss import find_asked_losses, find_losses
from torch_ext._match.mlp import Mlp, find_mlps, is_stored_anyway
from torch_ext._match.normed_mlp import join_norms_with_mlps
from torch_ext._match.norms import find_norms
from torch_ext._match.projections import join_projections
from torch_ext._match.residuals import fold_residuals
from torch_ext._match.rotation import find_rotations
from torch_ext._match.saved import protect_saved_tensors
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import detach_metadata_readers, hand_over, in_place_of, substitute
from torch_ext._ops.devices import can

logger = logging.getLogger("torch_ext")
_Finder = Callable[[Node], Iterable[Block]]


class Verdict(NamedTuple):
    """What became of one block."""

    block: Block
    #: None if it was fused.
    obstacle: str | None


def _follow_in_place_calls(graph: Graph) -> None:
    """After ``y.relu_()`` the graph goes on reading y, which hides the step from its readers."""
    for node in graph.nodes:
        call = call_of(node)
        is_pointwise = call.name not in ("addmm", "clone", "permute", "reshape")
        if call.in_place and is_pointwise and is_tensor(node) and call.input.op != "placeholder":
            for reader in [reader for reader in call.input.users if reader > node]:
                reader.replace_input_with(call.input, node)


def _replace(block: Block) -> None:
    last, sizes = block.last, Sizes(block.first)
    steps = sorted(block.nodes, reverse=True)
    detach_metadata_readers(steps[1:], sizes)
    with in_place_of(last):
        result = block.insert(sizes)
    hand_over(last, result)
    for node in steps:
        node.graph.erase_node(node)


def _fuse_first(candidates: list[Block], objection: Callable[[Block], str | None]) -> Verdict:
    for block in candidates:
        if (reason := objection(block) or block.obstacle()) is None:
            features = ", ".join(name for name, present in block.features().items() if present)
            logger.info("fused %s with [%s]", block.describe(), features)
            _replace(block)
            return Verdict(block, None)
    logger.info("did not fuse %s: %s", block.describe(), reason)
    return Verdict(block, reason)


def _fuse(
    graph: Graph, finders: Sequence[_Finder], objection: Callable[[Block], str | None]
) -> list[Verdict]:
    _follow_in_place_calls(graph)
    verdicts = []
    for find in finders:
        for node in list(graph.nodes):
            if not node._erased and (candidates := list(find(node))):
                verdicts.append(_fuse_first(candidates, objection))
    return verdicts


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


def _find_mlps_for_inductor(node: Node) -> Iterator[Mlp]:
    return (mlp for mlp in find_mlps(node) if not mlp.residual or is_stored_anyway(mlp.last))


def _find_adapters_for_compiler(node: Node) -> Iterator[Adapted]:
    """It must see what is random, since it may run an operator twice."""
    return (each for each in find_adapters(node) if not each.drops)


def _objection_of_backend(block: Block) -> str | None:
    if config.emulate_precision_casts:
        return "emulate_precision_casts asks for its roundings"
    assert isinstance(block, ProductBlock)
    product = value(block.layers[0].product)
    if can(product.device, "run") and not can(product.device, "fuse", product.dtype):
        return "on a GPU only 16-bit operands on Hopper run fused"
    return None


def _objection_of_convert(block: Block) -> str | None:
    layers = block.layers if isinstance(block, ProductBlock) else []
    if not all(each.is_ours for each in layers):
        return "one of its layers is not converted"
    is_apart = any(each.stays_apart for each in layers)
    return "one of its layers has an adapter that cannot join it" if is_apart else None


def fuse_blocks(root: GraphModule) -> None:
    """For the backend. Inductor fuses norms and rotation with their neighbours by itself."""
    regions = dict(_regions(root, None))
    drop_causal_masks([module.graph for module, objection in regions.items() if not objection])
    # Losses first: the last layer of an MLP may be the output layer, where more is gained.
    finders = (find_losses, _find_mlps_for_inductor)
    for module, objection in regions.items():
        _fuse(module.graph, finders, partial(_either, objection, _objection_of_backend))
        fuse_aggregations(module.graph, objection)
        protect_saved_tensors(module.graph)
        module.recompile()


def fuse_converted(root: GraphModule, *, is_eager: bool) -> list[Verdict]:
    """For ``convert``, in a graph that runs as it is, or in one that the user is compiling."""
    finders: Sequence[_Finder] = (_find_adapters_for_compiler, _find_mlps_for_inductor)
    if is_eager:
        finders = (find_adapters, find_mlps, find_norms, find_rotations)
    verdicts = []
    for module, objection in _regions(root, None):
        for node in reversed(module.graph.nodes):
            if IS_PROBE in node.meta and node.op != "placeholder" and not node.users:
                module.graph.erase_node(node)
        verdicts += _fuse(
            module.graph,
            (find_asked_losses, *finders),
            partial(_either, objection, _objection_of_convert),
        )
        if is_eager and not objection:
            join_projections(module.graph)
            fold_residuals(module.graph)
        protect_saved_tensors(module.graph)
        if is_eager and not objection:
            join_norms_with_mlps(module.graph)
        module.recompile()
    return verdicts


def _either(
    objection: str | None, other: Callable[[Block], str | None], block: Block
) -> str | None:
    return objection or other(block)


def drop_unused_sizes(module: GraphModule) -> None:
    """Dynamo computes even those that proved constant, which costs the host in each call."""
    for node in reversed(module.graph.nodes):
        if node.op.startswith("call_") and isinstance(recorded(node), torch.SymInt | torch.Size):
            if (number := constant(node)) is not None:
                substitute(node, int(number))
            if not node.users:
                module.graph.erase_node(node)
    module.recompile()
