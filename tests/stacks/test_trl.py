"""TRL's trainers after convert_trainer: the same weights after some steps, and the same logs."""

import copy
import math

import peft
import pytest
import tokenizers
import torch
import transformers

import torch_ext as tx
from tests.helpers import models
from tests.helpers.support import assert_as_accurate

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("rewrites_of_a_gpu")
QWEN = models.causal("Qwen3", head_dim=16)
WORDS = ["<pad>", "<bos>", "<eos>", *(f"w{i}" for i in range(models.VOCABULARY - 3))]
TIMES = ("runtime", "per_second", "time", "mfu", "flos")


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {f"{role}_token": f"<{role}>" for role in ("pad", "bos", "eos")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def make_dataset(*columns):
    generator = torch.Generator().manual_seed(0)

    def text(row):
        words = torch.randint(3, len(WORDS), (3 + row % 5,), generator=generator)
        return "".join(f" {WORDS[i]}" for i in words)

    return datasets.Dataset.from_dict({name: [*map(text, range(16))] for name in columns})


def reward(completions, **_):
    return [float(text.count("1")) for text in completions]


# The trainer, the dataset's columns, and the options.
KINDS = {
    "packed": ("SFT", ["text"], {"packing": True, "packing_strategy": "wrapped", "max_length": 12}),
    "completions": ("SFT", ["prompt", "completion"], {}),
    "dpo": ("DPO", ["prompt", "chosen", "rejected"], {}),
    "grpo": (
        "GRPO",
        ["prompt"],
        {"num_generations": 4, "max_completion_length": 6, "temperature": 0.8, "beta": 0.1},
    ),
}


def make_trainer(kind, model, folder, lora=False, **changes):
    name, columns, options = KINDS[kind]
    # GRPO loads its reference by the model's name.
    model.save_pretrained(folder)
    model.config._name_or_path = str(folder)
    shared = {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4, "bf16": False}
    shared |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "save_strategy": "no"}
    shared |= {"use_cpu": model.device.type == "cpu", "disable_tqdm": True, "report_to": "none"}
    arguments = getattr(trl, f"{name}Config")(str(folder), **shared | options | changes)
    extra = {"reward_funcs": reward} if name == "GRPO" else {}
    if lora:
        extra["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear")
    elif name == "DPO":
        extra["ref_model"] = copy.deepcopy(model)
    torch.manual_seed(0)
    return getattr(trl, f"{name}Trainer")(
        model,
        args=arguments,
        train_dataset=make_dataset(*columns),
        processing_class=make_tokenizer(),
        **extra,
    )


def train(trainer):
    """Each logged figure, and how far each trained parameter moved."""
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    start = {name: p.detach().clone() for name, p in trained.items()}
    torch.manual_seed(0)
    trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    names = [name for name in rows[0] if not any(word in name for word in TIMES)]
    logs = {name: torch.tensor([float(row[name]) for row in rows]) for name in names}
    return logs, {name: p.detach() - start[name] for name, p in trained.items()}


@pytest.fixture
def heads(monkeypatch):
    """Who computed the log-probabilities in each call."""
    calls = []

    def count(owner, name, who):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(who) or stock(*a, **k))

    count(tx._swap.trl_head, "linear_logprobs", "ours")
    count(trl.trainer.utils._ChunkedLogProbFunction, "apply", "trl")
    return calls


def check_beside_stock(kind, model, folder, heads, lora=False, who="ours", **changes):
    ours, stock = (make_trainer(kind, copy.deepcopy(model), folder, lora, **changes) for _ in "ab")
    assert tx.nn.convert_trainer(ours) is ours
    expected = train(stock)
    assert set(heads) == {"trl"}
    heads.clear()
    torch.testing.assert_close(train(ours), expected, rtol=2e-3, atol=2e-5)
    assert set(heads) == {who}
    assert any(x.any() for x in expected[1].values())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_weights_and_logs(device, kind, lora, tmp_path, heads):
    check_beside_stock(kind, models.build(QWEN, device), tmp_path, heads, lora)


def test_a_scale_before_a_cap(device, tmp_path, heads):
    model = models.build(models.causal("Cohere", logit_scale=3.0), device)
    model.config.final_logit_softcapping = 0.5
    check_beside_stock("dpo", model, tmp_path, heads)


def test_what_we_do_not_offer_stays_with_trl(device, tmp_path, heads):
    model = models.build(QWEN, device)
    check_beside_stock("dpo", model, tmp_path, heads, who="trl", use_weighting=True)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_dpo_in_bf16_starts_at_log_2(device, lora, stored, tmp_path, heads):
    model = models.build(QWEN, device).to(stored)
    trainer = make_trainer("dpo", model, tmp_path, lora, bf16=True, max_steps=1)
    logs, _ = train(tx.nn.convert_trainer(trainer))
    assert logs["rewards/chosen"].item() == logs["rewards/rejected"].item() == 0
    assert logs["loss"].item() == pytest.approx(math.log(2), abs=1e-6)
    assert heads == ["ours", "ours"]


def test_sft_in_bf16(device, tmp_path):
    model = models.build(QWEN, device)

    def run(dtype, change=lambda trainer: trainer, **options):
        own = copy.deepcopy(model).to(dtype)
        logs, moves = train(change(make_trainer("completions", own, tmp_path, **options)))
        return moves | {name: logs[name] for name in ("loss", "entropy")}

    ours = run(torch.float32, tx.nn.convert_trainer, bf16=True)
    assert_as_accurate(ours, run(torch.float32, bf16=True), run(torch.float32), torch.bfloat16)


def test_a_support_set_stays_with_trl(device, tmp_path, heads):
    model, tokens = models.build(QWEN, device), models.tokens(device)
    tx.nn.convert_trainer(make_trainer("completions", model, tmp_path))
    output = model(tokens, labels=tokens, fused_lm_head=True, support_ids=tokens.unsqueeze(-1))
    assert heads == ["trl"]
    assert not output.log_probs.any()


def test_a_head_in_fp32(device, tmp_path, heads, recwarn):
    model = models.build(QWEN, device)
    check_beside_stock("grpo", model, tmp_path, heads, cast_lm_head_to_fp32=True)
    assert not [each for each in recwarn if "torch_ext" in str(each.message)]


def test_a_precomputed_reference_warns(tmp_path):
    trainer = make_trainer(
        "dpo", models.build(QWEN, "cpu"), tmp_path, precompute_ref_log_probs=True
    )
    with pytest.warns(UserWarning, match="precompute_ref_log_probs"):
        tx.nn.convert_trainer(trainer)


def test_an_unknown_version_keeps_its_head(tmp_path, heads, monkeypatch):
    trainer = make_trainer("completions", models.build(QWEN, "cpu"), tmp_path, max_steps=1)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="keeps TRL's own head"):
        kernel = trl.trainer.utils._ChunkedLogProbFunction
        patch.setattr(kernel, "forward", lambda ctx, hidden, weight: None)
        tx.nn.convert_trainer(trainer)
    train(trainer)
    assert set(heads) == {"trl"}
    assert isinstance(trainer.model.lm_head, tx.nn.Linear)


@pytest.mark.parametrize("has_trained", [False, True])
def test_revert_gives_trl_its_head_back(tmp_path, heads, has_trained):
    model = models.build(QWEN, "cpu")
    trainer = tx.nn.convert_trainer(make_trainer("completions", model, tmp_path, bf16=True))
    if has_trained:
        train(trainer)
    heads.clear()
    tokens = models.tokens("cpu")
    tx.nn.revert(model)(input_ids=tokens, labels=tokens, fused_lm_head=True)
    assert heads == ["trl"]
