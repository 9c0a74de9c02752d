"""The Inductor pass that replaces ATen's products with our operator."""

import logging
import operator
from pathlib import Path
from typing import Any

from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import compute_mutation_region_ids
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torch_ext._compile.fusion import Factor, Fusion, TensorFactor, fuse
from torch_ext._compile.grouped import lower_grouped_products
from torch_ext._compile.memory import PRODUCTS
from torch_ext._library import ops
from torch_ext._match.graph import aten, insert, same_shape, value
from torch_ext._ops.catalogue import GEMM_OPS

logger = logging.getLogger("torch_ext")
# Where PyTorch has this kind of pass, it is told whether the graph is for inference.
_Pass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)


def _size(fusion: Fusion, dim: int) -> int | Node:
    """A size of the product, at a negative ``dim``. It is read off an operand, which stays."""
    size = value(fusion.product).shape[dim]
    if isinstance(size, int):
        return size
    is_of_a = dim != -1 and same_shape(value(fusion.a).shape[dim : dim + 1], [size])
    operand = fusion.a if is_of_a else fusion.b
    return insert(aten.sym_size.int, operand, value(operand).dim() + dim)


def _split(factor: Factor) -> tuple[Node | None, float]:
    if isinstance(factor, TensorFactor):
        return factor.node, float(factor.number)
    return None, float(factor)


def _replace(old: Node, new: Node, fusion: Fusion) -> None:
    if not same_shape(value(old).shape, value(new).shape):
        new = insert(aten.reshape.default, new, fusion.reshape_to)
    new.meta = old.meta | new.meta
    old.replace_all_uses_with(new)


def _lower(fusion: Fusion) -> None:
    graph, a, b, c = fusion.a.graph, fusion.a, fusion.b, fusion.c
    (alpha_tensor, alpha), (beta_tensor, beta) = _split(fusion.alpha), _split(fusion.beta)
    # The first node that is replaced comes after all the arguments, and before all the readers.
    with graph.inserting_before(fusion.pre_activation or fusion.last):
        if c and fusion.reshapes_c:
            shape = [_size(fusion, dim) for dim in range(-value(fusion.product).dim(), 0)]
            c = insert(aten.reshape.default, c, shape)
        op = ops._gemm_with_pre_activation if fusion.pre_activation else ops._gemm
        options = (alpha, beta, value(fusion.last).dtype, fusion.split_k, fusion.activation)
        result = insert(op.default, a, b, c, fusion.bias, alpha_tensor, beta_tensor, *options)
        if fusion.pre_activation:
            result, pre_activation = (insert(operator.getitem, result, i) for i in (0, 1))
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


def _skip_unread_result(mlp: Node) -> None:
    """A checkpoint may run an MLP again only for its pre-activations. A last layer without outputs
    then spares the product that Inductor would have dropped from the separate layers."""
    if mlp._erased or any(item.args[1] == 0 for item in mlp.users):
        return
    arguments: Any = mlp.args
    input, up, down, gate, up_bias, gate_bias, _, activation, _ = arguments
    with mlp.graph.inserting_before(mlp):
        no_rows = insert(aten.slice.Tensor, down, 0, 0, 0)
        rest = (gate, up_bias, gate_bias, None, activation, None)
        shorter = insert(mlp.target, input, up, no_rows, *rest)
    shorter.meta = mlp.meta | shorter.meta
    mlp.replace_all_uses_with(shorter)
    _erase_unused(mlp)
    logger.info("dropped the last product of %s, whose result is not read", mlp.target)


def _describe(fusion: Fusion) -> str:
    parts = {
        "alpha": fusion.alpha != 1,
        "bias": fusion.bias,
        "c": fusion.c,
        "beta": fusion.c and fusion.beta != 1,
        str(fusion.activation): fusion.activation,
        "cast": tree_leaves(value(fusion.last))[0].dtype != value(fusion.a).dtype,
    }
    shapes = " @ ".join(str(list(value(operand).shape)) for operand in (fusion.a, fusion.b))
    folded = ", ".join(name for name, present in parts.items() if present)
    return f"{fusion.product.target} {shapes} with [{folded}]"


class LoweringPass(_Pass):  # type: ignore[misc]
    """Runs the user's own passes first, since they expect ATen's operators."""

    def __init__(self, users: Any = None) -> None:
        """``users`` is a pass, a list of them, or None."""
        self.users_passes = [each for each in tree_leaves(users) if each is not None]

    def __call__(self, graph: Graph, **context: bool) -> None:
        for each in self.users_passes:
            each(graph, **(context if isinstance(each, _Pass) else {}))
        for mlp in graph.find_nodes(op="call_function", target=ops._mlp_forward.default):
            with V.fake_mode:
                _skip_unread_result(mlp)
        lower_grouped_products(graph)
        compute_mutation_region_ids(graph)
        for node in [node for node in graph.nodes if node.target in (*PRODUCTS, *GEMM_OPS)]:
            fusion = fuse(node)
            if fusion is None:
                logger.info("left %s of %s to Inductor", node.target, value(node).dtype)
                continue
            logger.info("lowered %s", _describe(fusion))
            if node.target in PRODUCTS or fusion.last is not node:
                with V.fake_mode:
                    _lower(fusion)

    def uuid(self) -> Any:
        """None turns Inductor's cache off, as a user's pass without an identity must."""
        sources = Path(__file__).parents[1].rglob("*.py")
        ours = get_hash_for_files(tuple(sorted(map(str, sources))))
        theirs = [isinstance(each, CustomGraphPass) and each.uuid() for each in self.users_passes]
        return (ours, *theirs) if all(theirs) else None
