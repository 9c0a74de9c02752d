"""override_matmul: ATen's products on our kernel."""

import copy
import threading
import warnings

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import (
    HALVES,
    NAN,
    assert_only_view_written,
    assert_rounded,
    aten_products,
    capture,
    count_our_products,
    guarded,
    kernel_names,
    operands,
    poisoned,
    scaled_reference,
    tiny_falcon,
)
from torch_ext._ops.override import is_overridden
from torch_ext._ops.plan import forced


@pytest.fixture(autouse=True)
def _ends_switched_off():
    yield
    tx.override_matmul(False)


def is_served(function):
    return not aten_products(function)


def test_a_call_a_context_and_a_decorator():
    with warnings.catch_warnings(action="error"):
        tx.override_matmul()
    with tx.override_matmul(False):
        assert not is_overridden()
        with pytest.raises(ZeroDivisionError), tx.override_matmul():
            assert is_overridden() / 0
        assert not is_overridden()
    assert is_overridden()
    tx.override_matmul(False)
    decorated = tx.override_matmul()(is_overridden)
    assert [is_overridden(), decorated(), is_overridden()] == [False, True, False]
    with pytest.raises(TypeError, match="expected enabled to be a bool, got function"):
        tx.override_matmul(is_overridden)


@pytest.mark.parametrize("decorated", [False, True])
def test_the_blocks_of_two_threads_overlap(decorated):
    entered, left, seen = threading.Event(), threading.Event(), []

    def inside():
        entered.set()
        left.wait(60)
        seen.append(is_overridden())

    def block():
        with tx.override_matmul():
            inside()

    thread = threading.Thread(target=tx.override_matmul()(inside) if decorated else block)
    with tx.override_matmul():
        thread.start()
        entered.wait(60)
    left.set()
    thread.join()
    assert [*seen, is_overridden()] == [True, False]


def test_blocks_that_are_made_before_either_begins():
    first, second = tx.override_matmul(), tx.override_matmul()
    with first, second, first:
        assert is_overridden()
    assert not is_overridden()


def test_a_call_inside_a_block_ends_with_it():
    for outside in (True, False):
        tx.override_matmul(outside)
        with tx.override_matmul(outside):
            for enabled in (not outside, outside, not outside):
                tx.override_matmul(enabled)
                assert is_overridden() == enabled
        assert is_overridden() == outside


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("form", ["fresh", "out", "empty out", "in place"])
@pytest.mark.parametrize("addend", [None, (77,), (50, 1), "whole"])
def test_values(hopper, dtype, batch, form, addend):
    a, b = operands(50, 77, 131, dtype, hopper, "tn", batch)
    shape = (*batch, 50, 77)
    if form == "in place":
        addend = "whole"
    c = None if addend is None else guarded(shape if addend == "whole" else addend, dtype, hopper)
    factors = {} if addend in (None, (77,)) else {"alpha": 0.5, "beta": -2}
    x, y = a.double(), b.double()
    exact, magnitude = scaled_reference(x @ y, x.abs() @ y.abs(), c, **factors)
    name = [["mm", "bmm"], ["addmm", "baddbmm"]][c is not None][len(batch)]
    out = {"out": poisoned(shape, dtype, hopper), "empty out": a.new_empty(0)}.get(form)
    inputs, results = [t for t in (c, a, b) if t is not None], []

    def multiply():
        if form == "in place":
            return results.append(getattr(c, name + "_")(a, b, **factors))
        return results.append(getattr(torch, name)(*inputs, **factors, out=out))

    with tx.override_matmul():
        assert is_served(multiply)
    assert_rounded(results[0], exact, magnitude, torch.float32)
    if form in ("out", "in place"):
        assert_only_view_written(results[0])


def test_switching_off_restores_pytorchs_bits(hopper):
    a, b = operands(300, 200, 1000, torch.float32, hopper)
    stock = a @ b
    with tx.override_matmul():
        assert torch.equal(a @ b, tx.gemm(a, b))
        assert not torch.equal(a @ b, stock)
    assert torch.equal(a @ b, stock)


def test_the_rest_goes_to_pytorch(cuda):
    x = torch.randn(16, 16, device=cuda)
    calls = [
        lambda: x.double() @ x.double(),
        lambda: x.cfloat() @ x.cfloat(),
        lambda: x.cpu() @ x.cpu(),
        lambda: x[:, :0] @ x[:0],
        lambda: torch.addmm(x, x, x, alpha=0),
        lambda: torch.mm(x.half(), x.half(), torch.float32),
    ]
    expected = [call() for call in calls]
    with tx.override_matmul():
        torch.testing.assert_close([call() for call in calls], expected, rtol=0, atol=0)
        with forced(cublas=True):
            assert not is_served(lambda: x @ x)
        assert torch.addmm(torch.full_like(x, NAN), x, x, beta=0).isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x, x[:3]),
        lambda x: torch.mm(x, x.half()),
        lambda x: torch.mm(x, x.cpu()),
        lambda x: torch.mm(x[None], x),
        lambda x: torch.bmm(x[None], x.expand(2, 4, 4)),
        lambda x: torch.addmm(x[:3], x, x),
        lambda x: x[0].clone().addmm_(x, x),
        lambda x: x.new_empty(0).addmm_(x, x),
        lambda x: torch.mm(x, x, out=x.half()),
    ],
)
def test_errors_stay_pytorchs(cuda, call):
    messages = []
    for enabled in (False, True):
        with tx.override_matmul(enabled), pytest.raises(RuntimeError) as error:
            call(torch.ones(4, 4, device=cuda))
        messages.append(str(error.value).splitlines()[0])
    assert messages[0] == messages[1]


def test_other_threads_graphs_and_inductor_are_served(hopper, fresh_compiler):
    a, b = operands(300, 200, 1000, torch.float32, hopper)
    a, b, results = a.contiguous(), b.contiguous(), []
    with tx.override_matmul():
        thread = threading.Thread(target=lambda: results.append(a @ b))
        thread.start()
        thread.join()
        graph, captured = capture(lambda: a @ b)
        graph.replay()
        results += [captured, torch.compile(torch.mm)(a, b)]
    torch.testing.assert_close(results, [tx.gemm(a, b)] * 3, rtol=0, atol=0)


def encoder(device, activation="relu"):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, 0, activation, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2).to(device)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["falcon", "encoder"])
def test_models_run_every_product_on_our_kernel(hopper, name, autocast):
    model = tiny_falcon(hopper) if name == "falcon" else encoder(hopper)
    x = torch.randint(99, (2, 24)) if name == "falcon" else torch.randn(2, 24, 64)
    upstream = torch.randn(2, 24, 99 if name == "falcon" else 64, device=hopper)

    def step(model, dtype=torch.float32):
        inputs = x.to(hopper, dtype if x.is_floating_point() else None)
        with torch.autocast(hopper, torch.bfloat16, enabled=autocast):
            y = model(inputs).logits if name == "falcon" else model(inputs)
        grads = torch.autograd.grad(y, list(model.parameters()), upstream.to(y.dtype))
        return torch.cat([t.flatten().double() for t in (y, *grads)])

    exact, stock = step(copy.deepcopy(model).double(), torch.float64), step(model)
    with tx.override_matmul():
        assert is_served(lambda: step(model))
        assert count_our_products(kernel_names(lambda: step(model)))
        assert tx.nn.coverage(model, x.to(hopper)).share == 1
        assert (step(model) - exact).norm() < 2 * (stock - exact).norm()


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_encoders_inference_path(hopper, activation):
    model, x = encoder(hopper, activation).eval(), torch.randn(2, 24, 64, device=hopper)
    with torch.no_grad():
        expected = model(x)
        with tx.override_matmul():
            assert is_served(lambda: model(x))
            torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-5)
