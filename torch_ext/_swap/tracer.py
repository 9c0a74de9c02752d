"""Traces one call with Dynamo, for a graph that then runs as it is.

This takes the graph and its guards from Dynamo, and does not go through ``torch.compile``. So the
user's stance, limits and caches play no part, and a checkpoint can take the same graph again.
"""

import builtins
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch._dynamo import convert_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch.fx import GraphModule, Node
from torch.nn import Module
from torch.utils._sympy.functions import Mod, PythonMod

from torch_ext._layers.unmet import PREFIX
from torch_ext._match.graph import recorded
from torch_ext._ops.tracing import OUR_TRACES
from torch_ext._swap import refusals
from torch_ext._swap.guards import Guards
from torch_ext._swap.questions import ANSWER, IS_OURS, output_of
from torch_ext._swap.refusals import UntraceableError
from torch_ext._swap.structure import is_block
from torch_ext._swap.traces import Call

# A layer with adapters has some 250. A loop over tokens would be unrolled for minutes.
_MOST_STEPS = 800
_SETTINGS: list[tuple[Any, dict[str, Any]]] = [
    # Every size is a symbol of its own from the start, and every float a constant.
    (torch._dynamo.config, {"assume_static_by_default": False, "automatic_dynamic_shapes": False}),
    (torch._dynamo.config, {"specialize_float": True, "enable_cpp_symbolic_shape_guards": False}),
    (shape_config, {"use_duck_shape": False}),
    # These would change what NumPy, an assertion or a profiler's range does.
    (torch._dynamo.config, {"trace_numpy": False, "rewrite_assert_with_torch_assert": False}),
    (torch._dynamo.config, {"capture_profiler_record_function": True}),
    # One graph serves all layers, although each names its own place in a cache.
    (torch.compiler.config, {"dynamic_sources": r".*\blayer_idx$"}),
]


class _WindowsError(Exception):
    """Sizes are padded or cut into windows, over which symbolic reasoning takes minutes."""


def _has_remainder(node: Node) -> bool:
    size = recorded(node)
    return isinstance(size, torch.SymInt) and bool(size.node.expr.has(Mod, PythonMod))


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


class _Watch:
    """Looks at Dynamo's state from the start of the traced call to its end."""

    def __init__(self, call: Call, inner: Sequence[Module]) -> None:
        # A model may note its loss on itself, which no checkpoint repeats.
        self.modules, self.may_assign = [call.module, *inner], not is_block(call.module)
        self.callers: set[CodeType] = set()
        self.objects: list[Any] = []

    def start(self, output: Any) -> None:
        setattr(output, IS_OURS, True)
        graph, create = output.graph, output.graph.create_node

        def create_node(*args: Any, **kwargs: Any) -> Node:
            if len(graph.nodes) > _MOST_STEPS:
                raise UntraceableError(f"has more than {_MOST_STEPS} steps")
            node: Node = create(*args, **kwargs)
            if any(map(_has_remainder, node.all_input_nodes)):
                raise _WindowsError
            frame = output.current_tx if node.op != "placeholder" else None
            while frame is not None:
                self.callers.add(frame.f_code)
                frame = frame.parent
            return node

        graph.create_node = create_node

    def end(self, output: Any) -> None:
        del output.graph.create_node
        refusals.check_handlers(self.callers)
        refusals.check_python_state(output, self.modules, self.may_assign)
        self.objects = list(output.side_effects.keepalive)


def _start(context: Any) -> None:
    OUR_TRACES[-1].start(output_of(context))


def _end(context: Any) -> None:
    OUR_TRACES[-1].end(output_of(context))


def _entry(function: Any, module: Module, args: Any, kwargs: Any) -> Any:
    comptime(_start)
    result = function(module, *args, **kwargs)
    comptime(_end)
    return result


class Capture:
    """The graph of a call, and the guards that tell which other calls it holds for."""

    def __init__(self, call: Call, inner: Sequence[Module]) -> None:
        with ExitStack() as stack:
            stack.enter_context(convert_frame.compile_lock)
            for config, settings in _SETTINGS:
                stack.enter_context(config.patch(settings))
            stack.enter_context(_unprofiled())
            stack.enter_context(_unwrapped(inner))
            stack.callback(OUR_TRACES.clear)
            said = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always")
            try:
                self._capture_with_any_sizes(call, inner)
            except UntraceableError:
                raise
            except Exception as error:  # Foreign code can stop Dynamo in any way.
                cause = getattr(error, "gb_type", None) or str(error).strip().partition("\n")[0]
                place = _place(getattr(error, "real_stack", None))
                raise UntraceableError(f"cannot be traced{place}: {cause}") from None
        messages = dict.fromkeys(str(each.message) for each in said)
        #: What our layers would say in each call.
        self.warnings = [each.removeprefix(PREFIX) for each in messages if each.startswith(PREFIX)]

    def _capture_with_any_sizes(self, call: Call, inner: Sequence[Module]) -> None:
        try:
            self._capture(call, inner)
        except _WindowsError:
            with torch._dynamo.config.patch(assume_static_by_default=True):
                self._capture(call, inner)

    def _capture(self, call: Call, inner: Sequence[Module]) -> None:
        # Dynamo leaves the graph and its helpers among the globals.
        names = ("__name__", "__builtins__", "comptime", "_start", "_end")
        self._globals = {name: globals()[name] for name in names}
        entry = FunctionType(_entry.__code__, self._globals)
        OUR_TRACES.append(watch := _Watch(call, inner))
        ANSWER[:] = [None]
        with get_metrics_context(), dynamo_timed("fullgraph_capture"):
            output = convert_frame.fullgraph_capture(entry, tuple(call))
            if output.backend_input is None:
                raise UntraceableError("computes nothing")
            #: To the last question that the code asked, if any.
            self.answer = ANSWER[0]
            self.graph = output.backend_input.graph_module
            #: What it cost to trace.
            self.steps = len(self.graph.graph.nodes)
            refusals.check_inputs(output.backend_input.example_inputs)
            refusals.check_steps(self.graph.graph)
            self.prepare(self.graph)
            traced = output.graph_capture_output
            self.guards = Guards(entry.__code__, traced, watch.modules, watch.objects)
        self._code, self._name = traced.get_runtime_env(), output.backend_input.backend_id
        self._call = self.around(self.graph.forward)

    def prepare(self, graph: GraphModule) -> None:
        """May change the graph, and ask for further guards."""

    def around(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """The call: it fetches the graph's inputs, runs it, and builds the result."""
        names = vars(builtins) | self._globals
        return self._code.forward_callable(self._name, graph, extra_globals=names)
