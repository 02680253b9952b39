"""The settings that are particular to each of GGUF's architectures, under transformers' names."""

from collections.abc import Callable

from logitpack.checkpoints.gguf import rotary
from logitpack.checkpoints.gguf.metadata import Metadata, Settings

_STILL = 1e20  # Gemma 4's converter stops a pair from turning with a divisor above this.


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
        pattern = [(index + 1) % period for index in range(depth)]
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
    if rotary.magnitude(metadata) == 1:
        return {}
    return rotary.by_pair(metadata, [1.0] * (head_dim // 2))


def _gemma4_rotary(metadata: Metadata, wide: int, narrow: int) -> Settings:
    metadata.require("rope.dimension_count", wide)
    metadata.require("rope.dimension_count_swa", narrow)
    kind, factor = rotary.scaling_of(metadata)
    if kind == "yarn":
        raise rotary.scaled_twice(metadata)
    divisors = metadata.rotary_factors().get("rope_freqs.weight", [1.0] * (wide // 2))
    turning = divisors.count(1.0)
    is_usual = len(divisors) == wide // 2 and all(each > _STILL for each in divisors[turning:])
    if is_usual and turning and not factor and rotary.magnitude(metadata) == 1:
        full = {"rope_type": "proportional", "partial_rotary_factor": 2 * turning / wide}
    else:
        full = rotary.by_pair(metadata, divisors, factor)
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
        "original_max_position_embeddings": rotary.trained_length(metadata),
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
    usual = [(index + 1) % period for index in range(depth)]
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


# By GGUF's name: the model_type, and what completes or corrects the common settings.
ARCHITECTURES: dict[str, tuple[str, Callable[[Metadata, Settings], Settings] | None]] = {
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
