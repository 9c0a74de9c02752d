"""What recompiles, what is counted as work, and what TorchScript refuses."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx


@pytest.mark.parametrize("factor", ["alpha", "beta"])
@pytest.mark.parametrize(("kind", "graphs"), [(float, 3), (torch.tensor, 1)])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_new_number_recompiles_and_a_new_tensor_does_not(factor, kind, graphs):
    def function(x, value):
        return tx.gemm(x, x, x, **{factor: value})

    counter, x = CompileCounter(), torch.randn(4, 4)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for value in map(kind, (2.0, 3.0, 5.0)):
        torch.testing.assert_close(compiled(x, value), function(x, value))
    assert counter.frame_count == graphs


def test_every_form_of_product_counts_2mnk(device):
    a, b = torch.ones(2, 3, 5, device=device), torch.ones(5, 7, device=device)
    for product in (
        lambda: tx.gemm(a, b.expand(2, 5, 7)),
        lambda: tx.gemm(a, b, out=a.new_empty(2, 3, 7)),
        lambda: tx.gemm(a.clone().requires_grad_(), b, activation="gelu"),
    ):
        with FlopCounterMode(display=False) as counter:
            product()
        assert counter.get_total_flops() == 2 * (2 * 3) * 7 * 5


@pytest.mark.parametrize(
    "scripted", [tx.nn.Linear(2, 2), tx.compat.segment_csr], ids=["nn", "compat"]
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_torchscript_raises(scripted):
    # It leaves a type of the same name behind.
    torch.jit.trace(tx.nn.Linear(2, 2), torch.ones(2))
    with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(scripted)
