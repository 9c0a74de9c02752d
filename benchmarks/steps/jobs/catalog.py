"""The models and the settings of each job."""

from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# Llama-3.2-1B
LLAMA_1B: Config = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": LLAMA_3_ROPE | {"factor": 32.0},
}
# Llama-3.1-8B, cut to 8 of its 32 layers.
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
    "rope_parameters": LLAMA_3_ROPE | {"factor": 8.0},
}
QWEN3: Config = {
    "vocab_size": 151936,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
# Qwen3-0.6B
QWEN3_SMALL = QWEN3 | {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# Qwen3-1.7B, cut to 14 of its 28 layers.
QWEN3_CHAT = QWEN3_SMALL | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 14}
# Qwen3-30B-A3B, cut to 4 of its 48 layers.
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Job:
    config: Config
    batch: int = 4
    context: int = 2048
    checkpointed: bool = False
    lora: bool = False
    # Those of a mixture have none otherwise.
    adapts_experts: bool = False
    nf4: bool = False
    # One at which the losses of three steps tell of the gradients. Adapters start at zero and need
    # more, and the widest model would learn its batch by heart.
    rate: float = 1e-4
    # The share of each row, from its start, that has no labels.
    prompt: float = 0
    # These two change nothing for the bf16 peers, so their runs are those of the job `base`.
    other_gpus: bool = False
    fp8: bool = False
    base: str | None = None

    def resized(self, **sizes: int) -> "Job":
        return replace(self, config=self.config | sizes)

    def estimated_bytes(self, *, has_optimizer: bool, keeps_logits: bool) -> int:
        """A generous guess at a step's peak. It only decides how many share the GPU."""
        config, tokens = self.config, self.batch * self.context
        hidden, layers, vocabulary = (
            config[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size")
        )
        inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        heads = config["num_attention_heads"] * config["head_dim"]
        weights = layers * hidden * (4 * heads + 3 * inner * config.get("num_experts", 1))
        weights += vocabulary * hidden * (1 if config["tie_word_embeddings"] else 2)
        copies = 1 if self.lora else 4 if has_optimizer else 2
        saved = (4 * inner + hidden) * config.get("num_experts_per_tok", 1) + 6 * (hidden + heads)
        saved *= min(layers, 3) if self.checkpointed else layers
        logits = vocabulary * (7 if keeps_logits else 2)
        return int(2 * (weights * copies + tokens * (saved + logits)))


JOBS = {
    "llama-1b": Job(LLAMA_1B),
    "qwen3-0.6b": Job(QWEN3_SMALL),
    "llama-8b": Job(LLAMA_8B, rate=2e-5),
    "qwen3-moe": Job(QWEN3_MOE),
    "checkpointed": Job(LLAMA_1B, checkpointed=True),
    "short": Job(QWEN3_SMALL, batch=1, context=512),
    "lora-1b": Job(LLAMA_1B, lora=True, rate=1e-3),
    "lora-8b": Job(LLAMA_8B, lora=True, rate=1e-3),
    "chat": Job(QWEN3_CHAT, batch=2, checkpointed=True, lora=True, rate=1e-3, prompt=0.6),
    "qlora-8b": Job(LLAMA_8B, batch=1, checkpointed=True, lora=True, rate=1e-3, nf4=True),
    "lora-moe": Job(QWEN3_MOE, lora=True, rate=1e-3, adapts_experts=True),
    "lora-moe-attention": Job(QWEN3_MOE, lora=True, rate=1e-3),
    "other-gpus": Job(LLAMA_1B, other_gpus=True, base="llama-1b"),
    "other-gpus-moe": Job(QWEN3_MOE, other_gpus=True, base="qwen3-moe"),
    "llama-1b-fp8": Job(LLAMA_1B, fp8=True, base="llama-1b"),
    "llama-8b-fp8": Job(LLAMA_8B, rate=2e-5, fp8=True, base="llama-8b"),
}
