"""bitsandbytes' 4-bit layers, alone and under PEFT's adapters."""

import copy
import pickle
import re

import peft
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ext as tx
from tests.helpers import models
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.products import operators_of
from tests.helpers.support import assert_as_accurate

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.usefixtures("rewrites_of_a_gpu")
qwen2 = models.causal("Qwen2", hidden_size=64, intermediate_size=128)
WHOLE = "Fused: 2 of 2 MLPs, 5 of 5 norms, 2 of 2 rotations, 14 of 14 adapters"


@pytest.fixture
def load(device, tmp_path):
    models.build(qwen2, "cpu").save_pretrained(tmp_path)

    def load(dtype=torch.bfloat16, quant_type="nf4", nested=False, storage=torch.uint8):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quant_type,
            bnb_4bit_use_double_quant=nested,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=storage,
        )
        options = {"quantization_config": config, "dtype": dtype, "device_map": {"": device}}
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).train()

    return load


def adapted(model, **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    return models.with_small_adapters(peft.get_peft_model(model, config))


def in_fp64(model):
    """With the values that its 4 bits stand for."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, bnb.nn.Linear4bit):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.weight, plain.bias = torch.nn.Parameter(weight, requires_grad=False), layer.bias
            model.set_submodule(name, plain)
    return torch.nn.Module.double(model)


def step(model, tokens, autocasts=False):
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocasts):
        return models.loss_and_gradients(model, tokens)


@pytest.mark.parametrize(("quant_type", "nested"), [("nf4", False), ("nf4", True), ("fp4", False)])
@pytest.mark.parametrize("setting", ["fp32", "bf16", "autocast", "prepared for k-bit training"])
def test_against_bitsandbytes(load, device, quant_type, nested, setting):
    dtype, tokens = torch.float32 if setting == "fp32" else torch.bfloat16, models.tokens(device)

    def model():
        base = load(dtype, quant_type, nested)
        return adapted(peft.prepare_model_for_kbit_training(base) if "k-bit" in setting else base)

    ours, autocasts = tx.nn.convert(model()), setting not in ("fp32", "bf16")
    outcomes = [step(each, tokens, autocasts) for each in (ours, model())]
    assert_as_accurate(*outcomes, step(in_fp64(model()), tokens), dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        assert tx.nn.coverage(ours, tokens).summary == WHOLE


class Scratch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.torch_ext._dequantized.default:
            self.made.append(StorageWeakRef(result.untyped_storage()))
        return result


@pytest.mark.parametrize("checkpoints", [False, True])
def test_no_dequantised_weight_is_kept(load, device, checkpoints):
    model, tokens = tx.nn.convert(adapted(load())), models.tokens(device)
    model.enable_input_require_grads()
    expected = step(model, tokens)
    if checkpoints:
        model.gradient_checkpointing_enable()
    model.zero_grad()
    with Scratch() as scratch:
        loss = model(tokens, labels=tokens).loss
        assert [each.expired() for each in scratch.made] == [True] * 14
        loss.backward(retain_graph=True)
    assert [each.expired() for each in scratch.made] == [True] * 14 * (3 if checkpoints else 2)
    assert_same_bits(
        {k: x for k, x in models.gradients(model).items() if x is not None},
        {k: x for k, x in expected.items() if k != "loss"},
    )


def lone_mlp(load, device):
    mlp = tx.nn.convert(adapted(load())).base_model.model.model.layers[0].mlp
    x = torch.randn(2, 9, 64, device=device).bfloat16().requires_grad_()
    return mlp, x, mlp(x)


def test_an_mlp_dequantises_each_weight_just_before_its_half(load, device):
    mlp, x, _ = lone_mlp(load, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        mlp(x).sum().backward()
    letters = {"dequantize_4bit": "w", "_mlp_hidden_forward": "F", "_mlp_hidden_backward": "B"}
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    assert "".join(letters.get(x.name.rpartition("::")[2], "") for x in events) == "wwFwwBww"


def test_a_dispatch_mode_may_copy_the_weights(load, device):
    class Copying(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            return result.clone() if op is torch.ops.torch_ext._dequantized.default else result

    mlp, x, expected = lone_mlp(load, device)
    with Copying():
        assert_same_bits(mlp(x), expected)


def test_compiled_autograd(load, device, fresh_compiler):
    mlp, x, result = lone_mlp(load, device)
    (expected,) = torch.autograd.grad(result.sum(), x)
    loss = mlp(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same_bits(x.grad, expected)


def test_a_layer_is_a_few_operators(load, device):
    layer = tx.nn.convert(adapted(load())).base_model.model.model.layers[0]
    x, cos, sin = (torch.randn(2, 9, n, device=device).bfloat16() for n in (64, 16, 16))
    ours, _ = operators_of(lambda: layer(x.requires_grad_(), position_embeddings=(cos, sin)))
    assert [name for name in ours if name != "_dequantized"] == [
        "_projections",
        "_lora_linear",
        "_norm",
        "_lora_mlp",
    ]


def test_new_adapters_change_no_bit(load, device):
    model, tokens = tx.nn.convert(adapted(load(), init_lora_weights=True)), models.tokens(device)
    logits = model(tokens).logits
    with torch.no_grad(), model.disable_adapter():
        assert_same_bits(logits, model(tokens).logits)


def test_inference_stays_with_bitsandbytes(load, device):
    ours, stock, tokens = (
        tx.nn.convert(adapted(load())).eval(),
        adapted(load()).eval(),
        models.tokens(device),
    )
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with Scratch() as scratch:
        logits = [
            torch.stack(x.generate(input_ids=tokens, **options).logits)[0] for x in (ours, stock)
        ]
    assert not scratch.made
    torch.testing.assert_close(*logits, rtol=0, atol=0.02)


def test_copies_and_the_way_back(load, device):
    ours, stock, tokens = tx.nn.convert(load()), load(), models.tokens(device)
    assert_same_bits(ours.state_dict(), stock.state_dict())
    layer, x = ours.model.layers[0].mlp, torch.randn(3, 64, device=device).bfloat16()
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bits(other(x), layer(x))
    assert_same_bits(tx.nn.revert(ours)(tokens).logits, stock(tokens).logits)


def test_a_floating_storage_may_be_unfrozen(load, device):
    ours, stock = (load(torch.float32, storage=torch.bfloat16).requires_grad_() for _ in range(2))
    tokens = models.tokens(device)
    torch.testing.assert_close(step(tx.nn.convert(ours), tokens), step(stock, tokens))


def test_fp8_is_refused_with_its_reason(load):
    with pytest.warns(UserWarning, match=re.escape("precision='fp8' moved no layer")):
        tx.nn.convert(load(), precision="fp8")


@pytest.mark.usefixtures("fresh_compiler")
def test_the_users_compiler_gets_no_dequantised_weight(load, device):
    layer, graphs = tx.nn.convert(load()).model.layers[0].mlp, []
    x = torch.randn(3, 64, device=device).bfloat16().requires_grad_()
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph)
    torch.testing.assert_close(compiled(x), layer(x), rtol=0, atol=0.01)
    assert graphs and not any("_dequantized" in code for code in graphs)
