"""Whatever a model's own forward does around its head and its loss still happens."""

import copy
import dataclasses
import functools
import importlib
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products
from torch_ext import _swap
from torch_ext._swap import fused_loss

pytestmark = pytest.mark.filterwarnings("ignore:torch_ext. fuse_loss=True is not honoured")


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


class Own(LlamaForCausalLM):
    def forward(self, tokens, labels, habit):
        hidden = self.model(tokens).last_hidden_state * 1
        if habit == "calls the head in a branch":
            bonus = hidden.square().mean()
            logits = self.lm_head(2 * hidden) / 3
        elif habit == "checkpoints the head":
            logits = checkpoint(self.lm_head, hidden, use_reentrant=True)
        else:
            logits = self.lm_head(hidden)
        if habit == "changes the hidden states":
            hidden.mul_(2)
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        if habit == "calls the head in a branch":
            loss = loss + bonus
        if habit == "calls the head again":
            loss = loss + self.lm_head(hidden[:, :1]).square().mean()
        if habit == "takes a baseline":
            with torch.no_grad():
                baseline = self.loss_function(logits, labels, self.config.vocab_size)
            loss = loss - baseline
        if habit == "asks is_tensor" and torch.is_tensor(logits):
            loss = loss + logits.logsumexp(-1).square().mean()
        if habit == "asks about itself" and isinstance(self, LlamaForCausalLM):
            loss = loss * (2 if isinstance(self.lm_head, torch.nn.Linear) else 3)
        if habit == "keeps the logits":
            self.kept = logits.detach()
        return (Output if habit == "returns a dataclass" else CausalLMOutput)(loss, logits)


def assert_as_stock(ours, stock, is_fused=False, **options):
    tokens = models.tokens(stock.device)
    with count_products() as products:
        actual = models.loss_and_gradients(ours, tokens, **options)
    assert products.losses == is_fused
    expected = models.loss_and_gradients(stock, tokens, **options)
    torch.testing.assert_close(actual, expected, rtol=1.3e-6, atol=1e-6)
    logits = None if is_fused else stock(tokens, labels=tokens, **options).logits
    torch.testing.assert_close(ours(tokens, labels=tokens, **options).logits, logits)


def own(device, cls=Own):
    model = cls(transformers.LlamaConfig(**models.DECODER)).to(device, torch.float64)
    model.lm_head.requires_grad_(False)
    return model


HABITS = {
    "none": True,
    "calls the head in a branch": True,
    "calls the head again": True,
    "asks about itself": True,
    "checkpoints the head": False,
    "changes the hidden states": False,
    "takes a baseline": False,
    "asks is_tensor": False,
    "keeps the logits": False,
    "returns a dataclass": False,
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_forward_of_ones_own(device, habit):
    stock = own(device)
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    assert_as_stock(ours, stock, HABITS[habit], habit=habit)
    torch.testing.assert_close(*(getattr(model, "kept", 0) for model in (ours, stock)))


class Closure(LlamaForCausalLM):
    def forward(self, tokens, labels):
        def loss_of(logits):
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

        logits = self.lm_head(self.model(tokens)[0])
        labels = labels.roll(-1, 1)
        return CausalLMOutput(loss_of(logits), logits)


class Private(LlamaForCausalLM):
    def __encode(self, tokens):
        return self.model(tokens)[0]

    def forward(self, tokens, labels):
        logits = self.lm_head(self.__encode(tokens))
        return CausalLMOutput(self.loss_function(logits, labels, logits.shape[-1]), logits)


class WithAttribute(LlamaForCausalLM):
    def forward(self, tokens, labels):
        logits = self.lm_head(self.model(tokens)[0])
        output = CausalLMOutput(self.loss_function(logits, labels, logits.shape[-1]), logits)
        output.count = 3
        return output


@pytest.mark.parametrize("cls", [Closure, Private, WithAttribute])
def test_a_forward_that_cannot_be_cut_runs_as_written(cls):
    stock = own("cpu", cls)
    with pytest.warns(UserWarning, match="variables cannot be handed on"):
        assert_as_stock(tx.nn.convert(copy.deepcopy(stock), fuse_loss=True), stock)


class ReturnsMore(LlamaForCausalLM):
    def forward(self, tokens, labels, as_tuple):
        hidden = self.model(tokens)[0]
        logits = self.lm_head(hidden)
        loss = self.loss_function(logits, labels, logits.shape[-1])
        other = F.pad(hidden, (0, logits.shape[-1] - hidden.shape[-1]))
        if as_tuple:
            return loss, other
        output = CausalLMOutput(loss, logits)
        output["other"] = other
        return output


@pytest.mark.parametrize("as_tuple", [False, True])
def test_only_the_logits_leave_the_output(as_tuple):
    stock, tokens = own("cpu", ReturnsMore), models.tokens("cpu")
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    with count_products() as products:
        outputs = [model(tokens, tokens, as_tuple) for model in (ours, stock)]
    assert products.losses == 1
    torch.testing.assert_close(*(output[1 if as_tuple else "other"] for output in outputs))


class CallsItsParent(LlamaForCausalLM):
    def forward(self, tokens, labels):
        output = super().forward(tokens, labels=labels)
        output.loss = output.loss + output.logits.square().mean()
        return output


def test_a_pickle_may_ask_for_what_convert_would_refuse():
    stock = own("cpu", CallsItsParent)
    stored = _swap._new_language_model(CallsItsParent)
    vars(stored).update(vars(tx.nn.convert(copy.deepcopy(stock))), **{fused_loss.HEAD: "lm_head"})
    with pytest.warns(UserWarning, match="does not call lm_head directly"):
        assert_as_stock(pickle.loads(pickle.dumps(stored)), stock)


def with_z_loss(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        output = forward(*args, **kwargs)
        if torch.is_tensor(output.logits):
            output.loss = output.loss + output.logits.logsumexp(-1).square().mean()
        return output

    return wrapper


@pytest.mark.parametrize("in_a_subclass", [False, True])
def test_a_decorator_that_passes_for_transformers(in_a_subclass, monkeypatch):
    cls = type("Decorated", (LlamaForCausalLM,), {}) if in_a_subclass else LlamaForCausalLM
    monkeypatch.setattr(cls, "forward", with_z_loss(LlamaForCausalLM.forward))
    stock = cls(transformers.LlamaConfig(**models.DECODER)).double()
    with pytest.warns(UserWarning, match="has a forward"):
        assert_as_stock(tx.nn.convert(copy.deepcopy(stock), fuse_loss=True), stock)


def test_a_subclass_that_inherits_the_forward_is_fused():
    class Inherits(LlamaForCausalLM):
        def describe(self):
            return "mine"

    model = tx.nn.convert(Inherits(transformers.LlamaConfig(**models.DECODER)), fuse_loss=True)
    tokens = models.tokens("cpu")
    assert model(tokens, labels=tokens).logits is None


SCRIPT = """
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

class Edited(LlamaForCausalLM):
    def forward(self, tokens, labels):
        logits = self.lm_head(self.model(tokens).last_hidden_state) * {}
        return CausalLMOutput(self.loss_function(logits, labels, logits.shape[-1]), logits)
"""


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_file_that_was_edited_since_its_import_is_not_believed(is_edited, tmp_path, monkeypatch):
    file = tmp_path / f"edited_{is_edited}.py"
    file.write_text(SCRIPT.format(2))
    monkeypatch.syspath_prepend(tmp_path)
    stock = own("cpu", importlib.import_module(file.stem).Edited)
    file.write_text(SCRIPT.format(30 if is_edited else 2))
    assert_as_stock(tx.nn.convert(copy.deepcopy(stock), fuse_loss=True), stock, not is_edited)
