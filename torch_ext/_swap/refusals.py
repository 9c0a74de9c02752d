"""Refuses what Dynamo traces, though its graph would not do just what Python does."""

import dis
import inspect
import itertools
from collections.abc import Collection, Iterable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import Module, Parameter

from torch_ext._match.calls import spelling
from torch_ext._match.effects import is_plain, tensors_of
from torch_ext._match.graph import aten, recorded
from torch_ext._match.steps import AUTOCAST_SWITCHES, may_change_state

# Their cached functions only look up versions and settings.
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "diffusers")
_SPECIAL = "has a weight or an input of a special type"


class UntraceableError(Exception):
    """Its message says what stopped the tracer."""


def check_inputs(inputs: Iterable[Any]) -> None:
    """Dynamo has traced through a subclass's ``__torch_function__``, which would run again."""
    special = {type(x) for x in inputs if isinstance(x, Tensor)} - {Tensor, Parameter, FakeTensor}
    # That of a 4-bit weight acts only on chunk and split.
    if any(each.__name__ != "Params4bit" for each in special):
        raise UntraceableError(_SPECIAL)


def modules_around(node: Node) -> list[int]:
    """The ids of those that were being called, the outermost first."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
    return [int(key) for key in keys if key.isdigit()]


def _assumes_sizes_agree(node: Node) -> bool:
    """Two sizes that depend on data may also broadcast."""
    condition: Any = node.args[0] if node.target is aten._assert_scalar.default else None
    claim = recorded(condition) if isinstance(condition, Node) else None
    is_equation = isinstance(claim, torch.SymBool) and claim.node.expr.is_Equality
    return is_equation and len(free_unbacked_symbols(claim)) > 1


def check_steps(graph: Graph) -> None:
    for node in graph.nodes:
        target: Any = node.target
        if not all(map(is_plain, tensors_of([node]))):
            raise UntraceableError(_SPECIAL)
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UntraceableError(f"calls {target.name()}")
        # The graph calls it by its name, and so would run the tool's wrapper once more.
        home = inspect.getmodule(target) if inspect.isroutine(target) else None
        if home and getattr(home, target.__name__, target) is not target:
            raise UntraceableError(f"calls {target.__name__}, which another tool has wrapped")
        if _assumes_sizes_agree(node):
            raise UntraceableError("has sizes that depend on data")
        # An exception, such as the one that ends a recomputation, would leave the mode switched.
        if node.op != "output" and (target in AUTOCAST_SWITCHES or may_change_state(node)):
            name = spelling(node) or getattr(target, "__name__", target)
            raise UntraceableError(f"changes a mode or other state in {name}")


def _catches(code: CodeType) -> bool:
    names = [each.opname for each in dis.get_instructions(code)]
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return is_bare or any(name.endswith("EXC_MATCH") for name in names)


def check_handlers(callers: Iterable[CodeType]) -> None:
    """``callers`` were running when a step was traced. The graph has no ``except``."""
    # A module's own only cleans up after its hooks.
    if code := next(filter(_catches, set(callers) - {Module._call_impl.__code__}), None):
        raise UntraceableError(f"catches exceptions in {code.co_name}")


def _is_restored(variable: Any, effects: Any) -> bool:
    """Whether its attributes end as they began, as those of a context variable do."""
    if not isinstance(variable.mutation_type, AttributeMutationExisting):
        return False
    owner, stores = getattr(variable, "value", None), effects.store_attr_mutations.get(variable, {})
    return (
        bool(stores)
        and not isinstance(owner, Collection)
        and all(
            each.is_python_constant() and each.as_python_constant() is getattr(owner, name, ...)
            for name, each in stores.items()
        )
    )


def _is_function(module: Module) -> bool:
    """The package ``kernels`` wraps a function in a module, so that it can replace it."""
    return getattr(type(module).forward, "__module__", "").startswith("kernels.")


def check_python_state(output: Any, modules: Collection[Module], may_assign: bool) -> None:
    """A checkpoint runs the graph again without its guards, so that must not change Python's state.

    Dynamo also mistakes generators of random numbers, bounded queues and cached functions.
    """
    if output.random_calls:
        raise UntraceableError("draws a random number in Python")
    effects, known = output.side_effects, set(map(id, modules))
    for address, variable in effects.id_to_variable.items():
        is_old = isinstance(
            variable.mutation_type, AttributeMutationExisting | ValueMutationExisting
        )
        if is_old and effects.is_modified(variable) and not _is_restored(variable, effects):
            name = variable.source.name if variable.source else "its state"
            if not (name.endswith(".noted") or (may_assign and address in known)):
                raise UntraceableError(f"changes {name.rpartition('.')[2]}")
    for guard in output.guards:
        is_library = guard.name.removeprefix("G['__import_").startswith(_LIBRARIES)
        if ".__wrapped__" in guard.name and not is_library:
            raise UntraceableError("calls a cached function")
    # Nothing would look for their hooks. One that the call builds has none.
    others = (x for x in effects.keepalive if isinstance(x, Module))
    strangers = {id(x) for x in others if not _is_function(x)} - known
    if any(strangers.intersection(modules_around(node)) for node in output.graph.nodes):
        raise UntraceableError("calls a module that is not inside it")
