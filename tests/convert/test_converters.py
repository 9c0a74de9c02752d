"""The table of converters, which convert, revert and coverage walk."""

import pickle

import pytest
import torch
from torch import nn

import torch_ext as tx
from tests.helpers import models
from tests.helpers.support import run_python
from torch_ext._swap.classes import swap_class
from torch_ext._swap.converter import BlockConverter
from torch_ext._swap.converters import CONVERTERS
from torch_ext._swap.obstacles import Obstacle, report


class Gram(nn.Module):
    def forward(self, x):
        return x @ x.T


class FusedGram(Gram):
    _original = Gram

    def forward(self, x):
        obstacle = Obstacle("is paused", "resume it") if self.paused else None
        report(self, "Gram", obstacle)
        return super().forward(x) if obstacle else tx.gemm(x, x.T)


class GramConverter(BlockConverter):
    plurals = {"Gram": "Gram matrices"}  # noqa: RUF012

    def match(self, conversion):
        return [x for x in conversion.model.modules() if conversion.blocks and type(x) is Gram]

    def apply(self, conversion, module):
        swap_class(module, FusedGram)
        module.paused = False

    def undo(self, model, module):
        vars(module).pop("paused", None)
        super().undo(model, module)

    def is_converted(self, module):
        return isinstance(module, FusedGram)

    def explain_miss(self, run, module):
        return Obstacle("is a stock Gram", "fuse it") if isinstance(module, Gram) else None


@pytest.fixture
def gram_converter():
    CONVERTERS.append(converter := GramConverter())
    yield
    CONVERTERS.remove(converter)


@pytest.mark.usefixtures("gram_converter")
def test_a_new_converter_is_matched_applied_explained_and_undone():
    model, x = nn.Sequential(Gram(), nn.Linear(4, 4), Gram()), torch.randn(4, 4)
    expected = model(x)
    assert type(tx.nn.convert(model, blocks=False)[0]) is Gram
    assert [type(each) for each in tx.nn.convert(model)] == [FusedGram, tx.nn.Linear, FusedGram]
    torch.testing.assert_close(model(x), expected)

    model[2].paused = True
    assert str(tx.nn.coverage(model, x)).splitlines() == [
        "Fused: 1 of 2 Gram matrices",
        "module  class      not fused  reason     cure",
        "2       FusedGram  Gram       is paused  resume it",
        "66.7% of 384 matrix FLOPs reach torch_ext",
        "module  class      share  reason           cure",
        "2       FusedGram  33.3%  is a stock Gram  fuse it",
    ]

    assert [type(each) for each in tx.nn.revert(model)] == [Gram, nn.Linear, Gram]
    assert not hasattr(model[0], "paused")


def test_experts_are_counted():
    pytest.importorskip("transformers.integrations.moe")
    model = tx.nn.convert(models.build(models.causal("Mixtral"), "cpu"))
    summary = tx.nn.coverage(model, models.tokens("cpu")).summary
    assert summary == "Fused: 2 of 2 experts, 5 of 5 norms, 2 of 2 rotations"


@pytest.mark.parametrize(
    "first",
    [
        "import torch_ext, torch_geometric",
        "import torch_geometric, torch_ext",
        "pickle.loads(stored)",
    ],
)
def test_graph_layers_join_the_table_whatever_is_imported_first(first):
    geometric = pytest.importorskip("torch_geometric.nn")
    stored = pickle.dumps(type(tx.nn.convert(geometric.Linear(2, 2))))
    process = run_python(f"""
        import pickle, torch
        stored = {stored!r}
        {first}
        import torch_ext as tx
        from torch_geometric.nn import SAGEConv

        layer = tx.nn.convert(SAGEConv(2, 2))
        print(tx.nn.coverage(layer, torch.ones(2, 2), torch.tensor([[0], [1]])).summary)
    """)
    assert process.stdout.strip() == "Fused: 1 of 1 graph layers", process.stderr
    assert "could not make its operators known" not in process.stderr
