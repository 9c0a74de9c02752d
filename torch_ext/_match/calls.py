"""Reads a node as a call, whether it is spelled as a function, a method or an operator."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from torch_ext._match.graph import CAST, is_tensor, recorded

_OF_GEMM = "c bias alpha_tensor beta_tensor alpha beta out_dtype split_k activation"
_OF_LOSS = "input target weight size_average ignore_index reduce reduction"
# Any other argument, such as out, alpha or rounding_mode, makes it another function. After "...",
# arguments are not read, since the result's shape and type tell what they did.
_PARAMETERS = {
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "matmul", "getitem"], "input other"),
    **dict.fromkeys(["neg", "reciprocal", "sigmoid", "exp", "erf", "tanh", "square"], "input"),
    **dict.fromkeys(["sqrt", "rsqrt"], "input"),
    "clamp": "input min max",
    "mean": "input dim keepdim",
    "var": "input dim unbiased keepdim",
    "layer_norm": "input normalized_shape weight bias eps",
    "rms_norm": "input normalized_shape weight eps",
    **dict.fromkeys(["cat", "stack"], "input dim"),
    **dict.fromkeys(["relu", "silu"], "input inplace"),
    **dict.fromkeys(["cast", "clone", "reshape", "permute", "split", "size"], "input ..."),
    "gelu": "input approximate",
    "dropout": "input p training inplace",
    "linear": "input weight bias",
    "addmm": "bias input other",
    **dict.fromkeys(["_linear", "_fp8_linear"], f"input weight {_OF_GEMM}"),
    "_lora_linear": f"input weight {_OF_GEMM} lora_a lora_b lora_scale lora_dropout",
    "_gemm_autocast": f"input other {_OF_GEMM}",
    "log_softmax": "input dim ...",
    "nll_loss": _OF_LOSS,
    "cross_entropy": f"{_OF_LOSS} label_smoothing",
    "expand": "input ...",
    **dict.fromkeys(["index_select", "gather"], "input dim index"),
    "embedding": "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse",
    "index_add": "input dim index source alpha",
    "scatter_add": "input dim index src",
    "repeat_interleave": "input repeats dim output_size",
    "attention": "input key value attn_mask dropout_p is_causal scale enable_gqa",
}
_SPELLINGS = {
    "add": "iadd",
    "sub": "isub subtract",
    "mul": "imul multiply",
    "div": "truediv itruediv divide true_divide",
    "matmul": "mm",
    "cast": "to type type_as float half bfloat16 double",
    "clone": "contiguous",
    "reshape": "view view_as reshape_as flatten unflatten squeeze unsqueeze",
    "permute": "transpose swapaxes swapdims movedim t T mT",
    "split": "chunk tensor_split unbind",
    "clamp": "clip",
    "cat": "concat",
    "size": "sym_size numel sym_numel shape",
    "expand": "expand_as broadcast_to",
    "attention": "scaled_dot_product_attention",
}
_NAMES = {spelling: name for name, others in _SPELLINGS.items() for spelling in others.split()}
# Which argument gives only a shape, a type or a device.
_TEMPLATES = {
    **dict.fromkeys(
        ["new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"], 0
    ),
    **dict.fromkeys(["expand_as", "view_as", "reshape_as", "type_as", "to"], 1),
}
_IN_PLACE_OPERATORS = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


@dataclass(frozen=True)
class Call:
    name: str
    # Those that were given, by name.
    arguments: dict[str, Any]
    in_place: bool = False

    @property
    def input(self) -> Node:
        node: Node = self.arguments["input"]
        return node


_UNKNOWN = Call("", {})


def spelling(node: Node) -> str:
    """The name of PyTorch's or our function, method or attribute; empty for any other node."""
    target: Any = node.target
    if node.op == "call_method":
        return str(target) if is_tensor(node.args[0]) else ""
    if node.op != "call_function":
        return ""
    if target is getattr:
        return str(node.args[1])
    target = getattr(target, "overloadpacket", target)
    name: str = getattr(target, "__name__", "")
    if isinstance(target, torch._ops.OpOverloadPacket):
        # Our public linear has other parameters than PyTorch's.
        return name if target._qualified_op_name.startswith(("aten::", "torch_ext::_")) else ""
    is_function = any(vars(module).get(name) is target for module in (torch, F, operator))
    # PyTorch Geometric wraps torch.index_select, and Dynamo records the function inside.
    is_builtin = any(getattr(each, name, None) is target for each in (torch.Tensor, torch._VF))
    return name if is_function or is_builtin else ""


def call_of(node: Node) -> Call:
    """Its name is empty for a node that we do not know."""
    spelled = "to" if node.target is CAST else spelling(node)
    stem = spelled.removesuffix("_")
    name = _NAMES.get(stem, stem)
    if name not in _PARAMETERS:
        return _UNKNOWN
    parameters = _PARAMETERS[name].split()
    arguments = dict(zip(parameters, node.args, strict=False)) | node.kwargs
    if "query" in arguments:
        arguments["input"] = arguments.pop("query")
    fits = len(node.args) <= len(parameters) and arguments.keys() <= set(parameters)
    if not (fits or "..." in parameters) or "out" in arguments or "input" not in arguments:
        return _UNKNOWN
    in_place = arguments.pop("inplace", False) or node.target in _IN_PLACE_OPERATORS
    return Call(name, arguments, bool(in_place) or stem != spelled)


def constant(argument: Any) -> float | None:
    """Its value, if it is a number that no call can change. This adds no guard."""
    number = recorded(argument) if isinstance(argument, Node) else argument
    if isinstance(number, torch.SymInt | torch.SymFloat) and number.node.expr.is_number:
        return (int if isinstance(number, torch.SymInt) else float)(number.node.expr)
    return number if isinstance(number, int | float) else None


def plus_number(node: Any) -> tuple[Node, float] | None:
    """The two terms of a tensor plus a finite constant."""
    if is_tensor(node) and call_of(node).name == "add" and len(node.args) == 2:
        for tensor, number in (node.args, node.args[::-1]):
            if is_tensor(tensor) and (addend := constant(number)) is not None:
                return (tensor, float(addend)) if math.isfinite(addend) else None
    return None


def template_of(node: Node) -> Node | None:
    """The tensor from which a call such as ``new_ones`` or ``expand_as`` takes no values."""
    place = _TEMPLATES.get(spelling(node), len(node.args))
    template: Any = node.args[place] if place < len(node.args) else None
    return template if is_tensor(template) and node.args.count(template) == 1 else None


def reads_metadata(node: Node) -> bool:
    is_unused_attribute = node.target is getattr and not node.users
    return is_unused_attribute or call_of(node).name == "size"


def value_readers(node: Node) -> list[Node]:
    return [user for user in node.users if not reads_metadata(user)]


def only_reader(node: Node) -> Node | None:
    readers = value_readers(node)
    return readers[0] if len(readers) == 1 else None
