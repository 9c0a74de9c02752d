"""Bad arguments are named, and nothing is written."""

import pytest
import torch

import torch_ext as tx

ones = torch.ones
BAD_ARGUMENTS = [
    ({"a": ones(3)}, r"expected a of shape \[\.\.\., M, K\], got \[3\]"),
    ({"b": ones(3)}, r"expected b of shape \[\.\.\., K, N\], got \[3\]"),
    ({"b": ones(5, 4)}, r"expected b of shape \[\.\.\., 3, N\] .* got \[5, 4\]"),
    ({"a": ones(2, 2, 3), "b": ones(5, 3, 4)}, r"batch dimensions .* \[2, 2, 3\] and \[5, 3, 4\]"),
    ({"a": ones(2, 3).int()}, "expected a to be float16, .* got torch.int32"),
    (
        {"b": ones(3, 4).half()},
        "expected b to have the dtype of a, torch.float32, got torch.float16",
    ),
    ({"c": ones(3, 4)}, r"expected c to broadcast to .* \[2, 4\], got \[3, 4\]"),
    ({"c": ones(1, 2, 4)}, r"expected c to broadcast to .* \[2, 4\], got \[1, 2, 4\]"),
    ({"c": ones(2, 4).double()}, "expected c to be torch.float32 .* got torch.float64"),
    ({"bias": ones(2)}, r"expected bias of shape \[4\], got \[2\]"),
    ({"bias": ones(1, 4)}, r"expected bias of shape \[4\], got \[1, 4\]"),
    ({"bias": ones(4).half()}, "expected bias to be torch.float32 .* got torch.float16"),
    ({"alpha": ones(2)}, r"expected alpha to be a number or a one-element tensor, got shape \[2\]"),
    ({"beta": ones(()).long()}, "expected beta to be float16, .* got torch.int64"),
    ({"out_dtype": torch.half}, "expected out_dtype to be torch.float32 .* got torch.float16"),
    ({"out": ones(4, 2)}, r"expected out of shape \[2, 4\], got \[4, 2\]"),
    ({"out": ones(2, 4).double()}, "expected out to be torch.float32 .* got torch.float64"),
    ({"out": ones(2, 4).half(), "out_dtype": torch.float}, "expected out to have dtype out_dtype"),
    ({"split_k": 0}, "expected split_k to be None or from 1 to 256, got 0"),
    ({"a": ones(2, 3, requires_grad=True)}, "out= does not support automatic differentiation"),
]


def arguments_on(device, changes):
    arguments = {"a": ones(2, 3), "b": ones(3, 4), "out": ones(2, 4)} | changes
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_bad_argument(device, changes, message):
    arguments = arguments_on(device, changes)
    with pytest.raises(RuntimeError, match=message):
        tx.gemm(**arguments)
    assert (arguments["out"] == 1).all()


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_meta_makes_the_same_checks(changes, message):
    with pytest.raises(RuntimeError, match=message):
        tx.gemm(**arguments_on("meta", changes))


@pytest.mark.parametrize("name", ["b", "c", "bias", "alpha", "out"])
def test_wrong_device(device, name):
    arguments = arguments_on("cpu", {"c": ones(2, 4), "bias": ones(4), "alpha": ones(())})
    arguments[name] = arguments[name].to("meta" if device == "cpu" else device)
    with pytest.raises(RuntimeError, match=f"expected {name} on the device of a, cpu, got"):
        tx.gemm(**arguments)


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("a", lambda out: out),
        ("b", lambda out: out.T),
        ("c", lambda out: out.T),
        ("c", lambda out: out[0]),
        ("c", lambda out: out._base[1:5, 3:7]),
        ("bias", lambda out: out[:, 1]),
        ("alpha", lambda out: out[3, 3]),
        ("beta", lambda out: out[1, 0]),
    ],
)
def test_out_overlapping_an_input(device, name, view):
    out = ones(8, 8, device=device)[:4, :4]
    arguments = arguments_on(device, {"a": ones(4, 4), "b": ones(4, 4)})
    with pytest.raises(RuntimeError, match=f"expected out to share no memory with {name},"):
        tx.gemm(**arguments | {name: view(out), "out": out})
    assert (out == 1).all()


@pytest.mark.parametrize("strides", [(0, 1), (2, 1)])
def test_out_overlapping_itself(device, strides):
    out = ones(8, device=device).as_strided((2, 4), strides)
    with pytest.raises(RuntimeError, match="expected out to have distinct elements"):
        tx.gemm(**arguments_on(device, {"out": out}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": ones(2, 5)}, r"expected input of shape \[\.\.\., 3\] .* got \[2, 5\]"),
        ({"input": ones(())}, r"expected input of shape \[\.\.\., 3\] .* got \[\]"),
        ({"weight": ones(1, 4, 3)}, r"expected weight of shape \[out_features, in_features\]"),
        ({"weight": ones(4, 3).half()}, "expected weight to have the dtype of input"),
        ({"residual": ones(2, 3)}, r"expected residual to broadcast to .* \[2, 4\]"),
    ],
)
def test_linear_names_its_own_arguments(changes, message):
    with pytest.raises(RuntimeError, match="linear: " + message):
        tx.linear(**{"input": ones(2, 3), "weight": ones(4, 3)} | changes)


@pytest.mark.parametrize(
    ("bias", "residual", "message"),
    [
        (ones(3, 4), None, r"expected bias to broadcast to .* \[2, 4\], got \[3, 4\]"),
        (ones(2, 4), ones(2, 4), r"expected bias of shape \[4\] beside a residual, got \[2, 4\]"),
    ],
)
def test_a_bias_that_linear_cannot_take(bias, residual, message):
    with pytest.raises(RuntimeError, match="linear: " + message):
        tx.linear(ones(2, 3), ones(4, 3), bias, residual=residual)


@pytest.mark.parametrize("module", [tx, torch.ops.torch_ext])
@pytest.mark.parametrize("name", ["gemm", "splitk_reduce"])
def test_lazily_negated_and_conjugated_tensors_beside_out(device, module, name):
    def call(x, out):
        return getattr(module, name)(*([x, x.abs()] if name == "gemm" else [x[None]]), out=out)

    z = torch.randn(4, 4, dtype=torch.complex64, device=device)
    negated, out = z.conj().imag, ones(4, 4, device=device)
    assert torch.equal(call(negated, out), call(-z.imag, torch.empty_like(out)))
    before = z.clone()
    with pytest.raises(RuntimeError, match=r"expected out to hold its values .* negated view"):
        call(out, negated)
    with pytest.raises(RuntimeError, match=r"expected out to be .* got torch\.complex64"):
        call(out, z.conj())
    assert torch.equal(z, before)


def test_a_pre_activation_needs_an_activation(device):
    x = ones(2, 2, device=device)
    with pytest.raises(RuntimeError, match="expected an activation, got None"):
        torch.ops.torch_ext._gemm_with_pre_activation(x, x, *[None] * 4, 1, 1, None, None, None)


@pytest.mark.parametrize("changes", [{"b": ones(5, 4)}, {"split_k": 0}, {"out": ones(4, 2)}])
def test_gemm_plan_makes_the_same_checks(device, changes):
    with pytest.raises(RuntimeError, match=f"expected {next(iter(changes))} "):
        tx.gemm_plan(**arguments_on(device, changes))
