"""What describes a family: an architecture, and where its checkpoints keep each weight.

The functions here build the parts of a description that several families have in common.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from logitpack.arrays import Ids
from logitpack.families.config import Config
from logitpack.layers.architecture import Activation, Architecture, Mixture

Pooled = Literal["last", "cls", "mean"]
QUERY_KEY_VALUE = ("attention.query", "attention.key", "attention.value")
# Published files put `language_model.model.` before the text model's names, or
# `model.language_model.` as transformers does in memory from 4.52 on.
_TEXT_PREFIX = r"(?:model\.)?language_model(?:\.model)?|model"
_TOWERS = ("vision_tower", "audio_tower", "visual")
_PROJECTORS = ("multi_modal_projector", "embed_vision", "embed_audio", "vision_embedder")


class _Fused(NamedTuple):
    """The one tensor that may hold a projection of all of a layer's experts."""

    name: str
    outputs: slice  # Which of each expert's outputs belong to this projection.
    projections: int  # How many projections the tensor holds.


class Projection(NamedTuple):
    """A dense layer that the host applies to one vector for each input, as a classifier's is."""

    module: str
    outputs: int
    bias: bool = False
    activation: Activation | Literal["tanh"] | None = None
    norm: str | None = None  # The module of a LayerNorm, which follows the activation.


class ClassifierHead(NamedTuple):
    """The head that a family has if it was saved as a ...ForSequenceClassification."""

    pooling: Pooled = "last"
    module: str = "score"  # This layer gives the logits.
    bias: bool = False
    before: tuple[Projection, ...] = ()

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"


class PatchEmbedding(NamedTuple):
    """How the host turns an image into the input of the first layer."""

    processor: str  # The name of transformers' class that resizes and normalises an image.
    # It takes the `on_host` weights and pixels [1, 3, height, width], and gives [tokens, width].
    embed: Callable[[Mapping[str, Tensor], Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Source:
    """The checkpoint's module that holds one of ours, and how its layout differs."""

    module: str
    # The indices of its outputs, or of a table's rows, that our module takes, in our order.
    outputs: Tensor | None = None
    stored_outputs: int = 0  # How many outputs it has in all, if `outputs` is set.
    inputs_first: bool = False  # Its matrix is [in, out], where torch's usual one is [out, in].
    offset: float = 0.0  # This is added to each of its values.
    # This is set for experts, whose `module` has {} in place of the expert's number.
    fused: _Fused | None = None


Sources = Mapping[str, Source | str]  # The keys are the names of our modules.


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    architecture: Architecture
    # A pattern for what comes before the base model's names, which a checkpoint may leave off.
    prefix: str
    sources: Sources
    tied: bool  # Whether the head shares the embedding's weight.
    synonyms: Mapping[str, str] = field(default_factory=dict)  # Other names for the same module.
    unused: tuple[str, ...] = ()  # Patterns for the checkpoint's modules that text never reaches.
    media_ids: frozenset[int] = frozenset()  # The tokens that stand for an image or a sound.
    decoder_start: int | None = None  # The decoder's first token, if there is an encoder.
    may_lack_head: bool = False  # It was saved as a base model, such as `LlamaModel`.
    projections: tuple[Projection, ...] = ()  # They take the place of the language-model head.
    classifier: ClassifierHead = field(default_factory=ClassifierHead)
    labels: tuple[str, ...] = ()  # A classifier's name for each output of the last projection.
    # The shapes of other tensors that the host computes with, by name.
    on_host: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # An embedding model whose architecture fixes its pooling finds the token to read with this.
    pooled_position: Callable[[Ids], int] | None = None
    truncation_side: Literal["left", "right"] = "left"  # Where a text that is cut loses tokens.
    patch_embedding: PatchEmbedding | None = None  # A model that has one reads images, not text.
    image_tower: "Family | None" = None  # A second model, which embeds images in the same space.

    def source(self, module: str) -> Source:
        return _as_source(self.sources[module])

    def skips(self, name: str) -> bool:
        """Whether a checkpoint's or an adapter's tensor belongs to one of the `unused` modules."""
        return bool(self.unused and re.search(rf"(^|\.)({'|'.join(self.unused)})\.", name))


_Describe = Callable[[Config], Family]
REGISTRY: dict[str, _Describe] = {}


def register(model_type: str) -> Callable[[_Describe], _Describe]:
    """Make a function the reader of every config.json with this `model_type`."""
    return lambda describe: REGISTRY.setdefault(model_type, describe)


def made_bidirectional(config: Config, key: str, family: Family) -> Family:
    """A decoder that the setting `key` makes an encoder. Its windows then reach both ways."""
    base = family.architecture
    if any(layer.linear or layer.kv_source is not None for layer in base.layers):
        config.refuse(key, "logitpack computes only causal attention for this family")
    # The window's size then leaves out the token itself.
    layers = tuple(replace(each, window=each.window and each.window + 1) for each in base.layers)
    return replace(family, architecture=replace(base, layers=layers, bidirectional=True))


def each_block(
    count: int, pattern: str, sources: Sources, stack: Literal["encoder", "decoder"] = "decoder"
) -> Sources:
    """Repeat the sources of one block. `pattern` has {} for the block's number."""
    repeated = {}
    for index in range(count):
        for ours, theirs in sources.items():
            source = _as_source(theirs)
            module = f"{pattern.format(index)}.{source.module}"
            repeated[f"{stack}.blocks.{index}.{ours}"] = replace(source, module=module)
    return repeated


def fused(module: str, outputs: Mapping[str, Tensor], inputs_first: bool = False) -> Sources:
    """Several of our projections that a checkpoint keeps as one."""
    total = sum(each.numel() for each in outputs.values())
    return {
        ours: Source(module, each.flatten(), total, inputs_first) for ours, each in outputs.items()
    }


def fused_by_head(module: str, heads: int, head_dim: int) -> Sources:
    """For a fused projection that stores each head's query, key and value side by side."""
    outputs = torch.arange(heads * 3 * head_dim).view(heads, 3, head_dim)
    return fused(module, dict(zip(QUERY_KEY_VALUE, outputs.unbind(1), strict=True)))


def read_mixture(config: Config, inner: int, top_k_key: str = "num_experts_per_tok") -> Mixture:
    # transformers takes either name for the number of experts, whichever the family's own is.
    counts = {config.optional_size(key) for key in ("num_experts", "num_local_experts")} - {None}
    if len(counts) > 1:
        config.refuse("num_experts", "num_local_experts differs from it")
    experts, top_k = config.size("num_experts", "num_local_experts"), config.size(top_k_key)
    if top_k > experts:
        config.refuse(top_k_key, f"there are only {experts} experts")
    return Mixture(experts=experts, top_k=top_k, inner=inner)


def in_every_layer(base: Architecture, mixture: Mixture) -> Architecture:
    layers = tuple(replace(layer, routed=True) for layer in base.layers)
    return replace(base, mixture=mixture, layers=layers)


def expert_sources(
    mixture: Mixture,
    router: str = "mlp.gate",
    experts: str = "mlp.experts",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    interleaved: bool = False,
) -> Sources:
    """`names` are those of one expert's projections, where they are stored one by one.

    Fused experts are [experts, out, in], with the gate's outputs before the others. If they are
    `interleaved`, they are [experts, in, out], and the two kinds of output alternate.
    """
    gate, up = slice(0, mixture.inner), slice(mixture.inner, None)
    if interleaved:
        gate, up = slice(0, None, 2), slice(1, None, 2)
    fused = {
        "gate": _Fused("gate_up_proj", gate, 2),
        "up": _Fused("gate_up_proj", up, 2),
        "down": _Fused("down_proj", slice(None), 1),
    }
    return {"mixture.router": router} | {
        f"mixture.experts.{ours}": Source(
            f"{experts}.{{}}.{theirs}", inputs_first=interleaved, fused=fused[ours]
        )
        for ours, theirs in zip(fused, names, strict=True)
    }


def text_half(config: Config, describe: _Describe, *, tied: bool, **media_tokens: int) -> Family:
    """The text half of a model with image or audio towers, as `describe` reads its `text_config`.

    `tied` is the wrapper's default for `tie_word_embeddings`. Each of `media_tokens` is a setting
    that holds the id of a placeholder for an image, a video or a sound, with its default.
    """
    config.read |= {"vision_config", "audio_config"}  # Text never reaches the towers.
    text = config.nested("text_config")
    family = describe(text)
    text.check_unread(family.architecture)
    # transformers takes `image_token_id` and `image_token_index` to mean the same.
    ids = [
        config.get(key.replace("_index", "_id"), config.get(key, default))
        for key, default in media_tokens.items()
    ]
    return replace(
        family,
        prefix=_TEXT_PREFIX,
        unused=(*family.unused, *_TOWERS, *_PROJECTORS),
        tied=config.flag("tie_word_embeddings", tied or family.tied),
        media_ids=frozenset(each for each in ids if isinstance(each, int)),
    )


def _as_source(source: Source | str) -> Source:
    return Source(source) if isinstance(source, str) else source
