"""Phi-3 and Phi-4: Llama, with fused projections."""

import torch

from logitpack.families import llama
from logitpack.families._config import Config
from logitpack.families._family import QUERY_KEY_VALUE, Family, fused
from logitpack.families._rotary import rotary_settings


def describe(config: Config) -> Family:
    # Published checkpoints name remote code, which transformers has since taken in.
    config.get("auto_map")
    config.assume(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    settings = rotary_settings(config)
    if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):  # Old names of longrope.
        settings["rope_type"] = "longrope"
    share = config.number("partial_rotary_factor", 1.0)
    base = llama.architecture(config, share, settings)
    window = config.optional_size("sliding_window")

    sizes = [heads * base.head_dim for heads in (base.heads, base.kv_heads, base.kv_heads)]
    qkv = dict(zip(QUERY_KEY_VALUE, torch.arange(sum(sizes)).split(sizes), strict=True))
    gate, up = torch.arange(2 * base.inner).chunk(2)
    block = {
        **llama.BLOCK,
        **fused("self_attn.qkv_proj", qkv),
        **fused("mlp.gate_up_proj", {"feed_forward.gate": gate, "feed_forward.up": up}),
    }
    return llama.family(config, llama.with_window(base, window, [True] * len(base.layers)), block)
