"""The config.json that a GGUF file's metadata stands for.

The reference is llama.cpp. A key that changes its result is applied or refused, and an absent key
has its default. Any other key is ignored, as it is there.
"""

import re

from logitpack.checkpoints.gguf.architectures import ARCHITECTURES
from logitpack.checkpoints.gguf.file import Contents
from logitpack.checkpoints.gguf.layouts import BIASES
from logitpack.checkpoints.gguf.metadata import Metadata, Settings
from logitpack.checkpoints.gguf.rotary import read_rotary
from logitpack.errors import InputError
from logitpack.families import describe
from logitpack.layers.quantization import dense

_EPSILONS = {
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def read_config(contents: Contents) -> Settings:
    metadata, entries = Metadata(contents), contents.entries
    _check_kind(contents, metadata)
    # The last layers may only draft further tokens.
    depth = metadata.size("block_count") - (metadata.optional_size("nextn_predict_layers") or 0)
    last = f"blk.{depth - 1}."
    if "token_embd.weight" not in entries or not any(name.startswith(last) for name in entries):
        raise InputError(f"{metadata.path} lacks its embedding or layers; convert the model again")
    width, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    vocab = entries["token_embd.weight"].shape[0]
    metadata.optional_size("vocab_size")  # The embedding decides, but a huge one shows damage.
    inner = metadata.optional_size("feed_forward_length")
    inner = inner or metadata.optional_size("expert_feed_forward_length")
    config: Settings = {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner or metadata.size("feed_forward_length"),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
        "head_dim": metadata.size("attention.key_length", width // heads),
        "max_position_embeddings": metadata.size("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
        **{name: metadata.number(key, 0) for key, name in _EPSILONS.items() if metadata.get(key)},
        **_experts(metadata, depth),
    }
    for token in ("bos", "eos"):
        config[f"{token}_token_id"] = contents.metadata.get(f"tokenizer.ggml.{token}_token_id")
    config["pad_token_id"] = None  # A family's default may lie outside this vocabulary.
    if metadata.architecture not in ("gemma4", "gpt2"):  # These have two rotations, and none.
        config |= read_rotary(metadata, config["head_dim"])
    if metadata.architecture != "gpt2":
        config["attention_bias"] = any(name.endswith("attn_output.bias") for name in entries)
    model_type, complete = ARCHITECTURES[metadata.architecture]
    config["model_type"] = model_type
    if complete:
        config |= complete(metadata, config)
    try:
        usual = describe(config).architecture.biases
    except InputError as error:
        raise InputError(f"{metadata.path} is read as if {error}") from error
    if extra := [kind for kind in BIASES if kind not in usual and _has_bias(contents, kind)]:
        config["extra_biases"] = extra
    return config


def _check_kind(contents: Contents, metadata: Metadata) -> None:
    if (kind := contents.metadata.get("general.type", "model")) != "model":
        raise InputError(f"{metadata.path} is of the type {kind!r}; give the GGUF of a whole model")
    if metadata.architecture not in ARCHITECTURES:
        raise InputError(
            f"{metadata.path} has the architecture {metadata.architecture!r}, and logitpack reads "
            f"GGUF files of {', '.join(ARCHITECTURES)}; try the model's original checkpoint"
        )
    if "prism.hadamard.version" in contents.metadata:
        raise InputError(
            f"{metadata.path} sets prism.hadamard.version, so its weights need transformed "
            "activations, which logitpack does not compute; try the model's original checkpoint"
        )
    metadata.require("attention.causal", True)


def _experts(metadata: Metadata, depth: int) -> Settings:
    """The counts mean nothing in a file that holds no experts."""
    is_dense = not any("_exps." in name for name in metadata.entries)
    if not (count := metadata.optional_size("expert_count")) or is_dense:
        return {}
    if (metadata.optional_size("expert_group_count") or 1) > 1:
        metadata.refuse("expert_group_count", "logitpack's routers do not choose among groups")
    top_k, given = metadata.size("expert_used_count"), metadata.get("expert_used_count")
    if isinstance(given, list) and given[:depth] != [top_k] * depth:
        metadata.refuse("expert_used_count", "logitpack needs the same number in every layer")
    return {"num_local_experts": count, "num_experts_per_tok": top_k}


def _has_bias(contents: Contents, kind: str) -> bool:
    """llama.cpp adds any bias that it finds. Some tools write zeros for those that are absent."""
    pattern = re.compile(rf"{BIASES[kind]}\.bias")
    biases = (entry for name, entry in contents.entries.items() if pattern.fullmatch(name))
    return any(dense(each.read()).any() for each in biases)
