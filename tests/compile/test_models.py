"""Whole models under the backend: converted, with changing lengths, and in Trainer."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import torch_ext as tx
from tests.helpers.lowering import assert_near, folds, without_blocks
from tests.helpers.support import run_python

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def with_gradients(output, tensors):
    return [output, *torch.autograd.grad(output, tensors, output.detach().cos())]


class Mlps(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 24))
        self.gelu = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24))

    def forward(self, x):
        return self.gelu(y := self.relu(x)) + y


@without_blocks
def test_a_converted_model_folds_as_the_stock_one(device):
    stock, x = Mlps().to(device), torch.randn(20, 24, device=device, requires_grad=True)
    expected = with_gradients(stock(x), [x, *stock.parameters()])
    for model in (stock, tx.nn.convert(copy.deepcopy(stock), blocks=False)):
        with folds() as folded:
            output = torch.compile(model, backend="torch_ext", fullgraph=True)(x)
            assert_near(with_gradients(output, [x, *model.parameters()]), expected)
        assert folded[:4] == ["[bias, relu]", "[bias]", "[bias, gelu]", "[bias, c]"]
        # The sum of y's two gradients. Inductor puts it into the stock bias gradient's kernel.
        assert sorted(folded[4:]) == ["[]"] * 7 + ["[]" if model is stock else "[c]"]


def test_a_product_that_keeps_its_pre_activation_is_logged(device):
    x = torch.randn(20, 20, device=device, requires_grad=True)
    with folds() as folded:
        output = torch.compile(tx.linear, backend="torch_ext")(x, x, activation="gelu")
    assert folded == ["[gelu]"]
    assert_near([output], [nn.functional.gelu(x @ x.T)])


@without_blocks
def test_a_transformer_with_changing_lengths(device):
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    compiled = torch.compile(model, backend="torch_ext", fullgraph=True, dynamic=True)
    counters.clear()
    with folds() as folded:
        for length in (9, 17, 40, 5):
            tokens = torch.randint(50, (3, length), device=device)
            results = (f(tokens).logits for f in (compiled, model))
            assert_near(*(with_gradients(y, list(model.parameters())) for y in results))
    assert counters["stats"]["unique_graphs"] == 1
    assert "[bias, gelu_tanh]" in folded
    assert len(folded) == 15
    assert None not in folded


def test_trainer_takes_a_model_that_was_compiled_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
    monkeypatch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
    # In a process of its own, since Trainer sets global state.
    process = run_python(f"""
        import copy, logging, pytest, torch, torch_ext, transformers
        logging.basicConfig()
        logging.getLogger("torch_ext").setLevel(logging.INFO)

        class Regression(torch.nn.Linear):
            def forward(self, x):
                return dict(loss=super().forward(x).square().mean())

        def train(model, **options):
            options |= dict(max_steps=2, optim="sgd", learning_rate=1, use_cpu=True)
            arguments = transformers.TrainingArguments({str(tmp_path)!r}, **options)
            transformers.Trainer(model, arguments, train_dataset=rows).train()
            return model.state_dict()

        rows, model = [dict(x=x) for x in torch.randn(16, 24)], Regression(24, 24)
        expected = train(copy.deepcopy(model))
        model.compile(backend="torch_ext")
        torch.testing.assert_close(train(model), expected)
        with pytest.raises(ValueError, match="not a valid DynamoBackend"):
            train(model, torch_compile_backend="torch_ext")
    """)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("INFO:torch_ext:lowered") == 2
