"""CLIP. Each of its two towers is a stack of the shared layers, with a projection on the host."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.families.config import MAX_LEARNED_POSITIONS, Config
from logitpack.families.family import (
    Family,
    PatchEmbedding,
    Projection,
    Sources,
    each_block,
    register,
)
from logitpack.layers.architecture import Architecture, Layer

_CLASS_TOKEN = "vision_model.embeddings.class_embedding"
_PATCHES = "vision_model.embeddings.patch_embedding.weight"
_POSITIONS = "vision_model.embeddings.position_embedding"
_FIRST_NORM = "vision_model.pre_layrnorm"  # transformers spells it so.
_BLOCK = {
    "attention_norms.input": "layer_norm1",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "feed_forward_norms.input": "layer_norm2",
    "feed_forward.up": "mlp.fc1",
    "feed_forward.down": "mlp.fc2",
}


@register("clip")
def describe_clip(config: Config) -> Family:
    """The text tower, which is causal, with the image tower inside it."""
    text = _section(config, "text_config")
    vocab = text.size("vocab_size", default=49408)
    limit = text.size("max_position_embeddings", default=77, most=MAX_LEARNED_POSITIONS)
    architecture = replace(_stack(text, 512, 8, vocab, limit), learned_positions=True)
    ends = {
        "embedding.tokens": "text_model.embeddings.token_embedding",
        "embedding.positions": "text_model.embeddings.position_embedding",
        "decoder.final.norm": "text_model.final_layer_norm",
    }
    eos = text.get("eos_token_id", 49407)
    if type(eos) is not int:
        text.refuse("eos_token_id", "it must be one token id")
    return replace(
        _tower(config, architecture, "text_model", "text_projection", ends),
        unused=("vision_model", "visual_projection"),
        pooled_position=partial(_eos_position, eos),
        truncation_side="right",
        image_tower=_image_tower(config),
    )


def _eos_position(eos: int, ids: Ids) -> int:
    # The first configs wrongly give 2 as the EOS. transformers then reads a text at its largest id.
    return int(ids.argmax() if eos == 2 else (ids == eos).argmax())


def _image_tower(config: Config) -> Family:
    """The host makes the first layer's input. Only checks of binaries read the embedding."""
    vision = _section(config, "vision_config")
    size, patch = vision.size("image_size", default=224), vision.size("patch_size", default=32)
    if vision.size("num_channels", default=3) != 3:
        vision.refuse("num_channels", "only RGB images are supported")
    tokens = (size // patch) ** 2 + 1
    if tokens > (most := MAX_LEARNED_POSITIONS):
        vision.refuse("image_size", f"logitpack's limit is {most:,} patches; correct the file")
    architecture = replace(_stack(vision, 768, 12, tokens, tokens), bidirectional=True)
    ends = {"embedding.tokens": _POSITIONS, "decoder.final.norm": "vision_model.post_layernorm"}
    width = architecture.width
    family = _tower(config, architecture, "vision_model", "visual_projection", ends)
    vectors = _CLASS_TOKEN, f"{_FIRST_NORM}.weight", f"{_FIRST_NORM}.bias"
    on_host = {_PATCHES: (width, 3, patch, patch), f"{_POSITIONS}.weight": (tokens, width)}
    return replace(
        family,
        unused=("text_model", "text_projection"),
        on_host={**on_host, **dict.fromkeys(vectors, (width,))},
        patch_embedding=PatchEmbedding(
            "CLIPImageProcessor", partial(_embed_patches, architecture.norm_eps)
        ),
    )


def _embed_patches(norm_eps: float, weights: Mapping[str, Tensor], pixels: Tensor) -> Tensor:
    kernel, positions = weights[_PATCHES], weights[f"{_POSITIONS}.weight"]
    tokens, width = positions.shape
    grid = functional.conv2d(pixels, kernel, stride=kernel.shape[-1])[0]  # [width, rows, columns]
    if grid.shape[1] != grid.shape[2] or grid[0].numel() != tokens - 1:
        raise InputError(
            f"preprocessing gave {list(pixels.shape[2:])} pixels, which is not the model's "
            "image_size; correct preprocessor_config.json"
        )
    states = torch.cat([weights[_CLASS_TOKEN][None], grid.flatten(1).T]) + positions
    gain, bias = weights[f"{_FIRST_NORM}.weight"], weights[f"{_FIRST_NORM}.bias"]
    return functional.layer_norm(states, [width], gain, bias, norm_eps)


def _section(config: Config, key: str) -> Config:
    """Early configs have a second copy of each section, which wins."""
    usual = config.section(key)
    return Config(config.section(f"{key}_dict") or usual, f"{key}.")


def _stack(
    config: Config, usual_width: int, usual_heads: int, vocab: int, limit: int
) -> Architecture:
    width = config.size("hidden_size", default=usual_width)
    heads = config.size("num_attention_heads", default=usual_heads)
    head_dim = config.head_dim(width, heads)
    is_quick = config.get("hidden_act", "quick_gelu") == "quick_gelu"
    architecture = Architecture(
        vocab=vocab,
        width=width,
        inner=config.size("intermediate_size", default=4 * usual_width),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(Layer(head_dim**-0.5),) * config.size("num_hidden_layers", default=12),
        max_positions=limit,
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        activation="quick_gelu" if is_quick else config.activation("hidden_act", "gelu"),
        biases=("qkv", "output", "feed_forward"),
    )
    config.check_unread(architecture)
    return architecture


def _tower(
    config: Config, architecture: Architecture, name: str, projection: str, ends: Sources
) -> Family:
    blocks = each_block(len(architecture.layers), f"{name}.encoder.layers.{{}}", _BLOCK)
    return Family(
        architecture=architecture,
        prefix="clip",
        sources={**ends, "head": "lm_head", **blocks},
        tied=False,
        projections=(Projection(projection, config.size("projection_dim", default=512)),),
    )
