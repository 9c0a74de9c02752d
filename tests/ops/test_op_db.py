"""PyTorch's own samples through our functions, against PyTorch in fp64: values and gradients."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ext as tx
from tests.helpers.support import FLOATS

FUNCTIONS = {
    "addmm": tx.addmm,
    "baddbmm": tx.baddbmm,
    "matmul": tx.matmul,
    "nn.functional.linear": tx.linear,
    "_segment_reduce": tx.compat.segment_reduce,
}


def evaluate(function, sample, widen):
    def prepare(x):
        if not x.is_floating_point():
            return x
        return (x.detach().double() if widen else x.detach()).requires_grad_()

    args, kwargs = tree_map_only(
        torch.Tensor, prepare, ((sample.input, *sample.args), sample.kwargs)
    )
    leaves = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    result = function(*args, **kwargs)
    # Exact in every type.
    upstream = (torch.arange(result.numel(), device=result.device) % 5 + 1).view(result.shape) / 4
    return result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_samples(device, name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name == name]
    samples = [(info, x) for info in infos for x in info.sample_inputs(device, dtype)]
    assert samples
    for info, sample in samples:
        actual, exact = evaluate(FUNCTIONS[name], sample, False), evaluate(info.op, sample, True)
        for got, wanted in zip(actual, exact, strict=True):
            assert got.dtype == dtype
            finite = wanted.detach().nan_to_num(0, 0, 0).abs()
            # One rounding, after a sum in at least fp32 that may cancel.
            compute = torch.finfo(torch.promote_types(dtype, torch.float32))
            slack = 32 * compute.eps * float(finite.max()) if finite.numel() else 0
            torch.testing.assert_close(
                got,
                wanted.to(dtype),
                rtol=torch.finfo(dtype).eps,
                atol=slack + torch.finfo(dtype).tiny,
                equal_nan=True,
                msg=lambda message, sample=sample: f"{sample.summary()}\n{message}",
            )
