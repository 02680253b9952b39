"""Untrained models, for the widths and kinds of layer that no small checkpoint has."""

from pathlib import Path
from typing import Any

import torch
import transformers

from logitpack.errors import InputError

_COMMON = {"tie_word_embeddings": True, "max_position_embeddings": 8192}
_LLAMA_3_2_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
}
KINDS: dict[str, dict[str, Any]] = {
    "1b": _LLAMA_3_2_1B,
    "wide": _LLAMA_3_2_1B | {"num_hidden_layers": 6},
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    # Three of every four layers are gated DeltaNet.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 20,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
}


def save(kind: str, folder: Path, tokenizer_name: str) -> int:
    """The weights are bfloat16, as published ones are. Returns their number."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use; name a new or empty folder")
    if (family := KINDS[kind]["model_type"]) not in transformers.CONFIG_MAPPING:
        raise InputError(f"this version of transformers lacks {family}; upgrade it")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
    settings: dict[str, Any] = {"vocab_size": len(tokenizer)} | KINDS[kind] | _COMMON | ids
    torch.manual_seed(0)
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(**settings), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())
