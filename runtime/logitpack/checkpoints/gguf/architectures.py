"""The settings that are particular to each of GGUF's architectures, under transformers' names."""

from collections.abc import Callable

from logitpack.checkpoints.gguf.metadata import Metadata, Settings


def _llama(metadata: Metadata, config: Settings) -> Settings:
    """Mistral and Mixtral are stored as Llama."""
    if "num_local_experts" in config:
        return {"model_type": "mixtral"}
    return {"mlp_bias": "blk.0.ffn_down.bias" in metadata.entries}


def _layer_types(
    metadata: Metadata, config: Settings, period: int, window: int | None = None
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


def _gemma2(metadata: Metadata, config: Settings) -> Settings:
    return _layer_types(metadata, config, 2, window=4096) | _gemma_scale(config, 46)


def _gemma3(metadata: Metadata, config: Settings) -> Settings:
    local = {"rope_local_base_freq": metadata.get("rope.freq_base_swa", 1e4)}
    return _layer_types(metadata, config, 6) | _gemma_scale(config, 62) | local


def _gemma4(metadata: Metadata, config: Settings) -> Settings:
    """The common keys describe the layers without a window."""
    depth, wide = config["num_hidden_layers"], config["head_dim"]
    narrow = metadata.size("attention.key_length_swa")
    metadata.get("rope.dimension_count")
    metadata.get("rope.dimension_count_swa")  # Both span whole heads.
    # The pairs that stand still have huge divisors.
    turning = metadata.rotary_factors().get("rope_freqs.weight", [1.0] * (wide // 2)).count(1.0)
    full = {"rope_type": "proportional", "partial_rotary_factor": 2 * turning / wide}
    settings = _layer_types(metadata, config, 6) | {
        "head_dim": narrow,
        "global_head_dim": wide,
        "rope_parameters": {
            "full_attention": full | {"rope_theta": metadata.get("rope.freq_base", 1e6)},
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": metadata.get("rope.freq_base_swa", 1e4),
            },
        },
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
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
    inner = metadata.size("expert_feed_forward_length")
    # Older files do not say that YaRN's bounds are left unrounded, as they are in this family.
    scaling = {"truncate": False} | config.get("rope_scaling", {"rope_type": "default"})
    return _layer_types(metadata, config, 2) | {"intermediate_size": inner, "rope_scaling": scaling}


def _granite(metadata: Metadata, config: Settings) -> Settings:
    return {"attention_multiplier": config.get("attention_multiplier", config["head_dim"] ** -0.5)}


def _mistral3(metadata: Metadata, config: Settings) -> Settings:
    if not (rate := metadata.get("attention.temperature_scale")):
        return {"model_type": "mistral", "sliding_window": None}
    scaling = config.get("rope_scaling", {}) | {"llama_4_scaling_beta": rate}
    if divisor := metadata.get("rope.scaling.yarn_log_multiplier"):
        scaling |= {"mscale": 1.0, "mscale_all_dim": divisor}
    return {"rope_scaling": scaling}


def _olmo2(metadata: Metadata, config: Settings) -> Settings:
    if not metadata.get("attention.sliding_window"):
        return {}
    metadata.get("rope.freq_base_swa")  # Both kinds of layer have the same.
    return _layer_types(metadata, config, 4) | {"model_type": "olmo3"}


def _phi3(metadata: Metadata, config: Settings) -> Settings:
    return {"sliding_window": metadata.get("attention.sliding_window") or None}


def _qwen3_moe(metadata: Metadata, config: Settings) -> Settings:
    inner = metadata.size("expert_feed_forward_length")
    return {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _qwen3_5(metadata: Metadata, config: Settings) -> Settings:
    metadata.get("rope.dimension_sections")  # They share the rotation among an image's axes.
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
    return _qwen3_5(metadata, config) | {
        "num_experts": config.pop("num_local_experts", None),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
    }


def _smollm3(metadata: Metadata, config: Settings) -> Settings:
    usual = [(index + 1) % 4 for index in range(config["num_hidden_layers"])]
    rotates = metadata.by_layer("attention.rope_pattern", len(usual), usual)
    return {"no_rope_layers": [int(bool(each)) for each in rotates]}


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
