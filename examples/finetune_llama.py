"""Fine-tunes a Llama-family model on Python's help text, with Hugging Face's Trainer.

Without --model, it trains a model that is built from a config and reads bytes, and downloads
nothing: a Llama, or with --mixture a Qwen3-MoE. --lora needs PEFT, and --qlora bitsandbytes too.
"""

import argparse
import hashlib
import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import torch_ext as tx


@dataclass(frozen=True)
class Size:
    """A pretrained model has its own width and depth."""

    width: int
    depth: int
    context: int
    batch: int
    learning_rate: float


SIZES = {
    "small": Size(width=64, depth=2, context=64, batch=4, learning_rate=5e-3),
    "large": Size(width=1024, depth=6, context=512, batch=32, learning_rate=3e-4),
}
PRETRAINED_LEARNING_RATE = 5e-5
RANK, ADAPTERS_LEARN_FASTER_BY = 16, 4
EXPERTS, EXPERTS_PER_TOKEN = 8, 2


class Curve(transformers.TrainerCallback):
    """Each step's loss and time. Trainer has read the loss by then, so the device has caught up."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.times: list[float] = []
        #: Of the trained weights, under --repeat.
        self.digest = ""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self.losses.append(kwargs["logs"]["loss"])
            self.times.append(time.perf_counter())

    @property
    def milliseconds(self) -> list[float]:
        return [1000 * (end - start) for start, end in itertools.pairwise(self.times)]


def make_config(size: Size, is_mixture: bool) -> Any:
    shared: dict[str, Any] = {
        "vocab_size": 256,
        "hidden_size": size.width,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    }
    if not is_mixture:
        return transformers.LlamaConfig(
            **shared, num_hidden_layers=size.depth, intermediate_size=4 * size.width
        )
    return transformers.Qwen3MoeConfig(
        **shared,
        num_hidden_layers=2,
        num_experts=EXPERTS,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        moe_intermediate_size=max(size.width // 2, 64),
        norm_topk_prob=True,
    )


def load_model(args: argparse.Namespace, size: Size) -> Any:
    # The fused attention kernels add up their gradients in no fixed order.
    options: dict[str, Any] = {
        "dtype": torch.float32,
        "attn_implementation": "eager" if args.repeat else None,
    }
    loader = transformers.AutoModelForCausalLM
    if args.adapt == "qlora":
        options["device_map"] = {"": args.device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4"
        )
    if args.model:
        return loader.from_pretrained(args.model, **options)
    with torch.device(args.device):
        model = loader.from_config(
            make_config(size, args.mixture), attn_implementation=options["attn_implementation"]
        )
    if args.adapt != "qlora":
        return model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return loader.from_pretrained(folder, **options)


def with_adapters(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def check_adapter(trained: Any, args: argparse.Namespace, size: Size, batch: Any) -> None:
    """Saves it, and loads it into a model that was never converted."""
    import peft

    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        trained.save_pretrained(folder := args.save or scratch)
        stock = peft.PeftModel.from_pretrained(load_model(args, size).to(args.device), folder)
    batch = {name: x.to(args.device) for name, x in batch.items()}
    with torch.no_grad():
        losses = [model.train()(**batch).loss for model in (trained, stock)]
    print(f"loss with the trained adapter: {losses[0]:.4f}, in a stock model: {losses[1]:.4f}")


def digest_of(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def load_samples(name: str | None, size: Size) -> list[dict[str, torch.Tensor]]:
    text = "\n".join(topics.values())
    if name:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(text, verbose=False).input_ids
    else:
        tokens = list(text.encode())
    windows = torch.tensor(tokens).unfold(0, size.context, size.context)
    return [{"input_ids": window} for window in windows]


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Cuts each batch to a length of its own, as padding to the longest sample would leave it."""
    tokens = torch.stack([sample["input_ids"] for sample in samples])
    length = tokens.shape[1] - int(tokens.sum()) % (tokens.shape[1] // 2)
    return dict.fromkeys(["input_ids", "labels"], tokens[:, :length].contiguous())


def finetune(args: argparse.Namespace, samples: Any, size: Size, converted: bool) -> Curve:
    """Every run starts from the same weights and sees the same batches."""
    transformers.set_seed(0)
    model = load_model(args, size)
    if args.adapt:
        model = with_adapters(model)
    if converted:
        tx.nn.convert(model, fuse_loss=True)  # The one line that torch_ext adds.
    curve = Curve()
    rate = PRETRAINED_LEARNING_RATE if args.model else size.learning_rate
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=size.batch,
            dataloader_drop_last=True,
            learning_rate=rate * (ADAPTERS_LEARN_FASTER_BY if args.adapt else 1),
            warmup_steps=args.steps // 5,
            gradient_checkpointing=True,
            bf16=args.device == "cuda",
            use_cpu=args.device == "cpu",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate, samples, callbacks=[curve])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    if args.repeat:
        curve.digest = digest_of(model)
    if args.adapt and converted:
        check_adapter(model, args, size, collate(samples[: size.batch]))
    return curve


def report(curves: dict[str, Curve], steps: int) -> None:
    columns = {f"{name} loss": curve.losses for name, curve in curves.items()}
    columns |= {f"{name} ms": curve.milliseconds for name, curve in curves.items()}
    print("step", *(f"{heading:>15}" for heading in columns))
    for step in sorted({1, *range(steps, 0, -max(steps // 10, 1))}):
        cells = (f"{v[step - 1]:15.{4 if 'loss' in name else 1}f}" for name, v in columns.items())
        print(f"{step:4}", *cells)
    for name, curve in curves.items():
        print(f"{name}: median step {statistics.median(curve.milliseconds):.1f} ms")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a pretrained model's name or folder")
    source.add_argument("--mixture", action="store_true", help="build a mixture of experts")
    adapt = parser.add_mutually_exclusive_group()
    for name, what in {"lora": "train adapters", "qlora": "the same, on 4-bit weights"}.items():
        adapt.add_argument(f"--{name}", dest="adapt", action="store_const", const=name, help=what)
    parser.add_argument("--save", help="a folder for the trained adapter")
    parser.add_argument("--compare", action="store_true", help="train the stock model too")
    parser.add_argument("--repeat", action="store_true", help="train twice, for the same bits")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--size", choices=SIZES, help="default: small on a CPU, else large")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(argv)
    size = SIZES[args.size or ("small" if args.device == "cpu" else "large")]
    if args.steps < 1:
        parser.error(f"expected --steps of at least 1, got {args.steps}")

    if args.save and not args.adapt:
        parser.error("expected --lora or --qlora beside --save")

    samples = load_samples(args.model, size)
    names = ["stock", "converted"] if args.compare else ["converted"]
    if args.repeat:
        # For PyTorch's own operators, such as the embedding's gradient. Ours need no switch.
        torch.use_deterministic_algorithms(True, warn_only=True)
    curves = {name: finetune(args, samples, size, name == "converted") for name in names}
    report(curves, args.steps)
    if args.repeat:
        first, second = curves["converted"].digest, finetune(args, samples, size, True).digest
        if first != second:
            raise SystemExit(f"two converted runs end with different weights: {first}, {second}")
        print(f"two converted runs end with the same bits in every weight: {first}")


if __name__ == "__main__":
    main()
