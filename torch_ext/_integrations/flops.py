"""Lets FlopCounterMode count the products that we run. It passes shapes for the tensors."""

from torch.utils.flop_counter import register_flop_formula

from torch_ext._ops.catalogue import OPERATORS

for _operator in OPERATORS:
    if not _operator.is_composite:
        register_flop_formula(_operator.op.overloadpacket)(_operator.flops)
