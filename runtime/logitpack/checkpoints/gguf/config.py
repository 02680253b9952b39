"""The config.json that a GGUF file's metadata stands for."""

import warnings

from logitpack.checkpoints.gguf.architectures import ARCHITECTURES
from logitpack.checkpoints.gguf.file import Contents
from logitpack.checkpoints.gguf.metadata import Metadata, Settings
from logitpack.errors import InputError

# transformers' names for the settings that are simply renamed, wherever a file has them.
_RENAMED = {
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "expert_used_count": "num_experts_per_tok",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}
_RENAMED_ROTARY = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def read_config(contents: Contents) -> Settings:
    metadata, entries = Metadata(contents), contents.entries
    if (kind := contents.metadata.get("general.type", "model")) != "model":
        raise InputError(f"{metadata.path} is of the type {kind!r}; give the GGUF of a whole model")
    if metadata.architecture not in ARCHITECTURES:
        raise InputError(
            f"{metadata.path} has the architecture {metadata.architecture!r}, and logitpack reads "
            f"GGUF files of {', '.join(ARCHITECTURES)}; try the model's original checkpoint"
        )
    depth = metadata.size("block_count")
    if metadata.get("nextn_predict_layers"):  # The last layers only draft further tokens.
        depth -= metadata.size("nextn_predict_layers")
    last = f"blk.{depth - 1}."
    if "token_embd.weight" not in entries or not any(name.startswith(last) for name in entries):
        raise InputError(f"{metadata.path} lacks its embedding or layers; convert the model again")
    width, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    config = {
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": metadata.size(
            "feed_forward_length", metadata.get("expert_feed_forward_length")
        ),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
        "head_dim": metadata.size("attention.key_length", width // heads),
        "max_position_embeddings": metadata.size("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
        **{key: value for key, value in metadata.renamed(_RENAMED).items() if value},
    }
    for token in ("bos", "eos"):
        config[f"{token}_token_id"] = contents.metadata.get(f"tokenizer.ggml.{token}_token_id")
    if metadata.get("expert_count"):
        config["num_local_experts"] = metadata.size("expert_count")
    config["pad_token_id"] = None  # A family's default may lie outside this vocabulary.
    if metadata.architecture not in ("gemma4", "gpt2"):  # These have two rotations, and none.
        config |= _rotary(metadata, config)
    if metadata.architecture != "gpt2":
        config["attention_bias"] = any(name.endswith("attn_output.bias") for name in entries)
    if not metadata.get("attention.causal", True):
        config["is_causal"] = False
    model_type, complete = ARCHITECTURES[metadata.architecture]
    config["model_type"] = model_type
    if complete:
        config |= complete(metadata, config)
    for key in metadata.unread():
        warnings.warn(f"{metadata.path} sets {key}, which logitpack ignores", stacklevel=1)
    return config


def _rotary(metadata: Metadata, config: Settings) -> Settings:
    settings: Settings = {"rope_theta": metadata.get("rope.freq_base", 1e4)}
    if (dims := metadata.size("rope.dimension_count", config["head_dim"])) != config["head_dim"]:
        settings["partial_rotary_factor"] = dims / config["head_dim"]
    scaling = metadata.renamed(_RENAMED_ROTARY | {"rope.scale_linear": "factor"})
    kind = metadata.get("rope.scaling.type", "linear" if scaling.get("factor") else "none")
    length = config["max_position_embeddings"]
    trained = metadata.size("rope.scaling.original_context_length", length)
    factors = metadata.rotary_factors()
    if factors and kind in ("none", "longrope"):
        # Llama 3's scaling is stored as one factor for each frequency, which is longrope's form.
        always = factors.get("rope_freqs.weight")
        trained = length if always else trained
        settings["original_max_position_embeddings"] = trained
        settings["rope_scaling"] = {
            "rope_type": "longrope",
            "short_factor": always or factors.get("rope_factors_short.weight"),
            "long_factor": always or factors.get("rope_factors_long.weight"),
            "factor": length / trained,
            "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": trained,
        }
    elif factors:
        raise InputError(f"{metadata.path} scales its rotation twice; convert the model again")
    elif kind != "none":
        settings["rope_scaling"] = {"rope_type": kind, **scaling}
    return settings
