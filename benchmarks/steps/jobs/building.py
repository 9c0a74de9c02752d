"""A job's model and batch, with the same values for every contender."""

import gc
import importlib
import tempfile
import zlib
from typing import Any

import torch
from torch import Tensor

from benchmarks.steps.jobs.catalog import Job

IGNORED = -100
LORA: dict[str, Any] = {
    "r": 16,
    "lora_alpha": 16,
    "target_modules": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
}


def randomize(model: Any, part: str = "") -> None:
    """Seeds each matrix by its name, since the peers' classes draw in orders of their own."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and part in name:
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            weight.detach().normal_(std=0.02, generator=generator)


def make_batch(job: Job, device: str) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(job.config["vocab_size"], (job.batch, job.context), generator=generator)
    labels = tokens.clone()
    labels[:, : int(job.prompt * job.context)] = IGNORED
    return tokens.to(device), labels.to(device)


def plain_model(job: Job, device: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(**job.config, use_cache=False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    randomize(model)
    return model


def quantize(model: Any) -> None:
    """As `from_pretrained` does for QLoRA, without the way over the disk."""
    bnb = importlib.import_module("bitsandbytes.nn")
    layers = model.model.layers
    for name, layer in list(layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.in_features, layer.out_features
            small = bnb.LinearNF4(*sizes, bias=False, compute_dtype=torch.bfloat16, device="meta")
            small.weight = bnb.Params4bit(layer.weight.data, quant_type="nf4", module=small)
            layers.set_submodule(name, small.to(layer.weight.device))
    model.is_loaded_in_4bit = True


def stock_model(job: Job, device: str) -> Any:
    model = plain_model(job, device)
    if job.nf4:
        quantize(model)
    if job.checkpointed:
        model.gradient_checkpointing_enable()
    if job.lora:
        import peft

        options: dict[str, Any] = LORA | {"task_type": "CAUSAL_LM"}
        if "num_experts" in job.config:
            options["target_modules"] = LORA["target_modules"][:4]
        if job.adapts_experts:
            options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        with torch.device(device):
            model = peft.get_peft_model(model, peft.LoraConfig(**options))
        randomize(model, "lora_A")
    return model.train()


def save_tokenizer(size: int, folder: str) -> None:
    """Unsloth needs one, and changes the rows of the embedding that it has no words for."""
    import transformers

    tokenizers = importlib.import_module("tokenizers")
    special = {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad")}
    words = [*special.values(), *map(str, range(size - len(special)))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), **special
    ).save_pretrained(folder)


def unsloth_model(job: Job, device: str) -> Any:
    loader = importlib.import_module("unsloth").FastLanguageModel
    options = {"max_seq_length": job.context, "use_gradient_checkpointing": job.checkpointed}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        plain_model(job, device).save_pretrained(folder)
        gc.collect()
        torch.cuda.empty_cache()
        save_tokenizer(job.config["vocab_size"], folder)
        model, _ = loader.from_pretrained(
            folder, dtype=torch.bfloat16, load_in_4bit=job.nf4, fix_tokenizer=False, **options
        )
    model = loader.get_peft_model(model, **LORA, **options)
    randomize(model, "lora_A")
    loader.for_training(model, use_gradient_checkpointing=job.checkpointed)
    return model.train()
