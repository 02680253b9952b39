"""GGUF, llama.cpp's format. This module gives the config.json that a file's metadata stands for.

The reference is llama.cpp. A key that changes its result is applied or refused, and an absent key
has its default. Any other key is ignored, as it is there. `read_config` reads the settings that all
architectures have, and a function for each architecture completes them.

Fingerprints cover this config, so even a key that changes no result must stay as it is.
"""

import math
import re
from collections.abc import Callable

from logitpack.checkpoints.gguf.file import Contents, Metadata, Settings
from logitpack.checkpoints.gguf.tensors import BIASES
from logitpack.errors import InputError
from logitpack.families import describe
from logitpack.layers.quantization import dense

_TRAINED = "original_max_position_embeddings"
_PARTIAL = ("phi3", "qwen35", "qwen35moe")  # These may rotate only a part of each head.
_STILL = 1e20  # Gemma 4's converter stops a pair from turning with a divisor above this.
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
    if metadata.architecture not in ("gemma4", "gpt2"):  # Gemma 4 has two, and GPT-2 none.
        config |= _read_rotary(metadata, config["head_dim"])
    if metadata.architecture != "gpt2":
        config["attention_bias"] = any(name.endswith("attn_output.bias") for name in entries)
    model_type, complete = _ARCHITECTURES[metadata.architecture]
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
    if metadata.architecture not in _ARCHITECTURES:
        raise InputError(
            f"{metadata.path} has the architecture {metadata.architecture!r}, and logitpack reads "
            f"GGUF files of {', '.join(_ARCHITECTURES)}; try the model's original checkpoint"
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


def _read_rotary(metadata: Metadata, head_dim: int) -> Settings:
    """The rotation that llama.cpp computes, under transformers' names."""
    settings: Settings = {"rope_theta": metadata.number("rope.freq_base", 1e4)}
    if metadata.architecture not in _PARTIAL:
        metadata.require("rope.dimension_count", head_dim)
    if (dims := metadata.size("rope.dimension_count", head_dim)) != head_dim:
        settings["partial_rotary_factor"] = dims / head_dim
    kind, factor = _scaling_of(metadata)
    tensors, length = metadata.rotary_factors(), metadata.size("context_length")
    if always := tensors.get("rope_freqs.weight"):  # This is how Llama 3's scaling is stored.
        scaling = _by_pair(metadata, always, factor)
    elif tensors:
        scaling = _by_pair(metadata, tensors.get("rope_factors_short.weight", []), factor)
        scaling["long_factor"] = tensors.get("rope_factors_long.weight")
        scaling |= {
            "factor": length / _trained_length(metadata),
            _TRAINED: _trained_length(metadata),
        }
    elif kind == "yarn":
        return settings | {"rope_scaling": _yarn(metadata, factor or 1.0)}
    elif _magnitude(metadata) != 1:
        scaling = _by_pair(metadata, [1.0] * (dims // 2), factor)
    elif factor:
        return settings | {"rope_scaling": {"rope_type": "linear", "factor": factor}}
    else:
        return settings
    if kind == "yarn":
        raise _scaled_twice(metadata)
    return settings | {_TRAINED: scaling[_TRAINED], "rope_scaling": scaling}


def _scaling_of(metadata: Metadata) -> tuple[str, float | None]:
    """The type and the factor. Every type but "none" slows the rotation by the factor."""
    kind = metadata.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        metadata.refuse("rope.scaling.type", "it must be none, linear, yarn or longrope")
    has_new_key = metadata.get("rope.scaling.factor") is not None
    factor = metadata.optional_number("rope.scaling.factor" if has_new_key else "rope.scale_linear")
    if kind != "none":
        return kind, factor
    if factor not in (None, 1) and metadata.architecture in ("gemma2", "gpt-oss"):
        # llama.cpp would still scale the layers that have a window.
        metadata.refuse("rope.scaling.type", "it also gives a factor; remove one of the two")
    return kind, None


def _magnitude(metadata: Metadata) -> float:
    """It multiplies the sines and cosines under every type of scaling, on top of YaRN's gain."""
    return metadata.number("rope.scaling.attn_factor", 1.0)


def _trained_length(metadata: Metadata) -> int:
    given = metadata.optional_size("rope.scaling.original_context_length")
    return given or metadata.size("context_length")


def _by_pair(metadata: Metadata, divisors: list[float], factor: float | None = None) -> Settings:
    """longrope is the one form that has a divisor for each pair, and a magnitude."""
    divisors = [each * (factor or 1.0) for each in divisors]
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": _magnitude(metadata),
        _TRAINED: metadata.size("context_length"),
    }


def _scaled_twice(metadata: Metadata) -> InputError:
    return InputError(
        f"{metadata.path} has both YaRN and a tensor of rotary factors, which logitpack cannot "
        "combine; convert the model again"
    )


def _yarn(metadata: Metadata, factor: float) -> Settings:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    scaling: Settings = {"rope_type": "yarn", "factor": factor}
    if metadata.optional_size("rope.scaling.original_context_length"):
        scaling[_TRAINED] = _trained_length(metadata)
    # llama.cpp ignores these four keys. A key that has its usual value changes nothing, and is
    # kept in the config, since jobs have stored fingerprints that include it.
    for key, name, usual in [
        ("yarn_attn_factor", "attention_factor", gain(1)),
        ("yarn_beta_fast", "beta_fast", 32),
        ("yarn_beta_slow", "beta_slow", 1),
        ("yarn_truncate", "truncate", metadata.architecture != "gpt-oss"),
    ]:
        given = metadata.get(f"rope.scaling.{key}")
        if isinstance(given, int | float) and math.isclose(given, usual, rel_tol=1e-7):
            scaling[name] = given
    whole_gain = gain(1)
    if metadata.architecture == "mistral3":  # It alone reads the bounds and the multiplier.
        for name in ("beta_fast", "beta_slow"):
            if metadata.get(key := f"rope.scaling.yarn_{name}") is not None:
                scaling[name] = metadata.number(key, 0)
        if weight := metadata.optional_number("rope.scaling.yarn_log_multiplier"):
            scaling.pop("attention_factor", None)
            scaling |= {"mscale": 1.0, "mscale_all_dim": weight}
            whole_gain /= gain(weight)
    if _magnitude(metadata) != 1:
        scaling["attention_factor"] = whole_gain * _magnitude(metadata)
    return scaling


def _llama(metadata: Metadata, config: Settings) -> Settings:
    """Mistral and Mixtral are stored as Llama."""
    if "num_local_experts" in config:
        return {"model_type": "mixtral"}
    return {"mlp_bias": "blk.0.ffn_down.bias" in metadata.entries}


def _layer_types(
    metadata: Metadata, config: Settings, period: int, window: int | None = None
) -> Settings:
    """The last layer of each `period` has no window, unless the file lists the layers."""
    window = metadata.optional_size("attention.sliding_window") or window
    depth, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    if isinstance(metadata.get(key), list):
        pattern = metadata.by_layer(key, depth, [])
    elif metadata.get(key) == 0:
        pattern = [True] * depth
    else:
        period = metadata.size(key, period)
        pattern = [(index + 1) % period > 0 for index in range(depth)]
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {"sliding_window": window, "layer_types": kinds}


def _require_same_heads(metadata: Metadata, config: Settings) -> None:
    """The layers with a window have keys of their own for these sizes."""
    metadata.require("attention.key_length_swa", config["head_dim"])
    metadata.require("rope.dimension_count_swa", config["head_dim"])


def _gemma_scale(config: Settings, depth_of_27b: int) -> Settings:
    """The format has no key for the queries' scale, which is unusual only in the 27B models."""
    is_27b = config["num_hidden_layers"] == depth_of_27b
    share = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": share if is_27b else config["head_dim"]}


def _gemma2(metadata: Metadata, config: Settings) -> Settings:
    _require_same_heads(metadata, config)
    metadata.require("rope.freq_base_swa", config["rope_theta"])
    keys = ("attn_logit_softcapping", "final_logit_softcapping")
    caps = {key: metadata.number(key, 0) for key in keys if metadata.get(key) is not None}
    return _layer_types(metadata, config, 2, window=4096) | _gemma_scale(config, 46) | caps


def _gemma3(metadata: Metadata, config: Settings) -> Settings:
    settings = _layer_types(metadata, config, 6) | _gemma_scale(config, 62)
    settings["rope_local_base_freq"] = metadata.number("rope.freq_base_swa", 1e4)
    if settings["sliding_window"]:
        _require_same_heads(metadata, config)
    if cap := metadata.optional_number("final_logit_softcapping"):
        settings["final_logit_softcapping"] = cap
    if local := _windowed_rotary(metadata, config["head_dim"]):
        settings["rope_parameters"] = {"sliding_attention": local}
    return settings


def _windowed_rotary(metadata: Metadata, head_dim: int) -> Settings:
    """In Gemma 3 and 4, the layers with a window take the magnitude, and no other scaling."""
    if _magnitude(metadata) == 1:
        return {}
    return _by_pair(metadata, [1.0] * (head_dim // 2))


def _gemma4_rotary(metadata: Metadata, wide: int, narrow: int) -> Settings:
    metadata.require("rope.dimension_count", wide)
    metadata.require("rope.dimension_count_swa", narrow)
    kind, factor = _scaling_of(metadata)
    if kind == "yarn":
        raise _scaled_twice(metadata)
    divisors = metadata.rotary_factors().get("rope_freqs.weight", [1.0] * (wide // 2))
    turning = divisors.count(1.0)
    is_usual = len(divisors) == wide // 2 and all(each > _STILL for each in divisors[turning:])
    if is_usual and turning and not factor and _magnitude(metadata) == 1:
        full = {"rope_type": "proportional", "partial_rotary_factor": 2 * turning / wide}
    else:
        full = _by_pair(metadata, divisors, factor)
    local = _windowed_rotary(metadata, narrow) or {"rope_type": "default"}
    return {
        "full_attention": full | {"rope_theta": metadata.number("rope.freq_base", 1e4)},
        "sliding_attention": local | {"rope_theta": metadata.number("rope.freq_base_swa", 1e4)},
    }


def _gemma4(metadata: Metadata, config: Settings) -> Settings:
    """The common keys describe the layers without a window."""
    depth, wide = config["num_hidden_layers"], config["head_dim"]
    narrow = metadata.size("attention.key_length_swa")
    settings = _layer_types(metadata, config, 6, metadata.size("attention.sliding_window"))
    if settings["layer_types"][-1] != "full_attention":
        metadata.refuse("attention.sliding_window_pattern", "Gemma 4's last layer has no window")
    if cap := metadata.optional_number("final_logit_softcapping", 30.0):
        settings["final_logit_softcapping"] = cap
    per_layer = metadata.optional_size("embedding_length_per_layer_input")
    settings |= {
        "head_dim": narrow,
        "global_head_dim": wide,
        "rope_parameters": _gemma4_rotary(metadata, wide, narrow),
        "num_kv_shared_layers": metadata.optional_size("attention.shared_kv_layers") or 0,
        "hidden_size_per_layer_input": per_layer or 0,
        "vocab_size_per_layer_input": config["vocab_size"],
        "attention_k_eq_v": any(
            name.replace("attn_k", "attn_v") not in metadata.entries
            for name in metadata.entries
            if name.endswith("attn_k.weight")
        ),
    }
    if isinstance(metadata.get("attention.head_count_kv"), list):
        last = metadata.by_layer("attention.head_count_kv", depth, [])[-1]
        settings["num_global_key_value_heads"] = last
    if isinstance(metadata.get("feed_forward_length"), list):
        last = metadata.by_layer("feed_forward_length", depth, [])[-1]
        settings["use_double_wide_mlp"] = last != config["intermediate_size"]
    if "num_local_experts" in config:
        settings |= {
            "enable_moe_block": True,
            "num_experts": config.pop("num_local_experts"),
            "top_k_experts": config.pop("num_experts_per_tok", None),
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        }
    return settings


def _gpt2(metadata: Metadata, config: Settings) -> Settings:
    return {"n_inner": config["intermediate_size"]}


def _gpt_oss(metadata: Metadata, config: Settings) -> Settings:
    _require_same_heads(metadata, config)
    metadata.require("rope.freq_base_swa", config["rope_theta"])
    scaling = config.get("rope_scaling", {"rope_type": "default"})
    if scaling["rope_type"] == "yarn":
        scaling = scaling | {"truncate": False}  # The model was trained with unrounded bounds.
    layers = _layer_types(metadata, config, 2, metadata.size("attention.sliding_window"))
    inner = metadata.size("expert_feed_forward_length")
    return layers | {"intermediate_size": inner, "rope_scaling": scaling}


def _granite(metadata: Metadata, config: Settings) -> Settings:
    metadata.require("rope.scaling.finetuned", True)  # Here, false means that nothing rotates.
    names = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "logit_scale": "logits_scaling",
        "residual_scale": "residual_multiplier",
    }
    given = {name: metadata.number(key, 0) for key, name in names.items() if metadata.get(key)}
    return {"attention_multiplier": config["head_dim"] ** -0.5} | given


def _mistral3(metadata: Metadata, config: Settings) -> Settings:
    if not (rate := metadata.optional_number("attention.temperature_scale")):
        model_type = "mixtral" if "num_local_experts" in config else "mistral"
        return {"model_type": model_type, "sliding_window": None}
    growth = {
        "llama_4_scaling_beta": rate,
        "original_max_position_embeddings": _trained_length(metadata),
    }
    return {"rope_scaling": config.get("rope_scaling", {}) | growth}


def _olmo2(metadata: Metadata, config: Settings) -> Settings:
    if not metadata.optional_size("attention.sliding_window"):
        return {}
    metadata.require("rope.dimension_count_swa", config["head_dim"])
    settings = _layer_types(metadata, config, 4) | {"model_type": "olmo3"}
    if config["rope_theta"] != 5e5:  # llama.cpp gives both kinds of layer the same.
        settings["rope_parameters"] = {"sliding_attention": {"rope_theta": config["rope_theta"]}}
    return settings


def _phi3(metadata: Metadata, config: Settings) -> Settings:
    """llama.cpp drops the window, and warns that its results are then worse."""
    return {"sliding_window": metadata.optional_size("attention.sliding_window")}


def _expert_width(metadata: Metadata, config: Settings) -> int:
    share: int = config["intermediate_size"] // config.get("num_experts_per_tok", 1)
    return metadata.optional_size("expert_feed_forward_length") or share


def _qwen3_moe(metadata: Metadata, config: Settings) -> Settings:
    return {"moe_intermediate_size": _expert_width(metadata, config), "norm_topk_prob": True}


def _check_sections(metadata: Metadata, pairs: int) -> None:
    """Pairs are dealt out to an image's three axes. Text would not turn one that is left over."""
    key = "rope.dimension_sections"
    sections = metadata.get(key, [pairs] * 3)
    is_list = isinstance(sections, list) and all(type(each) is int for each in sections)
    if not is_list or len(sections) < 3 or sum(sections) < 1:
        metadata.refuse(key, "it must list the numbers of pairs; convert the model again")
    places = range(min(pairs, sum(sections)))
    if any(place // 3 >= sections[place % 3] for place in places):
        metadata.refuse(key, f"logitpack turns all {pairs} pairs; try the original checkpoint")


def _qwen3_5(metadata: Metadata, config: Settings) -> Settings:
    _check_sections(metadata, metadata.size("rope.dimension_count", config["head_dim"]) // 2)
    depth, period = config["num_hidden_layers"], metadata.size("full_attention_interval", 4)
    usual = [(index + 1) % period > 0 for index in range(depth)]
    linear = metadata.by_layer("attention.recurrent_layers", depth, usual)
    value_heads = metadata.size("ssm.time_step_rank")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(metadata: Metadata, config: Settings) -> Settings:
    shared = metadata.optional_size("expert_shared_feed_forward_length")
    return _qwen3_5(metadata, config) | {
        "num_experts": config.pop("num_local_experts", None),
        "moe_intermediate_size": _expert_width(metadata, config),
        "shared_expert_intermediate_size": shared or config["intermediate_size"],
    }


def _smollm3(metadata: Metadata, config: Settings) -> Settings:
    return {"no_rope_layers": [int(i % 4 != 3) for i in range(config["num_hidden_layers"])]}


# Each of GGUF's architectures has a model_type, and a function that completes the common settings.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Metadata, Settings], Settings] | None]] = {
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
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
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5_moe),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "smollm3": ("smollm3", _smollm3),
}
