"""Blocks, norms and rotary under higher derivatives, torch.func, the compiler and export."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck

from tests.helpers.block_calls import BIASES, Logprobs, Loss, Mlp, logits_limited
from tests.helpers.lora_calls import Lora, LoraMlp, LoraMoe
from tests.helpers.moe_calls import EXPERT_BIASES, Moe
from tests.helpers.row_calls import Norm, Rotary

MAKERS = {
    "gated": lambda n, *where: Mlp((n, 3, 7, 4), *where, ("gate", *BIASES, "residual")),
    "plain": lambda n, *where: Mlp((2, n, 3, 7, 4), *where, ("up_bias",), "gelu"),
    "lora": lambda n, *where: Lora((n, 3, 7, 2), *where, ("bias", "residual"), activation="silu"),
    "scaled-lora": lambda n, *where: Lora((n, 3, 7, 2), *where, ("residual",), alpha=2.0, beta=0.5),
    "lora-mlp": lambda n, *where: LoraMlp((n, 3, 7, 4), *where).adapted({"gate": 2, "down": 9}),
    "lora-moe": lambda n, *where: LoraMoe((n, 2, 4, 3, 7), *where, EXPERT_BIASES).adapted(2, 9),
    "mean": lambda n, *where: Loss((2, n, 3, 7), *where, bias=False),
    "sum": lambda n, *where: Loss((n, 3, 7), *where, reduction="sum", label_smoothing=0.1),
    "none": lambda n, *where: Loss((n, 3, 7), *where, reduction="none", softcap=2.0),
    "logprobs": lambda n, *where: Logprobs((n, 3, 7), *where, temperature=0.7),
    "entropy": lambda n, *where: Logprobs((2, n, 3, 7), *where, softcap=2.0, bonus=0.5),
    "moe": lambda n, *where: Moe((n, 2, 4, 3, 7), *where, EXPERT_BIASES).with_foreign_slots(),
    "clamped": lambda n, *where: Mlp((n, 3, 7, 4), *where).clamped(up_offset=1.0),
    "clamped-moe": lambda n, *where: Moe((n, 2, 4, 3, 7), *where).clamped(interleaved=True),
    "rms": lambda n, *where: Norm((n, 3, 8), *where),
    "layer": lambda n, *where: Norm((n, 7), *where, True, ("weight", "bias", "residual")),
    "rotary": lambda n, *where: Rotary((n, 3, 8), (n, 1, 6), *where),
    "interleaved": lambda n, *where: Rotary((n, 3, 16), (3, 16), *where, True),
}
every_kind = pytest.mark.parametrize("kind", MAKERS)
TRANSFORMS = {
    "jvp": lambda f, xs: func.jvp(f, xs, tuple(x.cos() for x in xs)),
    "jacrev": lambda f, xs: func.jacrev(f, tuple(range(len(xs))))(*xs),
    "jacfwd": lambda f, xs: func.jacfwd(f, 1)(*xs),
    "hessian": lambda f, xs: func.hessian(lambda *ys: f(*ys).sum(), 1)(*xs),
    "ensemble": lambda f, xs: func.vmap(f)(*(torch.stack([x, x.cos()]) for x in xs)),
}


def dense(call):
    call.tensors = {name: x.contiguous() for name, x in call.tensors.items()}
    return call


@every_kind
@pytest.mark.parametrize("limit", [None, 1])
def test_gradcheck(device, kind, limit):
    function, leaves = dense(MAKERS[kind](5, torch.float64, device)).positional()
    checks = {"fast_mode": True, "check_batched_grad": True}
    with logits_limited(limit):
        assert gradcheck(function, leaves, check_forward_ad=True, **checks)
        assert gradgradcheck(function, leaves, check_fwd_over_rev=True, **checks)


@every_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_a_gradient_penalty_in_16_bits(gemm_device, kind, autocast):
    call = MAKERS[kind](50, torch.bfloat16, gemm_device)

    def penalty(function, **arguments):
        total = function(**arguments).sum()
        (grad,) = torch.autograd.grad(total, arguments["input"], create_graph=True)
        return (total + grad.square().sum()).float()

    call.upstream = torch.ones((), device=gemm_device)
    ours = torch.autocast(gemm_device, torch.bfloat16, autocast)(call.ours)
    actual = call.outcome(partial(penalty, ours), lambda x: x.float() if autocast else x)
    exact = call.outcome(partial(penalty, call.stock), torch.Tensor.double)
    for name in call.trained:
        # Up to sixteen roundings in a row, which add up to four.
        assert (actual[name] - exact[name]).norm() <= 4 * 2**-8 * exact[name].norm(), name


@every_kind
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(device, kind, transform):
    call = dense(MAKERS[kind](5, torch.float64, device))
    results = [TRANSFORMS[transform](*call.positional(f)) for f in (call.ours, call.stock)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["plain", "mean"])
def test_gradients_for_each_sample(device, kind):
    call = MAKERS[kind](5, torch.float64, device)
    samples = {name: x for name, x in call.tensors.items() if name in ("input", "target")}
    weights = {name: x for name, x in call.tensors.items() if name not in samples}

    def gradients(function):
        gradient = func.grad(lambda w, sample: function(**w, **sample, **call.options).sum())
        return func.vmap(gradient, (None, 0))(weights, samples)

    torch.testing.assert_close(gradients(call.ours), gradients(call.stock))


@every_kind
def test_batched_upstream_gradients(device, kind):
    call = MAKERS[kind](5, torch.float64, device)
    upstream = torch.stack([call.upstream, call.upstream.cos()])
    grads = [
        torch.autograd.grad(function(*leaves), leaves, upstream, is_grads_batched=True)
        for function, leaves in map(call.positional, (call.ours, call.stock))
    ]
    torch.testing.assert_close(*grads)


@every_kind
def test_opcheck(device, fresh_compiler, kind):
    call = dense(MAKERS[kind](5, torch.bfloat16, device))
    overload = "residual" if kind == "layer" else "default"
    operator = getattr(getattr(torch.ops.torch_ext, call.name), overload)
    options = dict(call.options)
    if isinstance(call, Logprobs):
        del options["reduction"]
        options["statistics"] = bool(options.pop("bonus", 0))
    arguments = call.leaves() | options
    if isinstance(call, Lora):
        names = [each.name for each in operator._schema.arguments if not each.has_default_value()]
        adapter = {f"lora_{name}": arguments.pop(name) for name in ("a", "b", "scale")}
        arguments = dict.fromkeys(names) | {"alpha": 1.0, "beta": 1.0} | arguments | adapter
    torch.library.opcheck(operator, (), arguments)


@every_kind
def test_meta_tensors(kind):
    def described(device):
        outcome = MAKERS[kind](5, torch.bfloat16, device).outcome()
        return {name: (x.shape, x.stride(), x.dtype) for name, x in outcome.items()}

    assert described("meta") == described("cpu")


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        (
            kind,
            "inductor"
            if kind in ("gated", "lora", "lora-mlp", "mean", "moe", "layer", "rotary")
            else "aot_eager",
        )
        for kind in MAKERS
    ],
)
def test_one_graph_serves_all_token_counts(device, fresh_compiler, kind, backend):
    calls = [dense(MAKERS[kind](n, torch.bfloat16, device)) for n in (5, 9, 300)]
    compiled = torch.compile(calls[0].ours, backend=backend, fullgraph=True, dynamic=True)
    for call in calls:
        # Dynamo guards on the sizes of a view's base.
        call.tensors = {name: x.clone() for name, x in call.tensors.items()}
        with torch.compiler.set_stance("default" if call is calls[0] else "fail_on_recompile"):
            outcome = call.outcome(compiled)
        call.assert_right(outcome)


@pytest.mark.parametrize("kind", ["gated", "lora", "lora-mlp", "mean", "none", "moe"])
def test_compiled_under_autocast_and_in_chunks(device, fresh_compiler, kind):
    call = MAKERS[kind](50, torch.bfloat16, device)
    compiled = torch.compile(call.ours, backend="aot_eager_decomp_partition", fullgraph=True)
    with logits_limited(300):
        outcome = call.outcome(torch.autocast(device, torch.bfloat16)(compiled), torch.Tensor.float)
    call.assert_right(outcome)


@pytest.mark.parametrize(
    "kind",
    [
        "gated",
        "lora",
        "lora-mlp",
        "sum",
        "none",
        "moe",
        "clamped",
        "clamped-moe",
        "rms",
        "layer",
        "rotary",
    ],
)
def test_export_with_any_token_count(device, kind):
    example, call = (dense(MAKERS[kind](n, torch.bfloat16, device)) for n in (5, 300))

    class Block(torch.nn.Module):
        def forward(self, tensors):
            return call.ours(**tensors, **call.options)

    tokens = {0: torch.export.Dim("tokens")}
    shapes = {name: tokens if len(x) == 5 else None for name, x in example.tensors.items()}
    program = torch.export.export(Block(), (example.tensors,), dynamic_shapes=(shapes,))
    assert "torch_ext" in program.graph_module.code

    def exported(**arguments):
        return program.module()({name: arguments[name] for name in call.tensors})

    call.assert_right(call.outcome(exported))
    call.assert_right({"result": program.run_decompositions().module()(call.tensors)})
