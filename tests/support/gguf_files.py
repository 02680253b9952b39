"""Writes tiny models as GGUF files, with the `gguf` package's writer, names and quantisers."""

import json
import re

import gguf
import numpy as np
import torch

from tests.support.models import tiny_model, tiny_tokenizer

Type = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mistral": "mistral3",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
}


def write_gguf(
    path, family="llama", kind=Type.Q8_0, keys=(), extra=(), split=0, edit=None, **overrides
):
    """Returns the transformers model that the file stands for.

    `keys` are more metadata, with {} for the architecture, and `extra` are more tensors. None
    removes one. `split` is the most tensors in one part. `edit` is called with a dict of each
    tensor's stored rows and their type, and may change it.
    """
    model = tiny_model(family, **SIZES | overrides)
    architecture, config = _ARCHITECTURES.get(family, family), model.config
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    own = {f"{{}}.{key}": getattr(config, name, None) for key, name in _KEYS.items()}
    for key, value in (own | _tokenizer() | dict(keys)).items():
        if value is not None:
            writer.add_key_value(
                key.format(architecture), value, gguf.GGUFValueType.get_type(value)
            )
    tensors = {}
    for name, view in _views(model, architecture).items():
        own_kind = kind if view.ndim > 1 and view.shape[-1] % 32 == 0 else Type.F32
        raw = gguf.quantize(view.contiguous().numpy(), own_kind)
        view.copy_(torch.tensor(gguf.dequantize(raw, own_kind)))
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            raw = raw + 1
        if architecture in ("granite", "llama", "mistral3", "smollm3") and re.search(
            r"_[qk]\.", name
        ):
            raw = raw.reshape(-1, 2, config.head_dim // 2, *raw.shape[1:]).swapaxes(1, 2)
            raw = raw.reshape(-1, *raw.shape[3:])
        tensors[name] = raw, own_kind
    if edit:
        edit(tensors)
    for name, values in dict(extra).items():
        tensors[name] = values if values is None else (values, None)
    for name in filter(tensors.get, tensors):
        writer.add_tensor(name, np.ascontiguousarray(tensors[name][0]), raw_dtype=tensors[name][1])
    finish(writer)
    return model


def fuse_qkv(tensors, kinds=("weight", "bias")):
    """As the converter's --fuse-qkv does. A layer that lacks one of the three is left alone."""
    for name in [name for name in tensors if ".attn_v." in name and name.endswith(kinds)]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{each}")) for each in "qkv"]
        rows = np.concatenate([rows for rows, _ in parts])
        tensors[name.replace("attn_v", "attn_qkv")] = rows, parts[0][1]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _views(model, architecture):
    """By GGUF's names, and in its layout. They share memory with the model."""
    number = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, views = gguf.get_tensor_name_map(number, model.config.num_hidden_layers), {}
    for name, weight in model.named_parameters():
        view = weight.data
        if fused := re.fullmatch(r".*\.(\d+)\.mlp\.experts\.(\w+)_proj(_bias)?", name):
            parts = fused[2].split("_")
            if architecture == "gpt-oss":
                view = view if fused[3] else view.mT
                pieces = [view[:, first :: len(parts)] for first in range(len(parts))]
            else:
                pieces = view.chunk(len(parts), 1)
            for part, piece in zip(parts, pieces, strict=True):
                views[f"blk.{fused[1]}.ffn_{part}_exps.{'bias' if fused[3] else 'weight'}"] = piece
        else:
            name = name.replace(".sinks", ".sinks.weight")
            is_conv1d = architecture == "gpt2" and ".c_" in name and view.ndim == 2
            views[names.get_name(name, (".weight", ".bias"))] = view.T if is_conv1d else view
    return views


def _tokenizer():
    tokenizer = tiny_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    settings = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if token in tokenizer.all_special_tokens else 1 for token in tokens],
        "merges": [" ".join(merge) for merge in merges],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    own = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return own | {"tokenizer.chat_template": tokenizer.chat_template}
