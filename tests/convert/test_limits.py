"""Where converted layers, matmul, addmm and baddbmm stay with PyTorch or differ from it."""

import copy
import pickle
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ext as tx
from tests.helpers.products import count_products
from tests.helpers.support import HALVES, NAN


def test_a_pickle_needs_the_package_unless_reverted(monkeypatch):
    subclass = nn.modules.linear.NonDynamicallyQuantizableLinear
    model, x = tx.nn.convert(nn.Sequential(nn.Linear(4, 4), subclass(4, 2))), torch.randn(4)
    converted, reverted = pickle.dumps(model), pickle.dumps(tx.nn.revert(model))
    for name in [name for name in sys.modules if name.split(".")[0] == "torch_ext"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="torch_ext"):
        pickle.loads(converted)
    assert torch.equal(pickle.loads(reverted)(x), model(x))


def test_a_layer_whose_parent_reads_its_weight_stays_with_pytorch(device):
    stock, x = nn.MultiheadAttention(8, 2, device=device), torch.randn(5, 3, 8, device=device)
    with count_products() as products:
        actual = tx.nn.convert(copy.deepcopy(stock))(x, x, x)
    assert products.count == 0
    torch.testing.assert_close(actual, stock(x, x, x), rtol=0, atol=0)


def test_integer_and_sparse_inputs_go_to_pytorch():
    layer, x = tx.nn.convert(nn.Linear(4, 3, bias=False)), torch.randint(3, (2, 4))
    for sparse in (x.float().to_sparse(), x.float().to_sparse_csr()):
        torch.testing.assert_close(layer(sparse), x.float() @ layer.weight.T)
        torch.testing.assert_close(tx.matmul(sparse, layer.weight.T), x.float() @ layer.weight.T)
    layer.weight = nn.Parameter(torch.randint(9, (3, 4)), requires_grad=False)
    assert torch.equal(layer(x), x @ layer.weight.T)


@pytest.mark.parametrize(("place", "is_ours"), [("cpu", True), ("mps", False)])
@torch.no_grad()
def test_other_devices_go_to_pytorch(place, is_ours):
    layer = tx.nn.convert(nn.Linear(4, 4, bias=False))
    with FakeTensorMode():
        x = torch.empty(4, 4, device=place)
        graph = make_fx(lambda x: torch.func.functional_call(layer, {"weight": x}, x))(x)
    assert ("torch_ext" in graph.code) == is_ours


@pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|quantize_per_tensor)")
def test_quantize_dynamic_skips_a_layer_until_it_is_reverted():
    model = tx.nn.convert(nn.Sequential(nn.Linear(8, 8)))
    quantize = torch.ao.quantization.quantize_dynamic
    assert type(quantize(model)[0]) is tx.nn.Linear
    assert type(quantize(tx.nn.revert(model))[0]) is torch.ao.nn.quantized.dynamic.Linear


def test_fx_records_pytorchs_operator():
    graph = torch.fx.symbolic_trace(tx.nn.convert(nn.Sequential(nn.Linear(8, 4)))).graph
    assert [n.target for n in graph.nodes if n.op == "call_function"] == [nn.functional.linear]


@pytest.mark.parametrize(
    ("name", "keywords", "shape"),
    [
        ("matmul", ["input", "other"], (3, 3)),
        ("addmm", ["input", "mat1", "mat2"], (3, 3)),
        ("baddbmm", ["input", "batch1", "batch2"], (2, 3, 3)),
    ],
)
def test_pytorchs_keywords_and_an_out_of_another_size(device, name, keywords, shape):
    arguments = {keyword: torch.randn(shape, device=device) for keyword in keywords}
    torch.testing.assert_close(getattr(tx, name)(**arguments), getattr(torch, name)(**arguments))
    out = torch.zeros(5, device=device)
    with pytest.raises(RuntimeError, match="expected out"):
        getattr(tx, name)(**arguments, out=out)
    assert out.tolist() == [0] * 5


@pytest.mark.parametrize(("function", "shape"), [(tx.addmm, (3, 3)), (tx.baddbmm, (2, 3, 3))])
def test_an_alpha_of_zero_leaves_nan_out(device, function, shape):
    c, nan = torch.randn(shape, device=device), torch.full(shape, NAN, device=device)
    for zero in (0, torch.zeros(1, device=device)):
        assert torch.equal(function(c, nan, nan, alpha=zero), c)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_fp32_bias_or_c_is_not_rounded(device, dtype):
    # The product cancels all but the part of the term that 16 bits would lose.
    small = 2.0**-13
    a, term = torch.ones(1, 1, device=device), torch.full((1, 1), 1 + small, device=device)
    layer = tx.nn.convert(nn.Linear(1, 1))
    layer.weight, layer.bias = nn.Parameter(-a.to(dtype)), nn.Parameter(term[0])
    results = [layer(a.to(dtype)), tx.addmm(term, a.to(dtype), -a.to(dtype))]
    with torch.autocast(device, dtype):
        results += [layer(a), tx.gemm(a, -a, term), tx.linear(a, -a, residual=term)]
    assert [(y.dtype, y.item()) for y in results] == [(dtype, small)] * 5
