"""nn.convert and nn.revert, and what must survive them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torch_ext as tx


class OwnInit(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.note = "kept"


class OwnForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def make_model(device="cpu"):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), OwnInit(), OwnForward(8, 8))
    model.to(device)[2].weight = model[0].weight
    return model


def is_ours(model):
    return [isinstance(layer, tx.nn.Linear) for layer in model]


def test_only_the_classes_change(device):
    model = make_model(device)
    stock = copy.deepcopy(model)
    parameters, calls = list(model.parameters()), []
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, stock)]
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert tx.nn.convert(model) is model
    assert is_ours(model) == [True, False, True, True, False]
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    x = torch.randn(3, 5, 8, device=device)
    for _ in range(3):
        for m, optimizer in zip((model, stock), optimizers, strict=True):
            optimizer.zero_grad()
            m(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert len(calls) == 3


def test_filter_and_the_way_back():
    model = make_model().append(tx.nn.Linear(8, 8, split_k=2))
    classes = [type(layer) for layer in model]
    tx.nn.convert(model, lambda name, layer: name != "0")
    assert is_ours(model) == [False, False, True, True, False, True]
    assert tx.nn.revert(tx.nn.convert(model)) is model
    assert [type(layer) for layer in model] == classes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_stay_converted(duplicate):
    model = tx.nn.convert(make_model())
    twin, x = duplicate(model), torch.randn(2, 8)
    assert [type(layer) for layer in twin] == [type(layer) for layer in model]
    assert twin[2].weight is twin[0].weight
    assert twin[3].note == "kept"
    assert torch.equal(twin(x), model(x))


def test_on_the_meta_device():
    with torch.device("meta"):
        model = tx.nn.convert(nn.Sequential(nn.Linear(8, 4)))
        assert model(torch.empty(2, 8)).shape == (2, 4)
    model.to_empty(device="cpu")[0].reset_parameters()
    assert model(torch.ones(8)).isfinite().all()


def test_parametrized_lazy_and_patched_layers():
    normed, patched = parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8)
    patched.forward = torch.relu
    twin, x = copy.deepcopy(normed), torch.randn(2, 8)
    model = tx.nn.convert(nn.Sequential(normed, nn.LazyLinear(8), patched))
    model(x)
    assert is_ours([*model, twin]) == [True, True, False, False]
    torch.testing.assert_close(normed(x), twin(x))
    assert type(parametrize.remove_parametrizations(normed, "weight")) is tx.nn.Linear


class OnlyKnowsLinear(torch.Tensor):
    """Like a quantised weight."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return "its own linear"
        return super().__torch_function__(function, types, args, kwargs)


def test_unsupported_inputs_go_to_pytorch():
    layer = tx.nn.convert(nn.Linear(4, 3, dtype=torch.complex64))
    x = torch.randn(2, 4, dtype=torch.complex64)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    layer, rows = tx.nn.convert(nn.Linear(4, 3)), [torch.randn(2, 4), torch.randn(5, 4)]
    for layout in (torch.jagged, torch.strided):
        result = layer(torch.nested.nested_tensor(rows, layout=layout))
        torch.testing.assert_close(list(result.unbind()), [layer(x) for x in rows])
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(OnlyKnowsLinear))
    assert layer(rows[0]) == "its own linear"


@pytest.mark.parametrize("option", [{"split_k": 1}, {"fuse_wgrad_accumulation": True}])
def test_an_option_is_refused_where_pytorch_would_drop_it(option):
    layer = tx.nn.Linear(4, 3, dtype=torch.complex64, **option)
    with pytest.raises(RuntimeError, match=rf"{next(iter(option))} expects .* torch\.complex64"):
        layer(torch.ones(2, 4, dtype=torch.complex64))


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("unhook", [False, True])
def test_layers_that_accelerate_has_wrapped(device, convert_first, unhook):
    accelerate = pytest.importorskip("accelerate")
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    model, x = nn.Sequential(nn.Linear(8, 8), OwnInit(), conv1d(4, 8)), torch.randn(2, 8)
    expected = model(x).to(device)
    accelerate.cpu_offload(tx.nn.convert(model) if convert_first else model, torch.device(device))
    if unhook:
        accelerate.hooks.remove_hook_from_submodules(model)
        model.to(device)
    for change, share in [(tx.nn.convert, 1), (tx.nn.revert, 0), (tx.nn.convert, 1)]:
        assert tx.nn.coverage(change(model), x.to(device)).share == share
        torch.testing.assert_close(model(x.to(device)), expected)


def test_a_wrapper_that_holds_our_forward_survives_revert():
    layer, x = tx.nn.convert(nn.Linear(8, 8)), torch.randn(2, 8)
    held, expected = layer.forward, layer(x)
    layer.forward = lambda x: 2 * held(x)
    torch.testing.assert_close(tx.nn.revert(layer)(x), 2 * expected)


def test_conv1d_takes_a_vector_and_a_broadcast_bias():
    stock = pytest.importorskip("transformers.pytorch_utils").Conv1D(3, 4)
    stock.bias = nn.Parameter(torch.randn(1, 3))
    for x in (torch.randn(4), torch.randn(2, 5, 4)):
        torch.testing.assert_close(tx.nn.convert(copy.deepcopy(stock))(x), stock(x))


def tiny_gpt2(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=101)
    return transformers.GPT2LMHeadModel(config).to(device).eval()


def loss_and_gradients(model, tokens):
    loss = model(tokens, labels=tokens).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def test_hugging_face_gpt2(device):
    stock, tokens = tiny_gpt2(device), torch.randint(101, (2, 9), device=device)
    model = pickle.loads(pickle.dumps(tx.nn.convert(copy.deepcopy(stock))))
    with torch.profiler.profile() as profile:
        actual = loss_and_gradients(model, tokens)
    assert not {"aten::addmm", "aten::linear"} & {event.name for event in profile.events()}
    torch.testing.assert_close(actual, loss_and_gradients(stock, tokens))
    assert list(map(type, tx.nn.revert(model).modules())) == list(map(type, stock.modules()))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_converted_model_compiles_whole_and_takes_transforms(device):
    stock = nn.Sequential(tiny_gpt2(device).transformer.h[0].mlp, nn.Linear(32, 4, device=device))
    model, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(3, 5, 32, device=device)

    def per_sample_gradients(module):
        return torch.func.vmap(torch.func.grad(lambda sample: module(sample).square().sum()))(x)

    for function in (lambda module: module(x), per_sample_gradients):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close([function(model), compiled(model)], [function(stock)] * 2)


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
def test_peft_lora(device, convert_first):
    peft = pytest.importorskip("peft")
    tokens, results = torch.randint(101, (2, 9), device=device), []
    for convert in (tx.nn.convert, lambda model: model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], init_lora_weights=False)
        model = tiny_gpt2(device)
        model = peft.get_peft_model(convert(model) if convert_first else model, config)
        model = model if convert_first else convert(model)
        results.append([loss_and_gradients(model, tokens), model.merge_and_unload()(tokens).logits])
    torch.testing.assert_close(*results)


def test_fx_traces_a_converted_model_as_the_stock_one():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    stock, x = nn.Sequential(nn.Linear(8, 4), conv1d(3, 4)), torch.randn(2, 5, 8)
    traced = torch.fx.symbolic_trace(tx.nn.convert(copy.deepcopy(stock)))
    assert torch.equal(traced(x), stock(x))


@pytest.mark.parametrize("function", [tx.nn.convert, tx.nn.revert])
def test_a_model_that_is_no_module_is_named(function):
    with pytest.raises(TypeError, match=r"expected model to be a torch\.nn\.Module, got list"):
        function([nn.Linear(2, 2)])
