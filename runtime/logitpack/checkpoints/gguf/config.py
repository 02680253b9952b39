"""The config.json that a GGUF file's metadata stands for."""

import warnings
from collections.abc import Callable
from typing import Any

from logitpack.checkpoints.gguf.file import Contents
from logitpack.errors import InputError
from logitpack.layers.quantization import dense

Settings = dict[str, Any]
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# transformers' names for the settings that are simply renamed, wherever a file has them.
_RENAMED = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts",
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
# These repeat what the tensors' shapes say, or are notes from training.
_REDUNDANT = {"attention.value_length", "rope.scaling.finetuned", "vocab_size"}


class _Metadata:
    """The keys under the architecture's name. It notices those that nobody reads."""

    def __init__(self, contents: Contents) -> None:
        self.path, self.entries = contents.files[0].path, contents.entries
        self.architecture = str(contents.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._own = {
            k[len(prefix) :]: v for k, v in contents.metadata.items() if k.startswith(prefix)
        }
        self._read = set(_REDUNDANT)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._own.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        if type(size := self.get(key, default)) is not int or size < 1:
            raise InputError(
                f"{self.path} gives {self.architecture}.{key} as {size!r:.60}, where logitpack "
                "needs a positive integer; convert the model again"
            )
        return size

    def renamed(self, names: dict[str, str]) -> Settings:
        return {new: self.get(old) for old, new in names.items() if self.get(old) is not None}

    def unread(self) -> list[str]:
        return sorted(key for key in self._own.keys() - self._read if self._own[key])


def read_config(contents: Contents) -> Settings:
    metadata, entries = _Metadata(contents), contents.entries
    if (kind := contents.metadata.get("general.type", "model")) != "model":
        raise InputError(f"{metadata.path} is of the type {kind!r}; give the GGUF of a whole model")
    if metadata.architecture not in _ARCHITECTURES:
        raise InputError(
            f"{metadata.path} has the architecture {metadata.architecture!r}, and logitpack reads "
            f"GGUF files of {', '.join(_ARCHITECTURES)}; try the model's original checkpoint"
        )
    depth = metadata.size("block_count")
    if "token_embd.weight" not in entries or f"blk.{depth - 1}.attn_output.weight" not in entries:
        raise InputError(f"{metadata.path} lacks its embedding or layers; convert the model again")
    width, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    config = {
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": metadata.size("feed_forward_length"),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": metadata.size("attention.key_length", width // heads),
        "max_position_embeddings": metadata.size("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
        **{key: value for key, value in metadata.renamed(_RENAMED).items() if value},
    }
    for token in ("bos", "eos"):
        config[f"{token}_token_id"] = contents.metadata.get(f"tokenizer.ggml.{token}_token_id")
    if metadata.architecture != "gpt2":
        config |= _rotary(metadata, config)
        config["attention_bias"] = "blk.0.attn_output.bias" in entries
    if not metadata.get("attention.causal", True):
        config["is_causal"] = False
    model_type, complete = _ARCHITECTURES[metadata.architecture]
    config["model_type"] = model_type
    if complete:
        config |= complete(metadata, config)
    for key in metadata.unread():
        warnings.warn(f"{metadata.path} sets {key}, which logitpack ignores", stacklevel=1)
    return config


def _rotary(metadata: _Metadata, config: Settings) -> Settings:
    settings: Settings = {"rope_theta": metadata.get("rope.freq_base", 1e4)}
    if (dims := metadata.size("rope.dimension_count", config["head_dim"])) != config["head_dim"]:
        settings["partial_rotary_factor"] = dims / config["head_dim"]
    scaling = metadata.renamed(_RENAMED_ROTARY | {"rope.scale_linear": "factor"})
    kind = metadata.get("rope.scaling.type", "linear" if scaling.get("factor") else "none")
    length = config["max_position_embeddings"]
    trained = metadata.size("rope.scaling.original_context_length", length)
    factors = {
        name: dense(metadata.entries[name].read()).tolist()
        for name in metadata.entries.keys() & ROTARY_TENSORS
    }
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


def _llama(metadata: _Metadata, config: Settings) -> Settings:
    """Mistral and Mixtral are stored as Llama."""
    if "num_local_experts" in config:
        return {"model_type": "mixtral"}
    return {"mlp_bias": "blk.0.ffn_down.bias" in metadata.entries}


def _layer_types(
    metadata: _Metadata, config: Settings, period: int, window: int | None = None
) -> Settings:
    """The last layer of each `period` has no window, unless the file lists the layers."""
    window = metadata.get("attention.sliding_window", window) or None
    pattern = metadata.get("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = metadata.size("attention.sliding_window_pattern", period)
        pattern = [(index + 1) % period for index in range(config["num_hidden_layers"])]
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {"sliding_window": window, "layer_types": kinds}


def _gemma_scale(config: Settings, depth_of_27b: int) -> Settings:
    """The format has no key for the queries' scale, which is unusual only in the 27B models."""
    is_27b = config["num_hidden_layers"] == depth_of_27b
    share = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": share if is_27b else config["head_dim"]}


def _gemma2(metadata: _Metadata, config: Settings) -> Settings:
    return _layer_types(metadata, config, 2, window=4096) | _gemma_scale(config, 46)


def _gemma3(metadata: _Metadata, config: Settings) -> Settings:
    local = {"rope_local_base_freq": metadata.get("rope.freq_base_swa", 1e4)}
    return _layer_types(metadata, config, 6) | _gemma_scale(config, 62) | local


def _gpt2(metadata: _Metadata, config: Settings) -> Settings:
    return {"n_inner": config["intermediate_size"]}


def _gpt_oss(metadata: _Metadata, config: Settings) -> Settings:
    inner = metadata.size("expert_feed_forward_length")
    # Older files do not say that YaRN's bounds are left unrounded, as they are in this family.
    scaling = {"truncate": False} | config.get("rope_scaling", {"rope_type": "default"})
    return _layer_types(metadata, config, 2) | {"intermediate_size": inner, "rope_scaling": scaling}


def _granite(metadata: _Metadata, config: Settings) -> Settings:
    return {"attention_multiplier": config.get("attention_multiplier", config["head_dim"] ** -0.5)}


def _mistral3(metadata: _Metadata, config: Settings) -> Settings:
    if not (rate := metadata.get("attention.temperature_scale")):
        return {"model_type": "mistral", "sliding_window": None}
    scaling = config.get("rope_scaling", {}) | {"llama_4_scaling_beta": rate}
    if divisor := metadata.get("rope.scaling.yarn_log_multiplier"):
        scaling |= {"mscale": 1.0, "mscale_all_dim": divisor}
    return {"rope_scaling": scaling}


def _olmo2(metadata: _Metadata, config: Settings) -> Settings:
    if not metadata.get("attention.sliding_window"):
        return {}
    metadata.get("rope.freq_base_swa")  # Both kinds of layer have the same.
    return _layer_types(metadata, config, 4) | {"model_type": "olmo3"}


def _phi3(metadata: _Metadata, config: Settings) -> Settings:
    return {"sliding_window": metadata.get("attention.sliding_window") or None}


def _qwen3_moe(metadata: _Metadata, config: Settings) -> Settings:
    inner = metadata.size("expert_feed_forward_length")
    return {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _smollm3(metadata: _Metadata, config: Settings) -> Settings:
    usual = [(index + 1) % 4 for index in range(config["num_hidden_layers"])]
    rotates = metadata.get("attention.rope_pattern", usual)
    return {"no_rope_layers": [int(bool(each)) for each in rotates]}


# By GGUF's name: the model_type, and what completes or corrects the common settings.
_ARCHITECTURES: dict[str, tuple[str, Callable[[_Metadata, Settings], Settings] | None]] = {
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gpt2": ("gpt2", _gpt2),
    "granite": ("granite", _granite),
    "llama": ("llama", _llama),
    "mistral3": ("ministral3", _mistral3),
    "olmo2": ("olmo2", _olmo2),
    "olmoe": ("olmoe", None),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "smollm3": ("smollm3", _smollm3),
}
