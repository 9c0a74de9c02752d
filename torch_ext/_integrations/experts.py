"""The experts implementation ``"torch_ext"`` of Transformers."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from torch_ext._swap.experts_choice import NAME, dispatcher_of, previous_of
from torch_ext._swap.fused_experts import call_experts


def experts_forward(
    self: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    result = call_experts(self, hidden_states, top_k_index, top_k_weights)
    if result is not None:
        return result
    previous, own = previous_of(self), dispatcher_of(self).__wrapped__
    forward = own if previous == NAME else ALL_EXPERTS_FUNCTIONS.get(previous or "eager", own)
    return forward(self, hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
