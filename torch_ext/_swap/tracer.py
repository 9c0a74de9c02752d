"""Traces one call of a block with Dynamo, and rewrites its graph, which then runs as it is.

This takes the graph and its guards from Dynamo, and does not go through ``torch.compile``. So the
user's stance, limits and caches play no part, and a checkpoint can take the same graph again.
"""

import builtins
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor
from torch._dynamo import convert_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import Module, Parameter

from torch_ext._layers.unmet import PREFIX
from torch_ext._match.calls import spelling
from torch_ext._match.effects import is_plain, tensors_of
from torch_ext._match.graph import recorded, steps_from
from torch_ext._match.rewriting import fuse_converted
from torch_ext._match.steps import AUTOCAST_SWITCHES, may_change_state
from torch_ext._swap.traces import Call

# A layer with adapters has some 250. A loop over tokens would be unrolled for minutes.
_MOST_STEPS = 800
_SETTINGS: list[tuple[Any, dict[str, Any]]] = [
    # Every size is a symbol of its own from the start, and every float a constant.
    (torch._dynamo.config, {"assume_static_by_default": False, "automatic_dynamic_shapes": False}),
    (torch._dynamo.config, {"specialize_float": True, "trace_numpy": False}),
    (torch._dynamo.config, {"enable_cpp_symbolic_shape_guards": False}),
    (shape_config, {"use_duck_shape": False}),
    # One graph serves all layers, although each names its own place in a cache.
    (torch.compiler.config, {"dynamic_sources": r".*\blayer_idx$"}),
]
_IS_OURS = "torch_ext_traces"
# Dynamo's lock lets one thread trace at a time.
_ANSWER: list[Any] = [None]


class UntraceableError(Exception):
    """Its message says what stopped the tracer."""


def _output_of(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def _start(context: Any) -> None:
    output = _output_of(context)
    setattr(output, _IS_OURS, True)
    graph, create = output.graph, output.graph.create_node

    def create_node(*args: Any, **kwargs: Any) -> Node:
        if len(graph.nodes) > _MOST_STEPS:
            raise UntraceableError(f"has more than {_MOST_STEPS} steps")
        node: Node = create(*args, **kwargs)
        return node

    graph.create_node = create_node
    output.add_graph_finalizer(lambda _: delattr(graph, "create_node"))


def _entry(function: Any, module: Module, args: Any, kwargs: Any) -> Any:
    comptime(_start)
    return function(module, *args, **kwargs)


def _fuse_in_users_graph(graph: GraphModule) -> None:
    fuse_converted(graph, is_eager=False)


def _ask_for_rewrite(context: Any) -> None:
    output = _output_of(context)
    if not hasattr(output, _IS_OURS) and _fuse_in_users_graph not in output.register_finalizer_fns:
        output.add_graph_finalizer(_fuse_in_users_graph)


def rewrite_when_traced() -> None:
    """Under the user's ``torch.compile``: rewrites that graph before any backend sees it."""
    comptime(_ask_for_rewrite)


def _put_question(context: Any) -> None:
    _ask_for_rewrite(context)
    nodes = [proxy.node for proxy in context.get_local("tensors").as_proxy()]
    # Under dynamic=True, a float of a module is an input of the graph.
    for step in steps_from(nodes[0]):
        for number in map(recorded, step.all_input_nodes):
            if isinstance(number, torch.SymFloat) and number.node.hint is not None:
                guard_scalar(number)
    _ANSWER[:] = [context.get_local("question").as_python_constant()(*nodes)]


def _answer() -> Any:
    return _ANSWER[0]


torch.compiler.assume_constant_result(_answer)


def ask(question: Callable[..., Any], *tensors: Tensor) -> Any:
    """In code that Dynamo traces: ``question`` of the tensors' nodes, as a constant."""
    comptime(_put_question)
    return _answer()


class _Guards(CheckFunctionManager):
    is_stale = False

    def invalidate(self, obj_str: str) -> None:
        """An object that they know by its address has died."""
        self.is_stale = True


def _is_spare(guard: Any) -> bool:
    """Hooks and wrappers are looked for before each call, and the harmless ones come and go."""
    keywords = getattr(guard.create_fn, "keywords", {})
    return "_global_forward" in guard.name or keywords.get("attr") == "forward"


def _code_of(module: Module, name: str) -> Any:
    """What runs, whichever instance it is bound to. An instance's ``forward`` is judged apart."""
    found: Any = getattr(type(module) if name == "forward" else module, name, None)
    if type(found) is partial:
        found = found.func
    return getattr(found, "__code__", None)


def _methods_of(
    modules: Sequence[Module], traced: Sequence[CodeType]
) -> list[tuple[int, str, Any]]:
    """Those that ran. Dynamo does not notice when a method is replaced."""
    names = {code.co_name for code in traced if not code.co_name.startswith("__")} | {"forward"}
    return [
        (index, name, code)
        for index, module in enumerate(modules)
        for name in {*(x for x in names if hasattr(type(module), x)), *vars(module)}
        if (code := _code_of(module, name)) and (name == "forward" or code in traced)
    ]


def _functions_of_pytorch(traced: Sequence[CodeType]) -> list[tuple[dict[str, Any], str, Any]]:
    """Those that the code may have called. Dynamo takes for granted that no tool replaces them."""
    names = {name for code in traced for name in code.co_names}
    return [
        (namespace, name, namespace[name])
        for namespace in (vars(torch), vars(torch.nn.functional))
        for name in names
        if inspect.isroutine(namespace.get(name))
    ]


@contextmanager
def _unwrapped(modules: Sequence[Module]) -> Iterator[None]:
    """Their wrappers compute what their classes do, so other threads lose nothing meanwhile."""
    wrappers = [(each, vars(each).pop("forward")) for each in modules if "forward" in vars(each)]
    try:
        yield
    finally:
        for module, wrapper in wrappers:
            vars(module)["forward"] = wrapper


@contextmanager
def _unprofiled() -> Iterator[None]:
    """A profile would show each operator twice, since tracing calls it on fake tensors."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


def _place(frames: Any) -> str:
    inside = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)))
    own = [frame for frame in frames or () if not frame.filename.startswith(inside)]
    return f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""


def _is_usual(input: Any) -> bool:
    """Dynamo has traced through a subclass's ``__torch_function__``, which would run again."""
    return not isinstance(input, Tensor) or type(input) in (Tensor, Parameter, FakeTensor)


def _check_steps(graph: GraphModule) -> None:
    """Refuses what Dynamo's graph does not run just as Python would."""
    for node in graph.graph.nodes:
        if not all(map(is_plain, tensors_of([node]))):
            raise UntraceableError("has a weight or an input of a special type")
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise UntraceableError(f"calls {node.target.name()}")
        # The graph calls it by its name, and so would run the tool's wrapper once more.
        if inspect.isroutine(target := node.target) and target is not getattr(
            inspect.getmodule(target), target.__name__, target
        ):
            raise UntraceableError(f"calls {target.__name__}, which another tool has wrapped")
        # An exception, such as the one that ends a recomputation, would leave the mode switched.
        if node.op != "output" and (node.target in AUTOCAST_SWITCHES or may_change_state(node)):
            name = spelling(node) or getattr(node.target, "__name__", node.target)
            raise UntraceableError(f"changes a mode or other state in {name}")


class Capture:
    """The graph of a call, and the guards that tell which other calls it holds for."""

    def __init__(self, call: Call, inner: Sequence[Module]) -> None:
        # Dynamo leaves the graph and its helpers among the globals.
        names = ("__name__", "__builtins__", "comptime", "_start")
        self._globals = {name: globals()[name] for name in names}
        entry = FunctionType(_entry.__code__, self._globals)
        with ExitStack() as stack:
            stack.enter_context(convert_frame.compile_lock)
            for config, settings in _SETTINGS:
                stack.enter_context(config.patch(settings))
            stack.enter_context(_unprofiled())
            stack.enter_context(get_metrics_context())
            stack.enter_context(dynamo_timed("fullgraph_capture"))
            stack.enter_context(_unwrapped(inner))
            said = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always")
            try:
                self._capture(entry, call, inner)
            except UntraceableError:
                raise
            except Exception as error:  # Foreign code can stop Dynamo in any way.
                cause = getattr(error, "gb_type", None) or str(error).strip().partition("\n")[0]
                place = _place(getattr(error, "real_stack", None))
                raise UntraceableError(f"cannot be traced{place}: {cause}") from None
        messages = dict.fromkeys(str(each.message) for each in said)
        #: What our layers would say in each call.
        self.warnings = [each.removeprefix(PREFIX) for each in messages if each.startswith(PREFIX)]

    def _capture(self, entry: FunctionType, call: Call, inner: Sequence[Module]) -> None:
        _ANSWER[:] = [None]
        output = convert_frame.fullgraph_capture(entry, tuple(call))
        #: To the question that the code asked, if any.
        self.answer = _ANSWER[0]
        if output.backend_input is None:
            raise UntraceableError("computes nothing")
        if not all(map(_is_usual, output.backend_input.example_inputs)):
            raise UntraceableError("has a weight or an input of a special type")
        self.graph = output.backend_input.graph_module
        _check_steps(self.graph)
        self.prepare(self.graph)
        traced = output.graph_capture_output
        guards = traced.output_graph.guards.inner
        guards -= {*filter(_is_spare, guards)}
        self._guards = _Guards(entry.__code__, traced.output_graph)
        self._methods = _methods_of([call.module, *inner], traced.traced_code)
        self._functions = _functions_of_pytorch(traced.traced_code)
        self._code, self._name = traced.get_runtime_env(), output.backend_input.backend_id
        self._call = self.around(self.graph.forward)

    def prepare(self, graph: GraphModule) -> None:
        """May change the graph, and ask for further guards."""

    def holds(self, call: Call, inner: Sequence[Module]) -> bool:
        function, module, args, kwargs = call
        given = {"function": function, "module": module, "args": args, "kwargs": kwargs}
        if self._guards.is_stale or not self._guards.guard_manager.check(given):
            return False
        for namespace, name, known in self._functions:
            if namespace[name] is not known:
                return False
        modules = (module, *inner)
        return all(_code_of(modules[i], name) is code for i, name, code in self._methods)

    def around(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """The call: it fetches the graph's inputs, runs it, and repeats Python's side effects."""
        names = vars(builtins) | self._globals
        return self._code.forward_callable(self._name, graph, extra_globals=names)
