"""Runs TRL's SFT and then its DPO on Python's help text, with and without torch_ext.

SFT learns to continue a passage. DPO then learns to prefer the true continuation to that of
another passage. Without --model, the model is a small Llama that reads bytes.
"""

import argparse
import copy
import statistics
import tempfile
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl

import torch_ext as tx
from examples.finetune_llama import SIZES, Curve, Size, make_config, report

PRETRAINED_RATES = {"SFT": 5e-5, "DPO": 2e-6}


def load(name: str | None, size: Size) -> tuple[Any, Any]:
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return model, tokenizer
    tokenizer, config = transformers.ByT5Tokenizer(), make_config(size, is_mixture=False)
    config.vocab_size = len(tokenizer)
    return transformers.AutoModelForCausalLM.from_config(config), tokenizer


def make_datasets(tokenizer: Any, length: int) -> dict[str, Any]:
    """A passage has about `length` tokens, and its first two thirds are the prompt."""
    words = " ".join(topics.values()).split()
    sample = tokenizer(" ".join(words[:1000]), verbose=False).input_ids
    step = max(1000 * length // len(sample) // 3, 1)
    starts = range(0, len(words) - 3 * step, step)
    prompts = [" ".join(words[i : i + 2 * step]) for i in starts]
    true = [" " + " ".join(words[i + 2 * step : i + 3 * step]) for i in starts]
    others = true[len(true) // 2 :] + true[: len(true) // 2]
    return {
        "SFT": datasets.Dataset.from_dict({"prompt": prompts, "completion": true}),
        "DPO": datasets.Dataset.from_dict({"prompt": prompts, "chosen": true, "rejected": others}),
    }


def train(
    kind: str, model: Any, converted: bool, options: dict[str, Any], **parts: Any
) -> tuple[Curve, float]:
    """Gives the curve, and the tokens of a mean step over the time of the median one."""
    curve = Curve()
    if kind == "DPO":
        parts["ref_model"] = copy.deepcopy(model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(trl, f"{kind}Config")(folder, **options)
        trainer = getattr(trl, f"{kind}Trainer")(model, args=arguments, callbacks=[curve], **parts)
        if converted:
            tx.nn.convert_trainer(trainer)  # The one line that torch_ext adds.
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    tokens = max(row.get("num_tokens", 0) for row in trainer.state.log_history)
    return curve, 1000 * tokens / len(curve.losses) / statistics.median(curve.milliseconds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"expected --steps of at least 1, got {args.steps}")
    size = SIZES["small" if args.device == "cpu" else "large"]
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    initial, tokenizer = load(args.model, size)
    data = make_datasets(tokenizer, size.context)
    options = {"max_steps": args.steps, "warmup_steps": args.steps // 5, "logging_steps": 1}
    options |= {"per_device_train_batch_size": size.batch, "max_length": None}
    options |= {"bf16": args.device == "cuda", "use_cpu": args.device == "cpu"}
    options |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}

    weights = dict.fromkeys(["stock", "converted"], initial.state_dict())
    for kind, dataset in data.items():
        options["learning_rate"] = PRETRAINED_RATES[kind] if args.model else size.learning_rate / 5
        curves, speeds = {}, {}
        for name in weights:
            # A trainer leaves its head on the model, so each gets a new one.
            model = copy.deepcopy(initial)
            model.load_state_dict(weights[name])
            parts = {"train_dataset": dataset, "processing_class": tokenizer}
            curves[name], speeds[name] = train(kind, model, name == "converted", options, **parts)
            weights[name] = model.state_dict()
        print(f"\n{kind}")
        report(curves, args.steps)
        print(", ".join(f"{name}: {speed:,.0f} tokens/s" for name, speed in speeds.items()))


if __name__ == "__main__":
    main()
