"""Finds out whether the gate of Transformers' experts is ``moe``'s, by tracing it on a probe."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from torch_ext._ops.products import Activation
from torch_ext._swap import traces
from torch_ext._swap.obstacles import Obstacle, call_obstacle, global_obstacle
from torch_ext._swap.survey import inner_modules

GROUPED = "none needed: it runs on grouped_gemm"
_OWN_GATE = Obstacle("has a gate or an activation that moe lacks", GROUPED)


class Gate(NamedTuple):
    activation: Activation
    limit: float | None
    up_offset: float
    is_interleaved: bool


def _probe(experts: Any, probe: Tensor) -> Any:
    """Only Dynamo runs this, so its guards follow every change to the gate."""
    from torch_ext._match.gates import ask_for_gate
    from torch_ext._swap.questions import ask

    return ask(ask_for_gate, probe, experts._apply_gate(probe))


def _unparametrised(experts: Any) -> Any:
    """A stand-in. PEFT parametrises experts for each call, which gives them a new class."""
    if not parametrize.is_parametrized(experts):
        return experts
    bare: Any = object.__new__(parametrize.type_before_parametrizations(experts))
    inner = {name: x for name, x in experts._modules.items() if name != "parametrizations"}
    vars(bare).update(vars(experts), _modules=inner)
    return bare


@traces.never_traced
def _traced(experts: Any, probe: Tensor) -> Any:
    experts = _unparametrised(experts)
    call = traces.Call(_probe, experts, (probe,), {})
    trace = traces.choose(call, inner_modules(experts))
    if isinstance(trace, traces.Refusal):
        trace.remember()
        return _OWN_GATE if trace.obstacle.cure == traces.INNER_BLOCKS else trace.obstacle
    # Otherwise the gate keeps one of its tensors.
    return None if trace.has_results else trace.run(call)


def _in_users_graph(experts: Any, probe: Tensor) -> Any:
    for name, module in experts._modules.items():
        if obstacle := call_obstacle(module, name):
            return obstacle
    return global_obstacle() or _probe(experts, probe)


def gate_of(experts: Any, width: int, device: torch.device) -> Gate | Obstacle:
    """``width`` is that of the gate and the values together."""
    probe = torch.empty(2, width, dtype=torch.float32, device=device)
    found = (_in_users_graph if torch.compiler.is_dynamo_compiling() else _traced)(experts, probe)
    if found is None:
        return _OWN_GATE
    return found if isinstance(found, Obstacle) else Gate(*found)
