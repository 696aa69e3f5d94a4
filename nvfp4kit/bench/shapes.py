"""The shapes of well-known models, for benchmarks on random weights."""

from pathlib import Path
from typing import Any

import transformers

from nvfp4kit.errors import InputError

# model_type, layers, hidden size, MLP size, heads, key heads, head width, vocabulary, tied head
SHAPES: dict[str, tuple[Any, ...]] = {
    "smollm2-360m": ("llama", 32, 960, 2560, 15, 5, 64, 49152, True),
    "llama-3.2-1b": ("llama", 16, 2048, 8192, 32, 8, 64, 128256, True),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "qwen3-32b": ("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, False),
    "llama-70b": ("llama", 80, 8192, 28672, 64, 8, 128, 128256, False),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, False),
    "gpt-oss-20b": ("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, False),
    "gemma-3-1b": ("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262144, True),
    "gemma-3-12b": ("gemma3_text", 48, 3840, 15360, 16, 8, 256, 262208, True),
    "gemma-4-31b": ("gemma4_text", 60, 5376, 21504, 32, 16, 256, 262144, True),
    "phi-4-mini": ("phi3", 32, 3072, 8192, 24, 8, 128, 200064, True),
    "olmo-2-7b": ("olmo2", 32, 4096, 11008, 32, 32, 128, 100352, False),
    "qwen3.5-0.8b": ("qwen3_5_text", 24, 1024, 3584, 8, 2, 256, 248320, True),
    "qwen3.5-9b": ("qwen3_5_text", 32, 4096, 12288, 16, 4, 256, 248320, False),
    "nemotron-3-nano": ("nemotron_h", 52, 2688, 1856, 32, 2, 128, 131072, False),
}
_OTHER_SETTINGS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": {
        "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128,
        "max_position_embeddings": 131072,
    },
    "gemma-3-1b": {"sliding_window": 512},
    "gemma-3-12b": {"sliding_window": 1024},
    "gemma-4-31b": {
        "sliding_window": 1024, "global_head_dim": 512, "num_global_key_value_heads": 4,
        "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
    },
    "phi-4-mini": {"partial_rotary_factor": 0.75},
    "qwen3.5-0.8b": {"linear_num_value_heads": 16},
    "nemotron-3-nano": {
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5,
    },
    "qwen3-30b-a3b": {
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}  # fmt: skip
_FIELDS = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings",
)  # fmt: skip


def is_shape(name: str) -> bool:
    """A folder of that name comes first."""
    return name.lower() in SHAPES and not Path(name).exists()


def config_of(name: str) -> Any:
    if name.lower() not in SHAPES:
        raise InputError(f"{name!r} is not one of the shapes {', '.join(SHAPES)}")
    kind, *values = SHAPES[name.lower()]
    settings = dict(zip(_FIELDS, values, strict=True)) | _OTHER_SETTINGS.get(name.lower(), {})
    return transformers.AutoConfig.for_model(kind, **{"max_position_embeddings": 32768} | settings)


def layer_shapes(name: str) -> list[tuple[int, int]]:
    """N x K of a block's four matmuls: the output, q/k/v joined, gate/up joined, and down."""
    config = config_of(name).per_layer_config[0]
    hidden, inner, width = config.hidden_size, config.intermediate_size, config.head_dim
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    return [
        (hidden, heads * width),
        ((heads + 2 * key_heads) * width, hidden),
        (2 * inner, hidden),
        (hidden, inner),
    ]
