"""convert makes no model slower off Hopper, and breaks none on a GPU that our kernels lack.

Any GPU stands in for those, and so does the CPU.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate
from torch_ext._layers import precision
from torch_ext._ops import devices
from torch_ext._ops.plan import forced
from torch_ext._swap import traces

OFF_HOPPER = "is not on a Hopper GPU"


@pytest.fixture
def off_hopper(device, monkeypatch):
    # A trace takes the device's abilities for constants.
    monkeypatch.setattr(traces, "_TRACES", {})
    if device == "cuda":
        with forced(cublas=True):
            yield device
    else:
        query = SimpleNamespace(default=lambda *_: False)
        monkeypatch.setattr(devices, "ops", SimpleNamespace(_device_can=query))
        monkeypatch.setattr(devices, "_is_real_gpu", lambda _: True)
        monkeypatch.setattr(
            devices, "_RUNS", {torch.device(kind): True for kind in ("cpu", "meta")}
        )
        yield device


@pytest.fixture
def old_gpu(device, monkeypatch):
    monkeypatch.setitem(devices._RUNS, torch.empty(0, device=device).device, False)
    return device


def our_operators(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    ours = {event.name for event in profile.events() if event.name.startswith("torch_ext::")}
    # It only asks about the device.
    return ours - {"torch_ext::_device_can"}


@pytest.mark.parametrize(
    ("name", "previous", "trains"),
    [("Mixtral", previous, False) for previous in (mixtures.DEFAULT, "eager")]
    + [("Mixtral", "batched_mm", True), ("NemotronH", "eager", True)]
    + [("GptOss", previous, True) for previous in (mixtures.DEFAULT, "batched_mm", "eager")],
)
def test_the_experts_stay_those_of_transformers(off_hopper, name, previous, trains):
    stock = mixtures.layer(name, "cpu", torch.bfloat16)
    stock.config._experts_implementation = previous
    ours, call = (
        mixtures.converted(stock).to(off_hopper),
        mixtures.routed(off_hopper, torch.bfloat16),
    )
    with torch.set_grad_enabled(trains):
        assert not our_operators(
            lambda: mixtures.outcome(ours, *call) if trains else ours(*call[:3])
        )
        assert_same_bits(ours(*call[:3]), stock.to(off_hopper)(*call[:3]))
        assert {miss.reason for miss in tx.nn.coverage(ours, *call[:3]).misses} == {OFF_HOPPER}


@pytest.mark.parametrize("previous", [mixtures.DEFAULT, "eager"])
def test_experts_without_biases_train_as_one_moe(off_hopper, previous):
    stock = mixtures.layer("Mixtral", off_hopper, torch.bfloat16)
    call = mixtures.routed(off_hopper, torch.bfloat16)
    wide = [x.double() if x.is_floating_point() else x for x in call]
    exact = mixtures.outcome(copy.deepcopy(stock).double(), *wide)
    stock.config._experts_implementation = previous
    ours = mixtures.converted(stock)
    with count_products() as products:
        actual = mixtures.outcome(ours, *call)
    assert products.mixtures == 1
    assert_as_accurate(actual, mixtures.outcome(stock, *call), exact, torch.bfloat16)


def test_experts_that_were_chosen_by_name_are_ours(off_hopper):
    experts = mixtures.layer("Mixtral", off_hopper, torch.bfloat16)
    experts.config._experts_implementation = "torch_ext"
    with count_products() as products, torch.no_grad():
        tx.nn.convert(experts)(*mixtures.routed(off_hopper, torch.bfloat16)[:3])
    assert products.mixtures == 1


def test_generate_switches_the_experts_as_it_did(off_hopper, monkeypatch):
    stock, tokens = mixtures.qwen3().bfloat16().eval(), models.tokens(off_hopper)
    stock.set_experts_implementation(mixtures.DEFAULT)
    ours, calls = mixtures.converted(stock).to(off_hopper), []
    for name, function in list(ALL_EXPERTS_FUNCTIONS.items()):
        if name != "torch_ext":
            noting = lambda *x, n=name, f=function: calls.append(n) or f(*x)  # noqa: E731
            monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, name, noting)

    def generate(model):
        calls.clear()
        model.generate(tokens, min_new_tokens=3, max_new_tokens=3, pad_token_id=0)
        return list(calls)

    assert generate(ours) == generate(stock.to(off_hopper)) != []
    assert ours.get_experts_implementation() == {"": "torch_ext"}
    # Transformers makes no switch on the CPU, and its newer versions choose at each call.
    if off_hopper == "cpu" and hasattr(ours, "_optimize_model_for_decode"):
        with ours.to("meta")._optimize_model_for_decode():
            assert ours.get_experts_implementation() == {"": "batched_mm"}
        assert ours.get_experts_implementation() == {"": "torch_ext"}


@pytest.mark.parametrize("family", [models.llama, models.gpt2, mixtures.qwen3])
def test_fp8_stays_in_16_bits(off_hopper, family, monkeypatch):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)
    stock, tokens = models.build(family, "cpu").bfloat16(), models.tokens(off_hopper)
    ours = mixtures.converted(stock, precision="fp8").to(off_hopper)
    with pytest.warns(UserWarning, match=OFF_HOPPER) as caught, count_products() as products:
        logits = ours(tokens).logits
    assert sum(OFF_HOPPER in str(each.message) for each in caught) == 1
    assert (products.scaled, products.mlps) == (0, 0 if family is mixtures.qwen3 else 2)
    assert_same_bits(logits, mixtures.converted(stock).to(off_hopper)(tokens).logits)
    report = tx.nn.coverage(ours, tokens)
    assert report.fp8 == ()
    assert {row.reason for row in report.not_fp8} == {OFF_HOPPER, "is the output layer"}


def test_a_layer_that_was_built_for_fp8_emulates_it(off_hopper):
    layer = tx.nn.Linear(8, 8, device=off_hopper, precision="fp8")
    with count_products() as products:
        layer(torch.ones(3, 8, device=off_hopper))
    assert products.scaled == 1


@pytest.mark.filterwarnings("ignore:torch_ext")
def test_a_compiled_model_makes_the_same_choices(off_hopper, fresh_compiler, monkeypatch):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)
    stock = mixtures.qwen3().to(off_hopper, torch.bfloat16)
    stock.set_experts_implementation("batched_mm")
    ours, tokens = mixtures.converted(stock, precision="fp8"), models.tokens(off_hopper)
    ours.compile(backend="eager", fullgraph=True)
    ours(tokens)
    with count_products() as products:
        ours(tokens)
    assert (products.mixtures, products.scaled) == (0, 0) and products.count > 0


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), 0), ((7, 5), 0), ((8, 0), 1)])
def test_which_gpus_have_our_kernels(capability, expected, monkeypatch):
    monkeypatch.setattr(devices, "_RUNS", {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda d: [(9, 0), capability][d.index]
    )
    assert [devices.can(torch.device("cuda", i), "run") for i in (0, 1)] == [True, expected]


@pytest.mark.filterwarnings("ignore:torch_ext")
@pytest.mark.parametrize("family", [models.llama, models.gpt2, mixtures.qwen3, mixtures.gpt_oss])
def test_an_old_gpu_runs_pytorchs_kernels(old_gpu, family, monkeypatch):
    monkeypatch.setattr(precision, "MIN_WIDTH", 0)
    stock, tokens = mixtures.build(family, old_gpu), models.tokens(old_gpu)
    ours, found = mixtures.converted(stock, fuse_loss=True, precision="fp8"), {}
    assert not our_operators(lambda: found.update(models.loss_and_gradients(ours, tokens)))
    torch.testing.assert_close(found, models.loss_and_gradients(stock, tokens))
    if old_gpu == "cuda":
        report = tx.nn.coverage(ours, tokens, labels=tokens)
        reasons = {row.reason for row in (*report.misses, *report.unfused)}
        assert reasons == {"is on a GPU older than Ampere"}


def test_and_so_do_the_functions_and_the_bags(old_gpu):
    x, stock = torch.randn(2, 4, 4, device=old_gpu), nn.EmbeddingBag(9, 4, device=old_gpu)
    bag, ids = tx.nn.convert(copy.deepcopy(stock)), torch.randint(9, (3, 5), device=old_gpu)

    def results(library, bag):
        return (
            library.matmul(x, x),
            library.addmm(*x[[0, 0, 1]]),
            library.baddbmm(x, x, x),
            bag(ids),
        )

    assert not our_operators(lambda: results(tx, bag))
    torch.testing.assert_close(results(tx, bag), results(torch, stock))
    with pytest.raises(RuntimeError, match=r"split_k expects .* capability 8\.0 or later"):
        tx.nn.Linear(4, 4, device=old_gpu, split_k=2)(x)


@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GCNConv"])
def test_and_the_graph_layers(old_gpu, name):
    stock = getattr(pytest.importorskip("torch_geometric.nn"), name)(6, 4).to(old_gpu)
    ours = tx.nn.convert(copy.deepcopy(stock))
    inputs = torch.randn(9, 6, device=old_gpu), torch.randint(9, (2, 30), device=old_gpu)
    assert not our_operators(lambda: ours(*inputs).sum().backward())
    torch.testing.assert_close(ours(*inputs), stock(*inputs))


def test_and_the_compile_backend(old_gpu, fresh_compiler):
    stock = nn.Linear(8, 16, device=old_gpu)
    ours = torch.compile(tx.nn.convert(copy.deepcopy(stock)), backend="torch_ext", fullgraph=True)
    x = torch.randn(5, 8, device=old_gpu)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), stock(x))
        assert not our_operators(lambda: ours(x))
