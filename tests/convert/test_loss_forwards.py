"""Only a forward of Transformers gets a stand-in for its logits, and none of those can tell."""

import ast
import copy
import dataclasses
import functools
import inspect
import pickle
import re
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM

import torch_ext as tx
from tests.helpers import models
from torch_ext import _swap
from torch_ext._swap import fused_loss


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


class Own(LlamaForCausalLM):
    def forward(self, tokens, labels, habit):
        hidden = self.model(tokens).last_hidden_state * 1
        logits = self.lm_head(hidden)
        if habit == "changes the hidden states":
            hidden.mul_(2)
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        if habit == "takes a baseline":
            with torch.no_grad():
                baseline = self.loss_function(logits, labels, self.config.vocab_size)
            loss = loss - baseline
        if habit == "asks is_tensor" and torch.is_tensor(logits):
            loss = loss + logits.logsumexp(-1).square().mean()
        if habit == "asks isinstance" and isinstance(logits, torch.Tensor):
            loss = loss + logits.logsumexp(-1).square().mean()
        if habit == "asks about itself" and isinstance(self, LlamaForCausalLM):
            loss = loss * (2 if isinstance(self.lm_head, torch.nn.Linear) else 3)
        return Output(loss, logits)


def assert_as_stock(ours, stock, **options):
    tokens = models.tokens(stock.device)
    results = [
        (
            models.loss_and_gradients(m, tokens, **options),
            m(tokens, labels=tokens, **options).logits,
        )
        for m in (ours, stock)
    ]
    torch.testing.assert_close(*results, rtol=1.3e-6, atol=1e-6)


def own(device):
    model = Own(transformers.LlamaConfig(**models.DECODER)).to(device, torch.float64)
    model.lm_head.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "habit",
    [
        "takes a baseline",
        "changes the hidden states",
        "asks is_tensor",
        "asks isinstance",
        "asks about itself",
        "only returns a dataclass",
    ],
)
def test_a_forward_of_ones_own_runs_as_written(device, habit):
    stock = own(device)
    with pytest.warns(UserWarning, match="has a forward from outside Transformers"):
        ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    assert_as_stock(ours, stock, habit=habit)


def test_and_so_does_one_that_an_earlier_release_converted():
    stock = own("cpu")
    stored = _swap._new_language_model(Own)
    vars(stored).update(vars(tx.nn.convert(copy.deepcopy(stock))), **{fused_loss.HEAD: "lm_head"})
    with pytest.warns(UserWarning, match="has a forward from outside Transformers"):
        assert_as_stock(pickle.loads(pickle.dumps(stored)), stock, habit="takes a baseline")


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


FORWARD = re.compile(r"^    def forward\(.*?(?=^    (?:def |@)|^[\w@]|\Z)", re.M | re.S)


def forwards_of_transformers():
    """Of the language models that leave their loss to loss_function."""
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for cls in path.read_text(encoding="utf-8").split("\nclass ")[1:]:
            name = cls.partition("(")[0]
            found = FORWARD.search(cls)
            is_causal = re.search("CausalLM|LMHead|ConditionalGeneration", name)
            if is_causal and found and "self.loss_function(" in found[0]:
                yield name, ast.parse("if True:\n" + found[0])


def habits_of(forward):
    """What the forward does that a stand-in, or a head that runs late, would change."""
    nodes = list(ast.walk(forward))
    calls = [(node, ast.unparse(node.func)) for node in nodes if isinstance(node, ast.Call)]
    losses = [node for node, name in calls if name == "self.loss_function"]
    heads = [node for node, name in calls if re.fullmatch(r"self\.(\w*head|\w*out\w*)", name)]
    scored = [ast.unparse((loss.args or [loss.keywords[0].value])[0]) for loss in losses]
    if len(set(scored)) < len(scored):
        yield "takes two losses"
    for node in nodes:
        if isinstance(node, ast.With) and set(ast.walk(node)) & {*losses, *heads}:
            yield "changes a mode"
    asking = ("isinstance", "type", "torch.is_tensor")
    for node, name in calls:
        subject = ast.unparse(node.args[0]) if node.args else ""
        if name in asking and re.fullmatch(r"(\w+_)?logits|self|self\.\w*head", subject):
            yield "asks for a type"
    start = min((head.lineno for head in heads), default=0)
    for node in nodes if heads else ():
        if start < getattr(node, "lineno", 0) <= max(loss.lineno for loss in losses):
            is_update = isinstance(node, ast.AugAssign)
            is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            is_method = isinstance(node, ast.Attribute) and re.fullmatch(r"[a-z]\w*_", node.attr)
            if (is_update or is_store or is_method) and "hidden" in ast.unparse(node):
                yield "changes the hidden states"


def test_no_forward_of_transformers_can_tell():
    assert set(habits_of(ast.parse(textwrap.dedent(inspect.getsource(Own.forward))))) == {
        "takes two losses",
        "changes a mode",
        "asks for a type",
        "changes the hidden states",
    }
    habits = {name: set(habits_of(forward)) for name, forward in forwards_of_transformers()}
    assert len(habits) > 150
    assert {name: found for name, found in habits.items() if found} == {}
