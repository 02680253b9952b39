"""What a family's file returns: an architecture, and where its checkpoints keep each weight."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from logitpack.layers.architecture import Architecture

QUERY_KEY_VALUE = ("attention.query", "attention.key", "attention.value")


class Fused(NamedTuple):
    """The one tensor that may hold a projection of all of a layer's experts."""

    name: str
    outputs: slice  # Which of each expert's outputs belong to this projection.
    projections: int  # How many projections the tensor holds.


class Projection(NamedTuple):
    """A matrix that the host applies to one hidden state of each input, as a classifier's is."""

    name: str
    outputs: int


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
    fused: Fused | None = None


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
    projection: Projection | None = None  # It takes the place of the language-model head.
    labels: tuple[str, ...] = ()  # A classifier's name for each output of the projection.
    # The shapes of other tensors that the host computes with, by name.
    on_host: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    vision: "Family | None" = None  # CLIP's image tower.
    pooled_token: int | None = None  # CLIP reads a text at this token, or else at its largest id.

    def source(self, module: str) -> Source:
        return _as_source(self.sources[module])

    def skips(self, name: str) -> bool:
        """Whether a checkpoint's or an adapter's tensor belongs to one of the `unused` modules."""
        return bool(self.unused and re.search(rf"(^|\.)({'|'.join(self.unused)})\.", name))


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


def _as_source(source: Source | str) -> Source:
    return Source(source) if isinstance(source, str) else source
