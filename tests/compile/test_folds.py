"""What the backend folds into a product, and that values hold, on traced graphs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import torch_ext as tx
from tests.helpers.lowering import compare, lower, padded
from tests.helpers.support import ACTIVATIONS, FLOATS, INF, NAN
from torch_ext._ops.plan import forced

SHAPES = [(2, 9, 24), (32, 24), (32,), (2, 9, 32), ()]
# Of a function like F.linear, and x, w, a bias, a residual and a scalar of SHAPES.
AFTER_LINEAR = {
    "plain": (lambda f, x, w, bias, r, s: f(x, w), "[]"),
    "number": (lambda f, x, w, bias, r, s: f(x, w) / 8, "[alpha]"),
    "residual": (lambda f, x, w, bias, r, s: r + 0.5 * f(x, w), "[alpha, c]"),
    "scaled residual": (lambda f, x, w, bias, r, s: f(x, w) + 3 * r, "[c, beta]"),
    "gate": (lambda f, x, w, bias, r, s: r + s * f(x, w), "[alpha, c]"),
    "gated residual": (lambda f, x, w, bias, r, s: f(x, w) + s * r, "[c, beta]"),
    "subtraction": (lambda f, x, w, bias, r, s: f(x, w, bias) - r, "[bias, c, beta]"),
    "cast": (lambda f, x, w, bias, r, s: f(x, w).float(), "[cast]"),
    "late bias": (lambda f, x, w, bias, r, s: (f(x, w) + bias).relu(), "[bias, relu]"),
    "bias before a norm": (
        lambda f, x, w, bias, r, s: F.layer_norm(f(x, w) * 2 + bias, [32]),
        "[alpha, bias]",
    ),
    **{
        name: (lambda f, x, w, bias, r, s, g=g: g(f(x, w, bias)), f"[bias, {name}]")
        for name, g in ACTIVATIONS.items()
    },
    # These must stay with Inductor.
    "computed residual": (lambda f, x, w, bias, r, s: f(x, w) + r.sin(), "[]"),
    "product subtracted": (lambda f, x, w, bias, r, s: r - f(x, w), "[]"),
    "scale after bias": (lambda f, x, w, bias, r, s: f(x, w, bias) * 2, "[bias]"),
    "residual after activation": (lambda f, x, w, bias, r, s: F.gelu(f(x, w)) + r, "[]"),
    "residual before a norm": (lambda f, x, w, bias, r, s: F.layer_norm(f(x, w) + r, [32]), "[]"),
    "cast before a softmax": (lambda f, x, w, bias, r, s: f(x, w).float().softmax(-1), "[]"),
    "read twice": (lambda f, x, w, bias, r, s: (y := f(x, w)) + r + y.sum(), "[]"),
}
PRODUCTS = {
    "addmm": (lambda x, w, bias, r, s: r[0].addmm(x[0], w.T, alpha=2, beta=3), "[alpha, c, beta]"),
    "baddbmm": (lambda x, w, bias, r, s: r[..., :9].baddbmm(x, x.mT), "[c]"),
    "bmm": (lambda x, w, bias, r, s: x @ x.mT * 0.5, "[alpha]"),
    # A call of our operator keeps what it carries.
    "alpha": (lambda x, w, bias, r, s: tx.linear(x, w, alpha=2) * 3, "[alpha]"),
    "tensor alpha": (lambda x, w, bias, r, s: tx.linear(x, w, alpha=s) + r, "[alpha, c]"),
    "tensor alpha, scaled": (lambda x, w, bias, r, s: tx.linear(x, w, alpha=s) * 3, "[alpha]"),
    "beta without c": (lambda x, w, bias, r, s: tx.linear(x, w, beta=s) + r, "[c]"),
    "c and beta": (
        lambda x, w, bias, r, s: (tx.linear(x, w, residual=r, beta=s) + bias).relu(),
        "[bias, c, beta, relu]",
    ),
    "second c": (lambda x, w, bias, r, s: tx.linear(x, w, residual=r) + r, "[c]"),
    "second bias": (lambda x, w, bias, r, s: tx.linear(x, w, bias) + bias, "[bias, c]"),
    "activation": (lambda x, w, bias, r, s: tx.linear(x, w, activation="silu") + bias, "[silu]"),
    "second activation": (
        lambda x, w, bias, r, s: tx.linear(x, w, activation="silu").relu(),
        "[silu]",
    ),
    "out_dtype": (
        lambda x, w, bias, r, s: F.gelu(tx.linear(x, w, out_dtype=torch.float32)),
        "[gelu, cast]",
    ),
}


def random_inputs(device, shapes=SHAPES, dtype=torch.float16):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


@pytest.mark.parametrize("linear", [F.linear, tx.linear], ids=["stock", "ours"])
@pytest.mark.parametrize("name", AFTER_LINEAR)
def test_what_follows_a_linear_layer(device, linear, name):
    formula, expected = AFTER_LINEAR[name]
    inputs = random_inputs(device)
    lowered, folded = lower(lambda *args: formula(linear, *args), inputs)
    assert folded == [expected]
    compare(lambda *args: formula(F.linear, *args), inputs, lowered, tolerance=2e-3)


@pytest.mark.parametrize("name", PRODUCTS)
def test_other_products(device, name):
    formula, expected = PRODUCTS[name]
    inputs = random_inputs(device)
    lowered, folded = lower(formula, inputs)
    assert folded == [expected]
    compare(formula, inputs, lowered, tolerance=2e-3)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64])
def test_only_the_four_floating_types_are_lowered(device, dtype):
    inputs = [torch.randint(-2, 3, (9, 9), device=device).to(dtype)] * 2
    lowered, folded = lower(torch.mm, inputs)
    assert folded == ["[]" if dtype in FLOATS else None]
    assert torch.equal(lowered(*inputs), torch.mm(*inputs))


def test_a_reshaped_residual_beside_a_broadcast_operand(device):
    def function(a, b, r):
        return tx.gemm(a, b).view(r.shape) + r

    inputs = random_inputs(device, [(5, 7), (3, 7, 4), (15, 4)], torch.float32)
    lowered, folded = lower(function, inputs, "symbolic")
    assert folded == ["[c]"]
    compare(function, random_inputs(device, [(6, 7), (2, 7, 4), (12, 4)], torch.float32), lowered)


def special_inputs(device, dtype):
    """x, w and r, such that x @ w and r hold each pair of special values."""
    values = torch.tensor([0, 1e-30, -0.5, INF, -INF, NAN], dtype=dtype, device=device)
    return padded(values), padded(torch.ones_like(values)).T, values.repeat(6, 1)


SCALINGS = {
    "multiply": lambda x, w, r, k: x @ w * k,
    "divide": lambda x, w, r, k: x @ w / k,
    "scale the residual": lambda x, w, r, k: x @ w + r * k,
    "weighted sum": lambda x, w, r, k: torch.add(x @ w, r, alpha=k),
    "weighted difference": lambda x, w, r, k: torch.sub(x @ w, r, alpha=k),
    "alpha": lambda x, w, r, k: torch.addmm(r, x, w, alpha=k),
    "beta": lambda x, w, r, k: torch.addmm(r, x, w, beta=k),
}
# ATen refuses these for a keyword in fp32.
BEYOND_FP32 = [1e39, 1e300]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SCALINGS)
def test_special_factors_keep_special_values(device, dtype, name):
    inputs = special_inputs(device, dtype)
    factors = [0, 1e-320, 1e-50, 1e-40, 0.25, 3e38, INF, -INF, NAN]
    for k in factors + BEYOND_FP32 * (name in ("multiply", "divide", "scale the residual")):

        def function(*args, k=k):
            return SCALINGS[name](*args, k)

        got, wanted = lower(function, inputs)[0](*inputs), function(*inputs)
        torch.testing.assert_close(
            got, wanted, rtol=1e-6, atol=0, equal_nan=True, msg=lambda text, k=k: f"{k}: {text}"
        )


@pytest.mark.parametrize(
    ("dtype", "divisor", "expected"),
    [
        (torch.float16, 1e30, "[alpha]"),
        (torch.float32, 1e-50, "[]"),
        (torch.float32, 3e38, "[]"),
        (torch.float64, 1e-50, "[alpha]"),
    ],
)
def test_a_factor_must_be_normal_in_the_kernels_arithmetic(dtype, divisor, expected):
    assert lower(lambda x: x @ x / divisor, [torch.ones(4, 4, dtype=dtype)])[1] == [expected]


@pytest.mark.parametrize("name", ["multiply", "scale the residual"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_tensor_factor_of_zero_keeps_nan(device, name, dtype):
    inputs = [*special_inputs(device, dtype), torch.zeros((), dtype=dtype, device=device)]
    lowered, folded = lower(SCALINGS[name], inputs)
    assert folded in (["[alpha]"], ["[c, beta]"])
    torch.testing.assert_close(lowered(*inputs), SCALINGS[name](*inputs), equal_nan=True)


def test_our_own_tensor_factor_of_zero_still_leaves_nan_out(device):
    x, w, r = special_inputs(device, torch.float32)
    inputs = [x, w, r[0], r.new_zeros(())]
    lowered, folded = lower(lambda x, w, bias, s: tx.gemm(x, w, alpha=s) + bias, inputs)
    assert folded == ["[alpha, bias]"]
    torch.testing.assert_close(lowered(*inputs), r, equal_nan=True)


def test_on_the_cublas_path_only_what_cublas_does_is_folded(cuda):
    inputs = random_inputs(cuda)
    with forced(cublas=True):
        assert lower(lambda *args: AFTER_LINEAR["gelu"][0](F.linear, *args), inputs)[1] == [
            "[bias]"
        ]


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.float32, lambda x: (x @ x.T).half().float() / 1024),
        (torch.float16, lambda x: tx.gemm(x, x.T, out_dtype=torch.float32).half() / 1024),
        (torch.float64, lambda x: tx.gemm(x / 7, x.T, out_dtype=torch.float32).double()),
    ],
    ids=["below the operands", "back to the operands", "out_dtype"],
)
def test_a_narrowing_cast_is_kept(device, dtype, function):
    x = padded(torch.tensor([300, 1], dtype=dtype, device=device))
    assert torch.equal(lower(function, [x])[0](x), function(x))


def test_folding_drops_the_rounding_of_the_product(device):
    x = padded(torch.full((2,), 512, dtype=torch.float16, device=device))
    assert (x @ x.T / 8).isinf().all()
    assert (lower(lambda x: x @ x.T / 8, [x])[0](x) == 512 * 512 / 8).all()


@pytest.mark.parametrize("emulates", [False, True])
def test_emulate_precision_casts_keeps_the_roundings(device, emulates):
    def function(x, bias):
        return torch.addmm(bias.half(), x, -x.T) * 4, x @ x.T / 8

    x = padded(torch.full((2,), 256, dtype=torch.float16, device=device))
    bias = torch.full((2,), 8e4, device=device)
    with config.patch(emulate_precision_casts=emulates):
        lowered, folded = lower(function, [x, bias])
    assert folded == ["[bias]", "[]" if emulates else "[alpha]"]
    with_bias, scaled = lowered(x, bias)
    assert with_bias[0, 0] == (INF if emulates else (8e4 - 256 * 256) * 4)
    assert scaled[0, 0] == (INF if emulates else 256 * 256 / 8)


@pytest.mark.parametrize("name", ["number", "residual", "cast", "late bias", "relu", "silu"])
def test_with_split_k_a_row_keeps_its_bits(device, name):
    def function(*args):
        return AFTER_LINEAR[name][0](partial(tx.linear, split_k=2), *args)

    shapes = [(300, 1024), (32, 1024), (32,), (300, 32), ()]
    # fp32 shows the order of a sum, and fp16 a dropped rounding.
    dtype = torch.float32 if name == "relu" else torch.float16
    x, w, bias, r, s = random_inputs(device, shapes, dtype)
    results = []
    for rows in (1, 300):
        inputs = [x[:rows], w, bias, r[:rows], s]
        lowered, folded = lower(function, inputs)
        assert folded == [{"relu": "[bias, relu]", "silu": "[bias]"}.get(name, "[]")]
        results.append(lowered(*inputs))
    assert torch.equal(results[0], results[1][:1])
    if name != "silu":  # Its decomposition rounds unlike eager's kernel.
        assert torch.equal(results[1], function(*inputs))
