"""The Inductor pass that replaces ATen's products with our operator."""

import logging
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import compute_mutation_region_ids
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_ext._blas import is_supported
from torch_ext._compile.fusion import Factor, Fusion, fuse
from torch_ext._compile.graph import PRODUCTS, aten, same_shape, value
from torch_ext._library import ops

logger = logging.getLogger("torch_ext")


def _call(graph: Graph, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    with V.fake_mode, enable_python_dispatcher():
        node.meta["val"] = target(*map_arg(args, value))
    return node


def _size(node: Node, dim: int) -> int | Node:
    size = value(node).shape[dim]
    return size if isinstance(size, int) else _call(node.graph, aten.sym_size.int, node, dim)


def _split(factor: Factor) -> tuple[Node | None, float]:
    return (factor, 1.0) if isinstance(factor, Node) else (None, float(factor))


def _replace(old: Node, new: Node, fusion: Fusion) -> None:
    if not same_shape(value(old).shape, value(new).shape):
        new = _call(new.graph, aten.reshape.default, new, fusion.reshape_to)
    new.meta = old.meta | new.meta
    old.replace_all_uses_with(new)


def _lower(fusion: Fusion) -> None:
    graph, a, b, c = fusion.a.graph, fusion.a, fusion.b, fusion.c
    (alpha_tensor, alpha), (beta_tensor, beta) = _split(fusion.alpha), _split(fusion.beta)
    # The first node that is replaced comes after all the arguments, and before all the readers.
    with graph.inserting_before(fusion.pre_activation or fusion.last):
        if c and fusion.reshapes_c:
            rows = [_size(a, dim) for dim in range(value(a).dim() - 1)]
            c = _call(graph, aten.reshape.default, c, [*rows, _size(b, value(b).dim() - 1)])
        op = ops._gemm_with_pre_activation if fusion.pre_activation else ops._gemm
        options = (alpha, beta, value(fusion.last).dtype, None, fusion.activation)
        result = _call(graph, op.default, a, b, c, fusion.bias, alpha_tensor, beta_tensor, *options)
        if fusion.pre_activation:
            result, pre_activation = (_call(graph, operator.getitem, result, i) for i in (0, 1))
            _replace(fusion.pre_activation, pre_activation, fusion)
    with graph.inserting_before(fusion.last):
        _replace(fusion.last, result, fusion)
    _erase_unused(fusion.last)


def _erase_unused(node: Node) -> None:
    """At once, since a dead reader would keep the next product from fusing."""
    if not node.users and not node.is_impure() and not node._erased:
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _describe(fusion: Fusion) -> str:
    parts = {
        "alpha": fusion.alpha != 1,
        "bias": fusion.bias,
        "c": fusion.c,
        "beta": fusion.beta != 1,
        str(fusion.activation): fusion.activation,
        "cast": value(fusion.last).dtype != value(fusion.a).dtype,
    }
    shapes = " @ ".join(str(list(value(operand).shape)) for operand in (fusion.a, fusion.b))
    folded = ", ".join(name for name, present in parts.items() if present)
    return f"{fusion.product.target} {shapes} with [{folded}]"


class LoweringPass(CustomGraphPass):
    """Runs the user's own pass first, since that expects ATen's operators."""

    def __init__(self, users_pass: Callable[[Graph], None] | None) -> None:
        self.users_pass = users_pass

    def __call__(self, graph: Graph) -> None:
        if self.users_pass:
            self.users_pass(graph)
        compute_mutation_region_ids(graph)
        for node in [node for node in graph.nodes if node.target in PRODUCTS]:
            # Folding drops roundings, which this option asks to keep.
            fusion = is_supported(value(node)) and fuse(node, not config.emulate_precision_casts)
            if fusion:
                logger.info("lowered %s", _describe(fusion))
                _lower(fusion)
            else:
                logger.info("left %s of %s to Inductor", node.target, value(node).dtype)

    def uuid(self) -> Any:
        """None turns Inductor's cache off, as a user's pass without an identity must."""
        ours = get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))
        if self.users_pass is None:
            return ours
        theirs = self.users_pass.uuid() if isinstance(self.users_pass, CustomGraphPass) else None
        return theirs and (ours, theirs)
