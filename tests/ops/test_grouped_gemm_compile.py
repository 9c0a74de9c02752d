"""grouped_gemm under opcheck, torch.compile, export and the tools that count FLOPs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers.groups import FORMS
from tests.helpers.support import leaves

ops = torch.ops.torch_ext
pytestmark = pytest.mark.usefixtures("fresh_compiler")
each_form = pytest.mark.parametrize("form", FORMS)


def make_inputs(form, rows, groups, device, dtype=torch.float64):
    by_rows, by_sum = [(rows, 16), (groups, 16, 24), (rows, 24)], [(16, rows), (rows, 24), (16, 24)]
    shapes = [*(by_rows if form == "rows" else by_sum), (groups, 24), (), ()]
    offsets = torch.randint(rows, (groups + 1,)).sort().values
    return leaves(shapes, device, dtype), offsets.to(device)


class Layer(torch.nn.Module):
    def forward(self, a, b, c, bias, alpha, beta, offsets):
        return tx.grouped_gemm(
            a, b, c, offsets=offsets, alpha=alpha, beta=beta, bias=bias, activation="silu"
        )


@each_form
def test_opcheck(device, form):
    tensors, offsets = make_inputs(form, 9, 3, device, torch.bfloat16)
    torch.library.opcheck(ops._grouped_gemm, (*tensors, 1.0, 1.0, torch.float32, "gelu", offsets))
    a, b, *rest = (x.detach() for x in tensors)
    out = tx.grouped_gemm(a, b, offsets=offsets)
    torch.library.opcheck(ops._grouped_gemm_out, (a, b, *rest, 1.0, 1.0, None, None, offsets, out))


@each_form
def test_one_graph_serves_all_sizes_and_groups(device, form):
    # Inductor's own kernels would only lengthen the test on the CPU.
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend=backend)
    for rows, groups in [(9, 3), (40, 7), (130, 2)]:
        tensors, offsets = make_inputs(form, rows, groups, device)
        with torch.compiler.set_stance("default" if rows == 9 else "fail_on_recompile"):
            results = [f(*tensors, offsets) for f in (compiled, Layer())]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in results))


def test_compiled_accumulation_in_place(device):
    def accumulate(a, b, total, offsets):
        tx.grouped_gemm(a, b, total, offsets=offsets, out=total)

    tensors, offsets = make_inputs("sum", 9, 3, device, torch.bfloat16)
    a, b, total = tensors[0].detach(), tensors[1].detach(), torch.randn(3, 16, 24, device=device)
    expected = tx.grouped_gemm(a, b, total, offsets=offsets, out_dtype=total.dtype)
    torch.compile(accumulate, fullgraph=True, dynamic=True)(a, b, total, offsets)
    torch.testing.assert_close(total, expected)


@each_form
def test_an_exported_program_takes_other_sizes(device, form):
    tensors, offsets = make_inputs(form, 9, 3, device, torch.float32)
    example = (*tensors, offsets)
    shapes = [[torch.export.Dim.AUTO] * x.dim() for x in example]
    program = torch.export.export(Layer(), example, dynamic_shapes=shapes)
    tensors, offsets = make_inputs(form, 40, 7, device, torch.float32)
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(each.module()(*tensors, offsets), Layer()(*tensors, offsets))


@each_form
def test_flops_are_counted(device, form):
    tensors, offsets = make_inputs(form, 9, 3, device, torch.float32)
    flops = 2 * 9 * 16 * 24
    with FlopCounterMode(display=False) as counter:
        Layer()(*tensors, offsets).sum().backward()
    assert counter.get_total_flops() == 3 * flops
    report = tx.nn.coverage(Layer(), *tensors, offsets)
    assert (report.flops, report.share) == (flops, 1)
