"""Which expressions the backend takes for an activation, on traced graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from tests.helpers.lowering import lower, padded
from tests.helpers.support import ACTIVATIONS, INF, NAN

ROOT_HALF = math.sqrt(0.5)
HUGGING_FACE = {
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu2": "relu2",
}
SPELLINGS = {
    **{name: (function, name) for name, function in ACTIVATIONS.items()},
    **{name: (ACT2FN[name], ours) for name, ours in HUGGING_FACE.items()},
    "x sigmoid": (lambda y: y * y.sigmoid(), "silu"),
    "sigmoid x": (lambda y: y.sigmoid() * y, "silu"),
    "reciprocal": (lambda y: y * (1 / ((-y).exp() + 1)), "silu"),
    "gate first": (lambda y: ((y * ROOT_HALF).erf() + 1) / 2 * y, "gelu"),
    "distributed": (lambda y: y / 2 + y / 2 * (y * ROOT_HALF).erf(), "gelu"),
}
# Each differs from the activation that it resembles at some of PRODUCTS.
LOOKALIKES = {
    "soft cap": lambda y: F.silu(30000 * (y / 30000).tanh()),
    "nearly quick gelu": lambda y: y * (1.7 * y).sigmoid(),
    "steep gate": lambda y: y * (100 * y).sigmoid(),
    "small extra term": lambda y: F.silu(y) + 1e-12 * y**3,
    "short constant": lambda y: y / 2 * (1 + (y * 0.7071).erf()),
    "gate that never closes": lambda y: y / 2 * (1.0000002 + (y * ROOT_HALF).erf()),
    "difference": lambda y: F.silu(y) + (y * y - y * y),
    "quotient": lambda y: F.silu(y) * (y / y),
    "square over itself": lambda y: y * y / y * y.sigmoid(),
    "exponentials": lambda y: F.silu(y) * (y.exp() * (-y).exp()),
    "exponential above": lambda y: y * y.exp() / (1 + y.exp()),
    "times zero": lambda y: F.silu(y) + 0 * y.exp(),
    "offset": lambda y: (y + 1e6 - 1e6) * y.sigmoid(),
    "huge, then tiny": lambda y: y * (y * 1e38 * 1e-38).sigmoid(),
    "tiny, then huge": lambda y: y * (y * 1e-30 * 1e-30 * 1e30 * 1e30).sigmoid(),
    "doubled, then halved": lambda y: y * (2 * y.sigmoid()) / 2,
    "halved last": lambda y: y * (1 + (y * ROOT_HALF).erf()) / 2,
    "weighted sum": lambda y: y / torch.add(y.neg().exp(), 1, alpha=2),
    "floor division": lambda y: torch.div(y, 1 + y.neg().exp(), rounding_mode="floor"),
    "narrow gate": lambda y: y * y.sigmoid().bfloat16().float(),
    "narrow factor": lambda y: y.half().float() * y.sigmoid(),
    "long chain": lambda y: y * math.prod([y.tanh()] * 200),
}
PRODUCTS = [0, 1e-3, 0.7, 1, 2.3, 5, 11, 100, 1e5, 1e20, 3e38, INF, NAN]


def products(device, dtype=torch.float32):
    """Operands whose product is PRODUCTS with both signs."""
    x = padded(torch.tensor(PRODUCTS, device=device).to(dtype))
    return x, padded(x.new_tensor([1, -1])).T


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, dtype, name):
    function, activation = SPELLINGS[name]
    x, w = torch.randn(9, 8, device=device).to(dtype), torch.eye(8, device=device).to(dtype)
    lowered, folded = lower(lambda x, w: function(x @ w), [x, w])
    assert folded == [f"[{activation}]"]
    torch.testing.assert_close(lowered(x, w), function(x.double()).to(dtype))


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_agree_at_extreme_products(device, name):
    function, activation = SPELLINGS[name]
    x, w = products(device)
    lowered, folded = lower(lambda x, w: function(x @ w), [x, w])
    assert folded == [f"[{activation}]"]
    torch.testing.assert_close(lowered(x, w), function((x @ w).double()).float(), equal_nan=True)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_values(device, name):
    def function(x, w):
        return LOOKALIKES[name](x @ w)

    inputs = products(device)
    lowered, folded = lower(function, inputs)
    assert folded in (["[]"], ["[alpha]"])
    torch.testing.assert_close(lowered(*inputs), function(*inputs), equal_nan=True)


@pytest.mark.parametrize(
    ("constant", "dtype", "expected"),
    [
        (0.7071068, torch.float32, "[gelu]"),
        (0.7071068, torch.float64, "[]"),
        (1 / math.sqrt(2), torch.float64, "[gelu]"),
    ],
)
def test_constants_must_be_as_precise_as_the_arithmetic(device, constant, dtype, expected):
    def function(x, w):
        return (y := x @ w) / 2 * (1 + (y * constant).erf())

    x, w = torch.randn(9, 8, device=device).to(dtype), torch.eye(8, device=device).to(dtype)
    lowered, folded = lower(function, [x, w])
    assert folded == [expected]
    bound = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(lowered(x, w), function(x, w), rtol=bound, atol=bound)


def test_a_gate_in_fp32_beside_a_16_bit_product(device):
    def function(x, w):
        return (y := x @ w) * y.float().sigmoid().to(y.dtype)

    inputs = products(device, torch.bfloat16)
    lowered, folded = lower(function, inputs)
    assert folded == ["[silu]"]
    torch.testing.assert_close(lowered(*inputs), function(*inputs), equal_nan=True)
