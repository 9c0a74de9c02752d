"""linear, mlp and moe with precision="fp8", against the recipe and against exact arithmetic."""

from functools import partial

import pytest
import torch

import torch_ext as tx
from benchmarks.steps.fp8_recipe import RoundedLinear
from tests.helpers.fp8 import E4M3, FORMULAS, arguments, both_passes, error_of, in_fp64
from tests.helpers.support import ACTIVATIONS, INF, NAN

BLOCKS = list(FORMULAS)
each_block = pytest.mark.parametrize("block", BLOCKS)
# Each operand's rounding costs up to 2.7% on normal values. A gated gradient passes four products.
EXACT_BOUND = {"linear": 0.045, "mlp": 0.09, "moe": 0.09}
# A value that was rounded to 16 bits the other way may land on the next FP8 value.
RECIPE_BOUND = {"linear": 0.006, "mlp": 0.015, "moe": 0.015}


def in_fp8(block):
    return partial(getattr(tx, block), precision="fp8")


def check(block, tensors, frozen=(), **options):
    ours = both_passes(in_fp8(block), tensors, frozen=frozen, **options)
    dtype = tensors["input"].dtype
    recipe = both_passes(
        partial(FORMULAS[block], dtype), in_fp64(tensors), frozen=frozen, **options
    )
    assert ours.keys() == recipe.keys()
    for name, wanted in recipe.items():
        assert ours[name].shape == wanted.shape, name
        assert name == "result" or ours[name].dtype == tensors[name].dtype, name
        # The kernel takes this one from the rounded gradient and the hidden values as they are.
        bound = (EXACT_BOUND if name == "expert_weights" else RECIPE_BOUND)[block]
        assert error_of(ours[name], wanted) <= bound, name
    with torch.no_grad():
        assert torch.equal(in_fp8(block)(**tensors, **options), ours["result"])
    return ours


@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes", [{}, {"tokens": (3, 100), "width": 256, "inner": 384, "biased": False}], ids=str
)
def test_follows_the_recipe(gemm_device, block, dtype, sizes):
    tensors = arguments(block, gemm_device, dtype, **sizes)
    ours = check(block, tensors)
    assert ours["result"].dtype == dtype
    exact = both_passes(partial(FORMULAS[block], None), in_fp64(tensors))
    errors = {name: float(error_of(ours[name], wanted)) for name, wanted in exact.items()}
    assert max(errors.values()) < EXACT_BOUND[block], errors
    assert errors["result"] > 0.01, "it did not run in FP8"


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["gated", "plain", "moe"])
def test_activations(device, activation, kind):
    block = "moe" if kind == "moe" else "mlp"
    tensors = arguments(block, device, tokens=(200,))
    check(
        block,
        {k: x for k, x in tensors.items() if kind != "plain" or "gate" not in k},
        activation=activation,
    )


@pytest.mark.parametrize(
    ("block", "options"), [("mlp", {}), ("moe", {}), ("moe", {"interleaved": True})], ids=str
)
@pytest.mark.parametrize("inner", [75, 256])
def test_a_clamped_gate(gemm_device, block, options, inner):
    tensors = arguments(block, gemm_device, tokens=(200,), inner=inner)
    check(block, tensors, activation="quick_gelu", limit=2.5, up_offset=1.0, **options)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_the_options_of_linear(device, activation):
    tensors = arguments("linear", device, torch.float32, tokens=(2, 70))
    tensors |= {
        "residual": torch.randn(70, 200, device=device),
        "beta": torch.tensor(2.0, device=device),
    }
    check("linear", tensors, alpha=0.5, activation=activation)


@pytest.mark.parametrize("frozen", [(), ("input",), ("weight",), ("input", "weight")], ids=str)
@pytest.mark.parametrize("tokens", [77, 700])
def test_the_gradient_of_alpha(device, frozen, tokens):
    tensors = arguments("linear", device, tokens=(tokens,), biased=False) | {
        "alpha": torch.tensor(0.5, device=device)
    }
    upstream = tx.linear(**tensors)
    ours = both_passes(in_fp8("linear"), tensors, upstream, frozen)
    exact = both_passes(partial(FORMULAS["linear"], None), in_fp64(tensors), upstream, frozen)
    assert error_of(ours["alpha"], exact["alpha"]) < 0.01


def test_wide_results_and_vectors(device):
    tensors = arguments("mlp", device) | {"residual": torch.randn(100, device=device)}
    assert check("mlp", tensors)["result"].dtype == torch.float32
    check("mlp", {k: x for k, x in tensors.items() if k != "up_bias"})
    x, weight = tensors["input"], tensors["up"]
    assert in_fp8("linear")(x, weight, out_dtype=torch.float32).dtype == torch.float32
    assert in_fp8("linear")(x, weight[0]).shape == (77,)
    for block in "linear", "mlp":
        check(block, arguments(block, device, tokens=()))


@each_block
def test_each_gradient_alone(device, block):
    tensors = arguments(block, device)
    together = both_passes(in_fp8(block), tensors)
    for name in together.keys() - {"result"}:
        alone = both_passes(in_fp8(block), tensors, frozen=tensors.keys() - {name})
        assert torch.equal(alone[name], together[name]), name


@each_block
def test_weights_by_columns(device, block):
    tensors = arguments(block, device, inner=256)
    turned = {
        k: tensors[k].mT.contiguous().mT for k in tensors.keys() & {"weight", "up", "gate", "down"}
    }
    check(block, tensors | turned)


@each_block
@pytest.mark.parametrize(
    "sizes", [{"tokens": (0,)}, {"tokens": (2, 0)}, {"width": 0}, {"inner": 0}], ids=str
)
def test_empty_sides(device, block, sizes):
    tensors = arguments(block, device, torch.float32, **sizes)
    torch.testing.assert_close(
        both_passes(in_fp8(block), tensors), both_passes(getattr(tx, block), tensors)
    )


def test_each_token_has_scales_of_its_own(device):
    tensors = arguments("linear", device, tokens=(300,), width=256, biased=False)
    sizes = torch.logspace(-12, 12, 300, device=device)[torch.randperm(300), None]
    tensors["input"] = (tensors["input"] * sizes).bfloat16()
    upstream = (torch.randn(300, 200, device=device) * sizes).bfloat16()
    ours = both_passes(in_fp8("linear"), tensors, upstream)
    exact = both_passes(partial(FORMULAS["linear"], None), in_fp64(tensors), upstream)
    for name in "result", "input":
        assert error_of(ours[name], exact[name], dim=1).max() < 0.06


@each_block
def test_an_outlier_spoils_only_its_own_column(gemm_device, block):
    """It is in a token without a gradient, so it has no part in the weights' exact gradients."""
    tensors = arguments(block, gemm_device, tokens=(128,), width=384, biased=False)
    tensors["input"][5, 7] = 1e6
    upstream = torch.randn(128, 200 if block == "linear" else 384)
    upstream[5] = 0
    ours = both_passes(in_fp8(block), tensors, upstream)
    exact = both_passes(partial(FORMULAS[block], None), in_fp64(tensors), upstream)
    for name in ours.keys() & {"weight", "up", "gate"}:
        others = [x[name][..., torch.arange(384) != 7] for x in (ours, exact)]
        assert error_of(*others) < EXACT_BOUND[block], name


@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_zeros_tiny_rows_and_a_huge_value(gemm_device, block, dtype):
    tensors = arguments(block, gemm_device, dtype, biased=False)
    x = tensors["input"]
    # A gate squares it.
    x[0], x[1], x[2, 5] = 0, x[1] * 1e-37, 3e37 if block == "linear" else 1e15
    ours = both_passes(in_fp8(block), tensors)
    assert all(value.isfinite().all() for value in ours.values())
    assert not ours["result"][0].any()
    exact = FORMULAS[block](None, **in_fp64(tensors))
    assert error_of(ours["result"][3:], exact[3:]) < EXACT_BOUND[block]
    if block == "linear":
        assert error_of(ours["result"][1:3], exact[1:3], dim=1).max() < 0.06
    zeros = both_passes(in_fp8(block), tensors, torch.zeros(()).expand(exact.shape))
    assert not any(zeros[name].any() for name in zeros.keys() - {"result"})


@each_block
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_nan_and_inf_reach_results_and_gradients(gemm_device, block, value):
    tensors = arguments(block, gemm_device, torch.float16)
    if block == "moe":
        tensors["expert_ids"][5] = 0
    weight = "weight" if block == "linear" else "up"
    upstream = torch.ones(77, 200 if block == "linear" else 100)
    upstream[5, 7] = value
    ours = both_passes(in_fp8(block), tensors, upstream)
    assert not ours[weight].isfinite().all()
    assert (~ours["input"].isfinite()).any(1).nonzero().tolist() == [[5]]
    tensors["input"][5, 7] = value
    assert (~in_fp8(block)(**tensors).isfinite()).any(1).nonzero().tolist() == [[5]]


def test_what_no_expert_serves_reaches_nothing(gemm_device):
    tensors = arguments("moe", gemm_device)
    tensors["expert_ids"][3] = -1
    clean = both_passes(in_fp8("moe"), tensors)
    tensors["input"][3] = NAN
    tensors["expert_weights"][(tensors["expert_ids"] < 0) | (tensors["expert_ids"] > 3)] = NAN
    for name in "up", "down", "up_bias", "down_bias":
        tensors[name][2] = NAN
    torch.testing.assert_close(both_passes(in_fp8("moe"), tensors), clean, rtol=0, atol=0)
    assert not clean["up"][2].any()


def saved_by(function, tensors):
    saved = []
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(**leaves)
    given = {x.data_ptr() for name, x in leaves.items() if name != "input"}
    return [x for x in saved if x.data_ptr() not in given]


@pytest.mark.parametrize("block", ["linear", "mlp"])
@pytest.mark.parametrize("tokens", [256, 512], ids=["few", "enough to keep a copy otherwise"])
def test_a_hook_gets_the_input_in_fp8_and_no_copy_of_a_weight(device, block, tokens):
    tensors = arguments(block, device, tokens=(tokens,), width=128, inner=384)
    large = [(x.dtype, x.numel()) for x in saved_by(in_fp8(block), tensors) if x.numel() > tokens]
    pre_activations = [(torch.bfloat16, 2 * tokens * 384)] if block == "mlp" else []
    assert large == [(E4M3, tokens * 128), *pre_activations]


@pytest.mark.parametrize("block", ["linear", "mlp"])
@pytest.mark.parametrize(("tokens", "keeps"), [(400, True), (380, False)])
def test_many_rows_quantise_a_weight_once_for_both_passes(device, block, tokens, keeps):
    tensors = arguments(block, device, tokens=(tokens,), width=128, inner=384)
    with torch.profiler.profile(record_shapes=True) as profile:
        ours = both_passes(in_fp8(block), tensors)
    shapes = [x.input_shapes[0] for x in profile.events() if x.name == "torch_ext::_quantize"]
    weights = [384, 128], [128, 384]
    assert sum(x in weights for x in shapes) == (1 + (block == "mlp")) * (2 - keeps)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        torch.testing.assert_close(both_passes(in_fp8(block), tensors), ours, rtol=0, atol=0)


@each_block
def test_no_copy_of_a_weight_outlives_its_call(device, block):
    tensors = arguments(block, device, tokens=(2000,))
    both_passes(in_fp8(block), tensors)
    for name in tensors.keys() & {"weight", "up", "gate", "down"}:
        tensors[name].data.neg_()
    check(block, tensors)


def test_a_row_has_the_same_bits_in_any_batch(device):
    layer = tx.nn.Linear(300, 200, device=device, split_k=1, precision="fp8")
    x = torch.randn(300, 300, device=device)
    assert torch.equal(layer(x[7:8]), layer(x)[7:8])
    assert torch.equal(layer(x), tx.linear(x, layer.weight, layer.bias, split_k=1, precision="fp8"))


@each_block
def test_errors(device, block):
    tensors = arguments(block, device)
    with pytest.raises(
        ValueError, match=f"{block}: expected precision to be None or 'fp8', got 'fp4'"
    ):
        getattr(tx, block)(**tensors, precision="fp4")
    with pytest.raises(RuntimeError, match=f"{block}: expected input .*'fp8', got torch.float64"):
        in_fp8(block)(**in_fp64(tensors))
    with pytest.raises(RuntimeError, match=f"{block}: expected input of shape"):
        in_fp8(block)(**tensors | {"input": tensors["input"][:, 1:]})
    if block != "linear":
        with pytest.raises(
            RuntimeError, match="expected precision to be None or 'fp8', got 'bf16'"
        ):
            getattr(torch.ops.torch_ext, block)(**tensors, precision="bf16")


def test_a_layer_refuses_what_it_cannot_honour():
    with pytest.raises(ValueError, match="Linear: expected precision to be None or 'fp8', got 8"):
        tx.nn.Linear(4, 4, precision=8)
    with pytest.raises(ValueError, match="or fuse_wgrad_accumulation, got both"):
        tx.nn.Linear(4, 4, precision="fp8", fuse_wgrad_accumulation=True)
    with pytest.raises(RuntimeError, match=r"precision='fp8' expects.*sparse_coo"):
        tx.nn.Linear(4, 4, precision="fp8")(torch.eye(4).to_sparse())


def test_the_benchmarks_reference_is_the_same_recipe(device):
    tensors = arguments("linear", device, torch.float32, tokens=(3, 100), width=256, biased=False)
    ours = both_passes(in_fp8("linear"), tensors)
    theirs = both_passes(lambda input, weight: RoundedLinear.apply(weight, input), tensors)
    for name, wanted in theirs.items():
        assert error_of(ours[name], wanted.double()) <= RECIPE_BOUND["linear"], name
