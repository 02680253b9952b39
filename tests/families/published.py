"""The settings of published checkpoints, in the forms and with the oddities that they have there.

Token ids, dropout rates and the like are left out.
"""


def _llama(model_type, vocab, width, inner, depth, heads, kv_heads, limit, eps, theta, **others):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": limit,
        "rms_norm_eps": eps,
        "rope_theta": theta,
        "rope_scaling": None,
        **others,
    }


def _gpt(model_type, vocab, width, depth, heads, **others):
    sizes = {"vocab_size": vocab, "n_embd": width, "n_layer": depth, "n_head": heads}
    usual = {"n_inner": None, "n_positions": 2048, "rotary_dim": 64, "scale_attn_weights": True}
    return {"model_type": model_type, "tie_word_embeddings": False} | sizes | usual | others


def _phi(*sizes, **others):
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    usual = {"attention_bias": False, "auto_map": code, "original_max_position_embeddings": 4096}
    return _llama("phi3", *sizes) | usual | others


def _qwen3_5(model_type, width, depth, heads, kv_heads, value_heads, tied, **others):
    rotary = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text = {
        "model_type": f"{model_type}_text",
        "vocab_size": 248320,
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "attention_bias": False,
        "attn_output_gate": True,
        "hidden_act": "silu",
        "full_attention_interval": 4,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (depth // 4),
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rotary | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        **({"tie_word_embeddings": True} if tied else {}),
        **others,
    }
    tower = {"vision_config": {"model_type": model_type, "depth": 1}}  # Its sizes are left out.
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": tied} | tower


def _longrope(pairs):
    """The factors are made up: only their number is that of the checkpoints."""
    factors = [1 + index / 10 for index in range(pairs)]
    return {"type": "longrope", "short_factor": [1, *factors[1:]], "long_factor": factors[::-1]}


def _types(period, depth, full_at=-1):
    """One layer in every `period` has no window."""
    is_full = [index % period == full_at % period for index in range(depth)]
    return ["full_attention" if each else "sliding_attention" for each in is_full]


def _gemma_4(width, inner, depth, period, heads, kv_heads, model_type="gemma4", **others):
    text = {
        "model_type": f"{model_type}_text",
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "layer_types": _types(period, depth),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
        "num_experts": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6}
            | {"partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    return {"model_type": model_type, "tie_word_embeddings": True, "text_config": text | others}


def _ministral_3(*sizes, **rotary):
    settings = _llama("ministral3", *sizes, 1e-5, None, head_dim=128, sliding_window=None)
    del settings["rope_theta"], settings["rope_scaling"]
    yarn = {"rope_type": "yarn", "type": "yarn", "beta_slow": 1.0, "mscale": 1.0}
    return settings | {"rope_parameters": yarn | rotary}


_GEMMA_4_LARGE = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_LLAMA_3_2 = _llama("llama", 128256, 2048, 8192, 16, 32, 8, 131072, 1e-5, 500000.0) | {
    "head_dim": 64,
    "attention_bias": False,
    "mlp_bias": False,
    "pretraining_tp": 1,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN_2_5 = _llama("qwen2", 151936, 896, 4864, 24, 14, 2, 32768, 1e-6, 1e6) | {
    "max_window_layers": 24,
    "sliding_window": 32768,
    "use_sliding_window": False,
    "use_mrope": False,
    "tie_word_embeddings": True,
}
_GEMMA = {
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "cache_implementation": "hybrid",
}
_QWEN_3_5_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_QWEN_3_5_EXPERTS |= {"shared_expert_intermediate_size": 512}
_OPT = {"model_type": "opt", "vocab_size": 50272, "max_position_embeddings": 2048, "prefix": "</s>"}
_T5 = {"model_type": "t5", "vocab_size": 32128, "d_kv": 64, "decoder_start_token_id": 0}
_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_OSS_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}

PUBLISHED = {
    "Llama-3.2-1B": _LLAMA_3_2,
    "Mistral-7B-v0.1": _llama(
        "mistral", 32000, 4096, 14336, 32, 32, 8, 32768, 1e-5, 1e4, sliding_window=4096
    ),
    "Mistral-7B-v0.3": _llama(
        "mistral", 32768, 4096, 14336, 32, 32, 8, 32768, 1e-5, 1e6, sliding_window=None
    ),
    "Qwen2.5-0.5B": _QWEN_2_5,
    "Qwen2.5-0.5B with YaRN": _QWEN_2_5
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}},
    "Qwen3-0.6B-Base": _llama("qwen3", 151936, 1024, 3072, 28, 16, 8, 32768, 1e-6, 1000000)
    | {"head_dim": 128, "max_window_layers": 28, "sliding_window": None}
    | {"use_sliding_window": False, "tie_word_embeddings": True},
    "Qwen3-Coder-480B": _llama("qwen3_moe", 151936, 6144, 8192, 62, 96, 8, 262144, 1e-6, 10000000)
    | {"head_dim": 128, "num_experts": 160, "num_experts_per_tok": 8, "moe_intermediate_size": 2560}
    | {"norm_topk_prob": True, "shared_expert_intermediate_size": 0, "use_sliding_window": False}
    | {"qkv_bias": False, "use_qk_norm": True, "sliding_window": None},
    "Qwen3.5-0.8B": _qwen3_5("qwen3_5", 1024, 24, 8, 2, 16, True, intermediate_size=3584),
    "Qwen3.5-9B": _qwen3_5("qwen3_5", 4096, 32, 16, 4, 32, False, intermediate_size=12288),
    "Qwen3.5-35B-A3B": _qwen3_5("qwen3_5_moe", 2048, 40, 16, 2, 32, False, **_QWEN_3_5_EXPERTS),
    "Phi-3-mini-4k": _phi(32064, 3072, 8192, 32, 32, 32, 4096, 1e-5, 1e4, sliding_window=2047),
    "Phi-3.5-mini": _phi(32064, 3072, 8192, 32, 32, 32, 131072, 1e-5, 1e4)
    | {"rope_scaling": _longrope(48), "sliding_window": 262144},
    "Phi-4-mini": _phi(200064, 3072, 8192, 32, 24, 8, 131072, 1e-5, 1e4)
    | {"rope_scaling": _longrope(48), "partial_rotary_factor": 0.75, "sliding_window": 262144}
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}
    | {"tie_word_embeddings": True},
    "phi-4": _phi(100352, 5120, 17920, 40, 40, 10, 16384, 1e-5, 250000)
    | {"auto_map": {}, "original_max_position_embeddings": 16384, "sliding_window": None},
    "gemma-2-9b": _llama("gemma2", 256000, 3584, 14336, 42, 16, 8, 8192, 1e-6, 1e4, **_GEMMA)
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    | {"hidden_act": "gelu_pytorch_tanh", "sliding_window": 4096, "sliding_window_size": 4096},
    "gemma-3-1b": _llama("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, 1e-6, 1e6, **_GEMMA)
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    | {"rope_local_base_freq": 10000, "sliding_window": 512, "sliding_window_pattern": 6},
    "gemma-3-27b": {
        "model_type": "gemma3",
        "text_config": {"model_type": "gemma3_text", "hidden_size": 5376, "head_dim": 128}
        | {"intermediate_size": 21504, "num_hidden_layers": 62, "sliding_window": 1024}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 168}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    },
    "gemma-4-E2B": _gemma_4(
        1536, 6144, 35, 5, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
    "gemma-4-12B": _gemma_4(
        3840, 15360, 48, 6, 16, 8, "gemma4_unified", num_global_key_value_heads=1, **_GEMMA_4_LARGE
    ),
    "gemma-4-26B-A4B": _gemma_4(
        *(2816, 2112, 30, 6, 16, 8),
        **_GEMMA_4_LARGE,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-31B": _gemma_4(
        5376, 21504, 60, 6, 32, 16, num_global_key_value_heads=4, **_GEMMA_4_LARGE
    ),
    "Ministral-8B-2410": _llama("ministral", 131072, 4096, 12288, 36, 32, 8, 32768, 1e-5, 1e8)
    | {"head_dim": 128, "sliding_window": 32768, "layer_types": _types(4, 36, full_at=0)},
    # Both Devstrals are published in fp8, whose settings are left out here.
    "Devstral-2-123B": _ministral_3(
        *(131072, 12288, 28672, 88, 96, 8, 262144),
        rope_theta=1e6,
        factor=64.0,
        beta_fast=4.0,
        mscale_all_dim=0.0,
        llama_4_scaling_beta=0.0,
        original_max_position_embeddings=4096,
    ),
    "Devstral-Small-2-24B": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": _ministral_3(
            *(131072, 5120, 32768, 40, 32, 8, 393216),
            rope_theta=1e8,
            factor=48.0,
            beta_fast=32.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.1,
            original_max_position_embeddings=8192,
        ),
    },
    "granite-3.1-2b": _llama("granite", 49152, 2048, 8192, 40, 32, 8, 131072, 1e-5, 5e6)
    | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "logits_scaling": 8.0}
    | {"residual_multiplier": 0.22, "tie_word_embeddings": True},
    "SmolLM3-3B": _llama("smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, 1e-6, 5e6)
    | {"no_rope_layers": [1, 1, 1, 0] * 9, "layer_types": _types(1, 36), "max_window_layers": 28}
    | {"use_sliding_window": False, "sliding_window": None, "pretraining_tp": 2},
    "Olmo-3.1-32B": _llama("olmo3", 100278, 5120, 27648, 64, 40, 8, 65536, 1e-6, 500000)
    | {"sliding_window": 4096, "layer_types": _types(4, 64)}
    | {
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 32, "beta_slow": 1}
        | {"attention_factor": 1.2079441541679836, "original_max_position_embeddings": 8192}
    },
    "OLMo-2-7B": _llama("olmo2", 100352, 4096, 11008, 32, 32, 32, 4096, 1e-6, 500000),
    "Mixtral-8x7B": _llama("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, 1e-5, 1e6)
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None},
    "OLMoE-1B-7B": _llama("olmoe", 50304, 2048, 1024, 16, 16, 16, 4096, 1e-5, 1e4)
    | {"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False}
    | {"attention_bias": False, "clip_qkv": None},
    "Qwen3-30B-A3B": _llama("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, 1e-6, 1e6)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "head_dim": 128}
    | {"max_window_layers": 48, "sliding_window": None, "use_sliding_window": False},
    "gpt-oss-20b": _llama("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, 1e-5, 150000)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "head_dim": 64}
    | {"attention_bias": True, "swiglu_limit": 7.0, "initial_context_length": 4096}
    | {"layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128}
    | {"rope_scaling": _OSS_YARN},
    "pythia-70m": {"model_type": "gpt_neox", "vocab_size": 50304, "hidden_size": 512}
    | {"intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}
    | {"max_position_embeddings": 2048, "rotary_emb_base": 10000, "rotary_pct": 0.25},
    "opt-1.3b": _OPT
    | {"hidden_size": 2048, "ffn_dim": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    | {"do_layer_norm_before": True, "word_embed_proj_dim": 2048},
    "opt-350m": _OPT
    | {"hidden_size": 1024, "ffn_dim": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    | {"do_layer_norm_before": False, "word_embed_proj_dim": 512},
    "gpt-j-6b": _gpt("gptj", 50400, 4096, 28, 16, rotary=True),
    "codegen-2B": _gpt("codegen", 51200, 2560, 32, 32, n_ctx=2048),
    "gpt-neo-125m": {"model_type": "gpt_neo", "vocab_size": 50257, "hidden_size": 768}
    | {"intermediate_size": None, "num_layers": 12, "num_heads": 12, "window_size": 256}
    | {"attention_types": [[["global", "local"], 6]], "attention_layers": ["global", "local"] * 6}
    | {"max_position_embeddings": 2048},
    "bloom-1b7": {"model_type": "bloom", "vocab_size": 250880, "n_embed": 2048, "n_inner": None}
    | {"n_layer": 24, "num_attention_heads": 16, "pretraining_tp": 2, "seq_length": 4096}
    | {"offset_alibi": 100, "skip_bias_add": True, "skip_bias_add_qkv": False},
    "t5-small": _T5
    | {"d_model": 512, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "n_positions": 512},
    "T0_3B": _T5
    | {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_decoder_layers": 24, "num_heads": 32}
    | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "output_past": True},
}
