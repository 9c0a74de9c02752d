"""Hugging Face's Trainer with LoRA, checkpointing and gradient accumulation, saved and resumed."""

import copy

import peft
import pytest
import torch
import transformers

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate


def train(model, samples, folder, bf16, resume=None):
    """Returns the losses, and how far each trained parameter moved."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    start = {name: p.detach().clone() for name, p in trained.items()}
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=1e-2,
        adam_epsilon=1e-3,  # With less, the sign of a gradient near 0 decides a whole step.
        bf16=bf16,
        use_cpu=model.device.type == "cpu",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=resume)
    losses = torch.tensor([row["loss"] for row in trainer.state.log_history if "loss" in row])
    return {"losses": losses, **{name: p.detach() - start[name] for name, p in trained.items()}}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_saved_and_resumed(device, dtype, tmp_path):
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False
    )
    initial = peft.get_peft_model(models.build(models.llama, device), config)
    samples = [{"input_ids": row, "labels": row} for row in models.tokens("cpu", rows=16)]

    def run(name, prepare, bf16=dtype == torch.bfloat16, resume=None):
        return train(prepare(copy.deepcopy(initial)), samples, tmp_path / name, bf16, resume)

    exact = run("exact", torch.nn.Module.double, bf16=False)
    stock = run("stock", lambda model: model)
    assert_as_accurate(run("ours", tx.nn.convert), stock, exact, dtype)

    saved = str(tmp_path / "ours/checkpoint-2")
    with count_products() as products:
        resumed = run("resumed", tx.nn.convert, resume=saved)
    # Two steps of two batches, through two layers, each of which is computed again.
    assert products.adapted_mlps == 16
    assert_as_accurate(resumed, stock, exact, dtype)
    resumed_as_stock = run("resumed as stock", lambda model: model, resume=saved)
    assert_as_accurate(resumed_as_stock, stock, exact, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_loss_under_gradient_accumulation(device, dtype, tmp_path):
    initial = models.build(models.gemma2, device)
    # Batches with other numbers of targets show whether num_items_in_batch is honoured.
    samples = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(len(row)) < index, -100)}
        for index, row in enumerate(models.tokens("cpu", rows=16))
    ]
    bf16 = dtype == torch.bfloat16
    exact = train(copy.deepcopy(initial).double(), samples, tmp_path / "exact", False)
    stock = train(copy.deepcopy(initial), samples, tmp_path / "stock", bf16)
    ours, logits = tx.nn.convert(initial, fuse_loss=True), []
    ours.register_forward_hook(lambda _, __, output: logits.append(output.logits))
    assert_as_accurate(train(ours, samples, tmp_path / "ours", bf16), stock, exact, dtype)
    assert logits == [None] * 8


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        output = model(**inputs)
        return output.loss + output.logits.square().mean()


@pytest.mark.parametrize(
    ("kind", "options", "is_fused"),
    [
        (transformers.Trainer, {}, True),
        (transformers.Trainer, {"label_smoothing_factor": 0.1}, False),
        (ReadsLogits, {}, False),
    ],
)
@pytest.mark.parametrize("builds_anew", [False, True])
def test_convert_trainer(device, kind, options, is_fused, builds_anew, tmp_path):
    initial = models.build(models.llama, device)
    samples = [{"input_ids": row, "labels": row} for row in models.tokens("cpu", rows=16)]
    options |= {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    options |= {"use_cpu": device == "cpu", "disable_tqdm": True, "save_strategy": "no"}

    def run(change):
        make = {"model_init": lambda: copy.deepcopy(initial)}
        trainer = kind(
            args=transformers.TrainingArguments(tmp_path, **options),
            train_dataset=samples,
            **(make if builds_anew else {"model": copy.deepcopy(initial)}),
        )
        change(trainer).train()
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        return torch.tensor(losses), trainer.model.state_dict()

    with count_products() as products:
        ours = run(tx.nn.convert_trainer)
    torch.testing.assert_close(ours, run(lambda trainer: trainer), rtol=1e-3, atol=1e-5)
    assert (products.losses, products.mlps) == (2 * is_fused, 4)


def test_a_later_trainer_gets_its_logits_back(tmp_path):
    model, tokens = models.build(models.llama, "cpu").train(), models.tokens("cpu")
    for kind in (transformers.Trainer, ReadsLogits):
        tx.nn.convert_trainer(kind(model, transformers.TrainingArguments(tmp_path, use_cpu=True)))
        assert (model(tokens, labels=tokens).logits is None) == (kind is transformers.Trainer)


def test_convert_trainer_takes_only_a_trainer():
    with pytest.raises(
        TypeError, match=r"expected trainer to be a transformers.Trainer, got Linear"
    ):
        tx.nn.convert_trainer(torch.nn.Linear(2, 2))
