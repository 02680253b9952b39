"""One tiny config per family, and per variant that computes differently."""

import copy

import transformers

VOCAB = 301  # odd, so that ranks get padding
LIMIT = 96
BOS, EOS = 1, 2
CLS, PAD, SEP, MASK = 0, 1, 2, 3  # These are the encoders' special tokens.

_ROTARY = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": LIMIT,
}
_GPT = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": LIMIT}
_GEMMA = _ROTARY | {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 12}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_T5 = {
    "d_model": 48,
    "d_kv": 8,
    "d_ff": 70,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 7,
    "n_positions": LIMIT,
}
# At 1, many gates are clamped. transformers 4 clamps at 7, whatever the config says.
_GATE_LIMIT = 1.0 if hasattr(transformers.GptOssConfig, "swiglu_limit") else 7.0
_EXPERTS = _ROTARY | {"intermediate_size": 40, "num_experts_per_tok": 2}

_GEMMA3 = _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
# As in E2B and E4B: per-layer embeddings, and later layers that reuse keys and values.
_GEMMA4 = _ROTARY | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 4.0,
}
# As in 31B: the layers without a window have fewer keys, which also serve as their values.
_GEMMA4_LARGE = _GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_MINISTRAL3 = _ROTARY | {
    "head_dim": 8,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 12,
        "llama_4_scaling_beta": 0.3,
    },
}
_QWEN3_5 = _ROTARY | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 12,
}
_QWEN3_5_MOE = _QWEN3_5 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_QWEN3_5_MOE |= {"shared_expert_intermediate_size": 11}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
_QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 48, "num_position_embeddings": 4}
_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 2,
}

# The placeholders for images and sounds lie outside the vocabulary, so that any id is text.
FAMILIES = {
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 3},
    "codegen": _GPT | {"n_embd": 64, "n_head": 8, "rotary_dim": 4},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3": {"text_config": _GEMMA3, "vision_config": _TOWER, "mm_tokens_per_image": 4},
    "gemma3_text": _GEMMA3,
    "gemma4": {
        "text_config": _GEMMA4_LARGE
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 12,
        },
        "vision_config": _TOWER
        | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    },
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _GEMMA4_LARGE},
    "gemma4_unified_text": _GEMMA4_LARGE,
    "gpt2": _GPT,
    "gpt_neo": {
        "hidden_size": 48,
        "num_layers": 2,
        "num_heads": 3,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 5,
        "max_position_embeddings": LIMIT,
    },
    "gpt_neox": {
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "max_position_embeddings": LIMIT,
    },
    "gpt_oss": _EXPERTS
    | {"num_local_experts": 5, "head_dim": 16, "sliding_window": 5, "swiglu_limit": _GATE_LIMIT},
    "gptj": _GPT | {"rotary_dim": 8},
    "granite": _ROTARY
    | {
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
    "llama": _ROTARY,
    "ministral": _ROTARY
    | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "ministral3": _MINISTRAL3,
    "mistral": _ROTARY | {"sliding_window": 5},
    "mistral3": {
        "text_config": _ROTARY | {"model_type": "mistral", "sliding_window": 5},
        "vision_config": _TOWER,
        "image_token_index": VOCAB,
        "tie_word_embeddings": False,
    },
    "mixtral": _EXPERTS | {"num_local_experts": 4, "sliding_window": 5},
    "olmo2": _ROTARY | {"num_key_value_heads": 1},
    "olmoe": _EXPERTS | {"num_experts": 7, "num_experts_per_tok": 3},
    "olmo3": _ROTARY
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 5,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 24,
        },
    },
    "opt": {
        "hidden_size": 48,
        "ffn_dim": 70,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "max_position_embeddings": LIMIT,
    },
    "phi3": _ROTARY | {"sliding_window": 5, "partial_rotary_factor": 0.5},
    "qwen2": _ROTARY | _WINDOWED,
    "qwen3": _ROTARY | _WINDOWED | {"head_dim": 16},
    "qwen3_moe": _EXPERTS
    | {
        "num_experts": 70,
        "moe_intermediate_size": 8,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
        "head_dim": 16,
    },
    "smollm3": _ROTARY
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    # Its last layer is DeltaNet, and its one key head is copied to each rank.
    "qwen3_5": {
        "text_config": _QWEN3_5
        | {"layer_types": ["full_attention", "linear_attention"], "linear_num_key_heads": 1},
        "vision_config": _QWEN_TOWER,
    },
    "qwen3_5_moe": {"text_config": _QWEN3_5_MOE, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "t5": _T5,
}


# The families that the installed transformers has, and so can be compared with it.
INSTALLED = [family for family in FAMILIES if family in transformers.CONFIG_MAPPING]
TEXT_FAMILIES = [family for family in INSTALLED if "text_config" not in FAMILIES[family]]


def tiny_settings(family, **overrides):
    """The contents of a config.json. For a multimodal family, `text_config` overrides its keys."""
    special = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
    settings = {"model_type": family} | FAMILIES[family]
    if "text_config" not in settings:
        return copy.deepcopy(special | settings | overrides)
    text = special | settings["text_config"] | overrides.pop("text_config", {})
    return copy.deepcopy(settings | {"text_config": text} | overrides)


def _scaled(**scaling):
    return {"rope_scaling": scaling}


_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 24}

# name: (family, overrides)
VARIANTS = {
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 12},
    ),
    "llama-linear": ("llama", _scaled(rope_type="linear", factor=3.0)),
    "llama-llama3": (
        "llama",
        _scaled(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH),
    ),
    "llama-yarn": ("llama", _scaled(rope_type="yarn", **_STRETCH)),
    "llama-yarn-mscale": (
        "llama",
        _scaled(rope_type="yarn", mscale=1.5, mscale_all_dim=0.5, beta_fast=8, **_STRETCH),
    ),
    "llama-yarn-unrounded": (
        "llama",
        _scaled(rope_type="yarn", truncate=False, attention_factor=1.3, beta_fast=2, **_STRETCH),
    ),
    "llama-dynamic": ("llama", _scaled(rope_type="dynamic", factor=3.0)),
    "mistral-alternating": (
        "mistral",
        {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8},
    ),
    "qwen3-biased": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_moe-windowed": (
        "qwen3_moe",
        _WINDOWED | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False},
    ),
    "qwen3_5-biased-yarn": (
        "qwen3_5_text",
        {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}
        | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **_STRETCH}},
    ),
    "olmo2-biased": ("olmo2", {"attention_bias": True, "num_key_value_heads": 3}),
    "gemma3-scaled": (
        "gemma3_text",
        _scaled(rope_type="linear", factor=8.0) | {"final_logit_softcapping": 4.0},
    ),
    # With seed 0, transformers' own float32 logits are 2.5e-4 from its float64 ones on AVX2.
    "gemma4-biased": ("gemma4_text", {"attention_bias": True, "attention_k_eq_v": True, "seed": 1}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
    "gpt_neox-serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "gpt_neox-20b": ("gpt_neox", {"hidden_act": "gelu_fast", "rotary_pct": 0.5}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 20}),
    "phi3-longrope": (
        "phi3",
        _scaled(type="longrope", short_factor=[1.0, 1.7], long_factor=[3.0, 9.0])
        | {"original_max_position_embeddings": LIMIT, "max_position_embeddings": 4 * LIMIT},
    ),
    "t5-v1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}

_BERT = {key: _ROTARY[key] for key in _ROTARY if key != "num_key_value_heads"}
_ROBERTA = _BERT | {"max_position_embeddings": LIMIT + PAD + 1}
_MODERNBERT = _BERT | {
    "model_type": "modernbert",
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "local_attention": 8,
    "cls_token_id": CLS,
    "sep_token_id": SEP,
}
# Each of these is saved with no head, as a masked language model and as a classifier.
ENCODERS = {
    "bert": _BERT,
    "roberta": _ROBERTA | {"type_vocab_size": 1},
    "xlm-roberta": _ROBERTA | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "distilbert": {
        "dim": 48,
        "hidden_dim": 70,
        "n_layers": 2,
        "n_heads": 6,
        "max_position_embeddings": LIMIT,
    },
    "mpnet": _ROBERTA,
    "modernbert": _MODERNBERT,
}
ENCODER_VARIANTS = {
    "bert-untied": _BERT
    | {"model_type": "bert", "tie_word_embeddings": False, "hidden_act": "relu"},
    "modernbert-biased": _MODERNBERT
    | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    | {"decoder_bias": False, "classifier_pooling": "mean", "classifier_activation": "silu"},
}
# Their configs make these decoders bidirectional.
BIDIRECTIONAL = {
    "embeddinggemma": _GEMMA3 | {"model_type": "gemma3_text", "use_bidirectional_attention": True},
    "bidirectional-llama": _ROTARY | {"model_type": "llama", "is_causal": False},
    "bidirectional-gpt_oss": FAMILIES["gpt_oss"] | {"model_type": "gpt_oss", "is_causal": False},
}


def encoder_settings(name, **overrides):
    common = {"model_type": name, "vocab_size": VOCAB, "pad_token_id": PAD}
    common |= {"bos_token_id": CLS, "eos_token_id": SEP}
    return copy.deepcopy(common | (ENCODERS | ENCODER_VARIANTS | BIDIRECTIONAL)[name] | overrides)
