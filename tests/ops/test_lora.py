"""linear, the MLP and experts with adapters. The tests of all blocks have them too."""

import itertools
import re

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torch_ext as tx
from tests.helpers.block_calls import BIASES, assert_same_bits
from tests.helpers.lora_calls import Lora, LoraMlp, LoraMoe, term
from tests.helpers.moe_calls import EXPERT_BIASES
from tests.helpers.support import ACTIVATIONS, FLOATS, HALVES, count_our_products, kernel_names
from torch_ext._ops.plan import Plan, forced

BOTH = ("bias", "residual")
SIZES = [
    (2, 150, 136, 200, 16),
    (300, 51, 75, 1),
    (300, 64, 128, 70),
    (1, 1024, 264, 8),
    (40, 4096, 64, 4),
    (72, 24, 5),
    (0, 16, 24, 4),
    (9, 0, 24, 4),
    (9, 16, 0, 4),
    (9, 16, 24, 0),
]
OPTIONS = [
    {},
    {"activation": "gelu"},
    {"out_dtype": torch.float32},
    {"out_dtype": torch.float32, "activation": "silu"},
    {"alpha": 0.5, "beta": -2.0},
    {"split_k": 2, "activation": "relu2"},
]
RANKS = [
    {"up": 8, "gate": 8, "down": 8},
    {"up": 3, "gate": 70, "down": 1},
    {"up": 16},
    {"gate": 4},
    {"down": 12},
]


def with_zeros(call):
    """The call's b are zeros, and these are its arguments without adapters."""
    arguments = call.tensors | call.options
    for name, x in call.tensors.items():
        if name == "b" or name.startswith("lora_b"):
            x.zero_()
    return {k: x for k, x in arguments.items() if not re.fullmatch("a|b|scale|lora_.*", k)}


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"aligned": False}], ids=str)
def test_against_fp64(gemm_device, size, dtype, layout):
    Lora(size, dtype, gemm_device, BOTH, layout=layout).check()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("size", SIZES[:5], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_options_with_fp32_adapters(gemm_device, size, dtype, options):
    outcome = Lora(size, dtype, gemm_device, BOTH, torch.float32, **options).check()
    assert outcome["a"].dtype == outcome["b"].dtype == torch.float32


def test_factors_on_the_device_learn_too(device):
    call = Lora((30, 16, 24, 4), torch.float64, device, BOTH)
    call.tensors |= {name: torch.tensor(1.5, device=device).double() for name in ("alpha", "beta")}
    call.trained = list(call.tensors)
    call.check()


@pytest.mark.parametrize("activation", [None, "relu"])
def test_small_integers_are_exact(gemm_device, activation):
    call = Lora(
        (300, 72, 136, 9), torch.float16, gemm_device, BOTH, scale=2.0, activation=activation
    )
    for x in (*call.tensors.values(), call.upstream):
        x.copy_(torch.randint_like(x, -1, 2) * (torch.rand_like(x) < 0.4))
    assert_same_bits(call.outcome(), {name: x.half() for name, x in call.exact().items()})


def test_any_tensors_may_be_frozen(device):
    call = Lora((30, 16, 24, 4), torch.float32, device, BOTH, activation="gelu")
    everything = call.check()
    for count in (1, 2):
        for trained in itertools.combinations(call.tensors, count):
            call.trained = trained
            assert_same_bits(call.outcome(), {x: everything[x] for x in ("result", *call.trained)})


@pytest.mark.parametrize("trained", [("b",), ("input", "b"), ("a",)], ids=str)
def test_second_derivatives_of_what_was_not_saved(device, trained):
    call = Lora((5, 3, 7, 2), torch.float64, device, BOTH, activation="silu")
    call.trained = trained
    assert gradgradcheck(*call.positional(), fast_mode=True)


@pytest.mark.parametrize("frozen", [("weight",), ("weight", "a")], ids=str)
def test_a_frozen_a_needs_no_input(device, frozen):
    call, shapes = Lora((30, 16, 24, 4), torch.float32, device), []
    call.trained = [name for name in call.tensors if name not in frozen]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        call.check()
    assert ((30, 16) in shapes[:5]) == ("a" not in frozen)


@pytest.mark.parametrize(
    "options", [*OPTIONS, {"activation": "relu"}, {"precision": "fp8"}], ids=str
)
@pytest.mark.parametrize("size", [*SIZES[:5], (1100, 2048, 2048, 16)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_b_of_zeros_changes_no_bit(gemm_device, size, dtype, options):
    if gemm_device == "cpu" and size[0] > 1000:
        pytest.skip("only a GPU has plans that depend on such sizes")
    call = Lora(size, dtype, gemm_device, BOTH, torch.float32, **options)
    call.tensors = {name: x.contiguous() for name, x in call.tensors.items()}
    expected = tx.linear(**with_zeros(call))
    assert_same_bits(call.outcome()["result"], expected)
    assert_same_bits(call.ours(**call.tensors, **call.options), expected)


@pytest.mark.parametrize("name", ["input", "residual"])
def test_zeros_change_no_bit_where_rows_do_not_merge(gemm_device, name):
    call = Lora((2, 100, 4096, 256, 8), torch.bfloat16, gemm_device, BOTH)
    call.tensors = {key: x if key == name else x.contiguous() for key, x in call.tensors.items()}
    expected = tx.linear(**with_zeros(call))
    assert_same_bits(call.outcome()["result"], expected)


def test_with_split_k_a_row_does_not_depend_on_its_batch(gemm_device):
    call = Lora((300, 512, 72, 16), torch.bfloat16, gemm_device, split_k=2)
    whole = call.ours(**call.tensors, **call.options)
    call.tensors["input"] = call.tensors["input"][7:9]
    assert_same_bits(call.ours(**call.tensors, **call.options), whole[7:9])


@pytest.mark.parametrize(
    "options", [{}, {"pingpong": True}, {"split_k": 2}, {"stream_k": True}], ids=str
)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_under_a_plan(hopper, options, activation):
    call = Lora((300, 1024, 264, 24), torch.bfloat16, hopper, BOTH, activation=activation)
    call.check_under(Plan(64, 128, **options))
    with forced(Plan(64, 128, **options)):
        expected = tx.linear(**with_zeros(call))
        assert_same_bits(call.outcome()["result"], expected)


def test_the_adapter_is_a_step_of_its_layer(hopper):
    call = Lora((4096, 512, 1024, 16), torch.bfloat16, hopper, BOTH, activation="gelu")
    call.trained = ["input", "a", "b"]
    with forced(Plan(64, 128)):
        names = kernel_names(call.outcome)
    # The thin product and the layer. Then the gradients of a and the input, and one pass for the
    # two products that read the result's gradient.
    assert count_our_products(names) == 2 + 2
    assert sum("thin_gradients" in name for name in names) == 1


def test_flops(device):
    call = Lora((30, 16, 24, 8), torch.float32, device)
    assert call.flops() == 3 * 2 * 30 * (16 * 24 + 8 * (16 + 24))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b: (a, b), TypeError, r"lora to be \(a, b, scale\).*got \(Tensor, Tensor\)"),
        (lambda a, b: a, TypeError, "got Tensor"),
        (lambda a, b: (a, b, a[0, 0]), TypeError, "two tensors and a number"),
        (lambda a, b: (a.T, b, 1), RuntimeError, r"lora's a of shape \[rank, 16\], got \[16, 4\]"),
        (lambda a, b: (a, b.T, 1), RuntimeError, r"lora's b of shape \[24, 4\], got \[4, 24\]"),
        (lambda a, b: (a, b.half(), 1), RuntimeError, "lora's b to be torch.float32 or the oper"),
        (lambda a, b: (a.to("meta"), b, 1), RuntimeError, "lora's a"),
    ],
)
def test_bad_input(device, change, error, message):
    x = Lora((30, 16, 24, 4), torch.bfloat16, device).tensors
    with pytest.raises(error, match=f"linear: expected .*{message}"):
        tx.linear(x["input"], x["weight"], lora=change(x["a"], x["b"]))


@pytest.mark.parametrize("ranks", RANKS, ids=str)
@pytest.mark.parametrize(
    "size", [(2, 150, 136, 256, 136), (70, 51, 75, 27), (1, 64, 128, 64), (0, 8, 16, 8)], ids=str
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_mlp_against_fp64(gemm_device, size, dtype, ranks):
    call = LoraMlp(size, dtype, gemm_device, ("gate", *BIASES, "residual"))
    outcome = call.adapted(ranks, torch.float32).check()
    with torch.no_grad():
        assert_same_bits(call.ours(**call.tensors, **call.options), outcome["result"])


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS.keys() - {"relu"}))
def test_an_mlp_without_a_gate(gemm_device, activation):
    call = LoraMlp((300, 64, 136, 40), torch.bfloat16, gemm_device, ("up_bias",), activation)
    call.adapted({"up": 8, "down": 4}).check()


@pytest.mark.parametrize("ranks", RANKS, ids=str)
@pytest.mark.parametrize(
    "plan",
    [
        Plan(64, 128, pingpong=True),
        Plan(128, 128, pingpong=True),
        Plan(128, 192, pingpong=True, cluster_rows=2),
    ],
    ids=str,
)
def test_an_mlp_in_the_fused_kernel(hopper, ranks, plan):
    call = LoraMlp((300, 136, 256, 136), torch.bfloat16, hopper).adapted(ranks)
    call.check_under(plan)
    with forced(plan):
        expected = tx.mlp(**with_zeros(call))
        assert_same_bits(call.outcome()["result"], expected)


@pytest.mark.parametrize(
    "size", [(300, 136, 256, 136), (8, 2048, 512, 2048), (70, 51, 75, 27)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_zeros_change_no_bit_of_an_mlp(gemm_device, size, dtype):
    call = LoraMlp(size, dtype, gemm_device, ("gate", *BIASES, "residual")).adapted(RANKS[1])
    expected = tx.mlp(**with_zeros(call))
    assert_same_bits(call.outcome()["result"], expected)


def test_any_tensors_of_an_mlp_may_be_frozen(device):
    call = LoraMlp((30, 16, 24, 16), torch.float64, device, ("gate", *BIASES)).adapted(RANKS[1])
    for name in call.tensors:
        call.trained = [name]
        call.check()


def seeded(function):
    return lambda *args, **kwargs: torch.manual_seed(5) and function(*args, **kwargs)


@pytest.mark.parametrize("ranks", RANKS, ids=str)
def test_dropout_in_an_mlp(gemm_device, ranks):
    call = LoraMlp((2, 50, 24, 40, 24), torch.float64, gemm_device).adapted(ranks, dropout=0.25)
    call.ours, call.stock = seeded(call.ours), seeded(call.stock)
    call.check()
    assert gradcheck(*call.positional(), fast_mode=True)
    assert gradgradcheck(*call.positional(), fast_mode=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_dropout_in_16_bits(gemm_device, dtype, monkeypatch):
    call = LoraMlp((300, 64, 128, 64), dtype, gemm_device).adapted(RANKS[0], dropout=0.5)
    draw = torch.native_dropout
    monkeypatch.setattr(torch, "native_dropout", lambda x, *rest: draw(x.to(dtype), *rest))
    call.ours, call.stock = seeded(call.ours), seeded(call.stock)
    call.check()


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_projections_with_a_mask_for_each(gemm_device, joins, dropout):
    calls = [
        Lora((3, 50, 40, n, r), torch.float64, gemm_device) for n, r in [(72, 4), (8, 0), (24, 9)]
    ]
    x, layers = calls[0].leaves()["input"], [each.leaves() for each in calls]
    options = {f"weight{i}": each["weight"] for i, each in enumerate(layers)}
    options |= {f"lora_{name}{i}": layers[i][name] for i in (0, 2) for name in "ab"}
    leaves = [x, *options.values()]
    options |= {f"lora_dropout{i}": dropout for i in (0, 2)} | {f"bias{i}": None for i in range(3)}

    def stock():
        return [
            x @ y["weight"].T + term(x, y["a"], y["b"], 1, dropout * (len(y["a"]) > 0))
            for y in layers
        ]

    def outcome(function):
        results = seeded(function)()
        return *results, *torch.autograd.grad(results, leaves, [each.upstream for each in calls])

    ours = outcome(lambda: torch.ops.torch_ext._projections(x, joins=joins, **options))
    torch.testing.assert_close(ours, outcome(stock))


@pytest.mark.parametrize("ranks", [(8, 8), (2, 17), (4, None), (None, 4)], ids=str)
@pytest.mark.parametrize(
    "size",
    [(2, 150, 3, 5, 48, 64), (70, 2, 5, 27, 75), (1, 4, 9, 48, 64), (0, 2, 3, 8, 8)],
    ids=str,
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_experts_against_fp64(gemm_device, size, dtype, ranks):
    call = LoraMoe(size, dtype, gemm_device, EXPERT_BIASES).with_foreign_slots().adapted(*ranks)
    outcome = call.check()
    with torch.no_grad():
        assert_same_bits(call.ours(**call.tensors, **call.options), outcome["result"])
    expected = tx.moe(**with_zeros(call))
    assert_same_bits(call.outcome()["result"], expected)


@pytest.mark.parametrize(
    "trained", [["lora_b0"], ["lora_a1", "expert_weights"], ["up", "lora_a0"]], ids=str
)
def test_any_tensors_of_experts_may_learn(device, trained):
    call = LoraMoe((30, 2, 4, 16, 24), torch.float64, device).adapted(3, 5)
    call.options |= {"interleaved": True, "limit": 2.0}
    call.trained = trained
    call.check()


def test_experts_may_share_one_weight_beside_adapters_of_their_own(gemm_device):
    call = LoraMoe((300, 2, 4, 64, 64), torch.bfloat16, gemm_device).adapted(8, 8)
    for name in "up", "down":
        call.tensors[name] = call.tensors[name][:1].expand(4, -1, -1)
    call.check()


def test_flops_of_experts(device):
    call = LoraMoe((30, 2, 4, 16, 24), torch.float32, device).adapted(8, 8)
    weights, adapters = 16 * 48 + 24 * 16, 8 * (16 + 48) + 8 * (24 + 16)
    assert call.flops() == 2 * 30 * 2 * (2 * weights + 3 * adapters)
