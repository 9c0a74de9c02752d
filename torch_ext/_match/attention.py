"""Tells attention that its mask is the causal one, so that it may skip half of its work."""

import logging
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.fx import Graph, Node

from torch_ext._match.calls import call_of, constant
from torch_ext._match.constants import Constants, NotConstantError
from torch_ext._match.effects import first_writer, is_plain, tensors_of
from torch_ext._match.graph import aten, insert, insert_permuted, same_shape, value
from torch_ext._match.steps import change_of_state, hand_over, in_place_of

logger = logging.getLogger("torch_ext")


def _is_causal(mask: torch.Tensor) -> bool:
    """A finite number above the diagonal does not do: a large enough score outweighs it."""
    seen = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    if mask.is_floating_point():
        seen = torch.full_like(seen, -torch.inf, dtype=mask.dtype).masked_fill_(seen, 0)
    return not mask.is_meta and torch.equal(mask, seen.expand_as(mask))


def _obstacle(node: Node) -> str | None:
    given = call_of(node).arguments
    if config.emulate_precision_casts:
        return "emulate_precision_casts asks for the roundings of its kernel"
    if config.fallback_random and constant(given.get("dropout_p", 0)) != 0:
        return "fallback_random asks for the dropout of its kernel"
    if not all(map(is_plain, tensors_of(node.all_input_nodes))):
        return "it has tensors other than plain, dense ones"
    query, key, mask = (value(given[name]) for name in ("input", "key", "attn_mask"))
    length = query.shape[-2]
    if not same_shape((*mask.shape[-2:], key.shape[-2]), [length] * 3):
        return "it is not square"
    if mask.dim() > query.dim() or not same_shape(value(node).shape[:-1], query.shape[:-1]):
        return "it broadcasts the queries"
    return "is_causal is set too" if given.get("is_causal", False) is not False else None


def _before_repeat(repeated: Node, reader: Node) -> Node | None:
    """The tensor whose heads it repeats, each in a run. It may have a 1 after the heads."""
    call, shape = call_of(repeated), value(repeated).shape
    if len(shape) != 4:
        return None
    if call.name == "repeat_interleave":
        first, count = repeated, constant(call.arguments.get("repeats"))
        source = call.input
        fits = count and constant(call.arguments.get("dim")) in (1, -3)
    elif call.name == "reshape" and call_of(call.input).name == "expand":
        first, wide = call.input, value(call.input).shape
        source = call_of(first).input
        fits = (
            len(wide) == 5
            and same_shape(value(source).shape, (*wide[:2], 1, *wide[3:]))
            and same_shape(shape, (wide[0], wide[1] * wide[2], *wide[3:]))
            and value(source).dtype == value(repeated).dtype
        )
    else:
        return None
    if not fits or change_of_state({first, repeated, reader}):
        return None
    return None if first_writer(repeated, reader, [source, repeated]) else source


@torch.enable_grad()
def _has_grouped_kernel(node: Node, operands: list[torch.Tensor]) -> bool:
    """Otherwise ``enable_gqa`` would lead to the unfused formula, or to no kernel at all."""
    query, key, values = (each.to(value(node).dtype) for each in operands)
    if not same_shape(key.shape, values.shape):
        return False
    if not query.is_cuda:
        return query.is_cpu
    dropout = constant(call_of(node).arguments.get("dropout_p", 0)) or 0
    return can_use_flash_attention(SDPAParams(query, key, values, None, dropout, True, True))


def _grouped(node: Node) -> dict[str, Any]:
    """The arguments that leave the repeating of the keys' and values' heads to the kernel."""
    given = call_of(node).arguments
    sources = {name: _before_repeat(given[name], node) for name in ("key", "value")}
    found = {name: source for name, source in sources.items() if source}
    if len(found) < 2 or not same_shape(
        value(given["key"]).shape[:2], value(given["input"]).shape[:2]
    ):
        return {}
    operands = {
        name: insert(torch.squeeze, source, 2) if value(source).dim() == 5 else source
        for name, source in found.items()
    }
    fits = _has_grouped_kernel(node, tensors_of([given["input"], *operands.values()]))
    return operands | {"enable_gqa": True} if fits else {}


def _drop_mask(node: Node, may_group: bool) -> None:
    graph, order = node.graph, value(node).dim_order()
    with in_place_of(node):
        grouped = _grouped(node) if may_group else {}
        options = call_of(node).arguments | grouped | {"attn_mask": None, "is_causal": True}
        operands = tuple(options.pop(name) for name in ("input", "key", "value"))
        result = graph.call_function(F.scaled_dot_product_attention, operands, options)
        result.meta["example_value"] = value(node)
        # Another kernel may lay its result out otherwise, where a later view would fail.
        result = insert(aten.contiguous.default, insert_permuted(result, order))
        result = insert_permuted(result, order, back=True)
    hand_over(node, result)
    graph.erase_node(node)
    logger.info("dropped the causal mask of %s with [%s]", node, "enable_gqa" * bool(grouped))


def drop_causal_masks(graphs: list[Graph]) -> None:
    constants = Constants(graphs)
    nodes = [node for graph in graphs for node in graph.nodes]
    chooses_kernels = any(node.target is torch.nn.attention._sdpa_kernel for node in nodes)

    @cache
    def is_causal(mask: Node, steps: tuple[Node, ...]) -> bool:
        return _is_causal(constants.compute(mask, steps))

    for node in nodes:
        call = call_of(node)
        if call.name != "attention" or (mask := call.arguments.get("attn_mask")) is None:
            continue
        try:
            reason = _obstacle(node)
            if not reason and not is_causal(mask, constants.steps(mask, node)):
                reason = "it is not the causal one"
        except NotConstantError as error:
            reason = str(error)
        if reason:
            logger.info("kept the mask of %s: %s", node, reason)
        else:
            _drop_mask(node, not chooses_kernels)
