"""What the layers of a graph see of a forward: its masks and the KV cache, in static shapes.

stages.py says what the table's entries hold. Attention takes its softmax over one block of keys at
a time, so that its working memory does not grow with the keys. The chip has no loops, so the blocks
are unrolled.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from logitpack.layers.architecture import Layer
from logitpack.layers.attention import (
    AttentionMask,
    KeysAndValues,
    RunningSoftmax,
    SelfAttention,
    attend,
    to_cache_rows,
)
from logitpack.layers.delta_rule import Ancestry, DeltaInputs, delta_rule
from logitpack.layers.positions import Positions, rotate
from logitpack.layers.sharding import TILE
from logitpack.layers.transformer import Block

# A block's scores take at most this much, as do its rows of the KV cache. A core has 24 MiB of
# memory on the chip.
_BLOCK_BYTES = 16 * 2**20
_MOST_SCORE_BYTES = 2**30  # A single softmax is not tried on more scores than this.


def query_block_size(tokens: int) -> int:
    """The slots in each of a pack's blocks of queries. The last block may have fewer.

    A slot multiplies the values of its own block and of all earlier ones, masked or not. In a
    causal pack it skips those of later blocks.
    """
    return TILE if tokens == 2 * TILE else min(tokens, 2 * TILE)


def _cached_lists(layer: Layer, names: Container[str]) -> list[str]:
    """The name of the list of cached keys that `layer` reads, if the forward has one."""
    return ["cached"] if "cached" in names else []


class AttentionShape(NamedTuple):
    """The sizes of one layer's self-attention or cross-attention, on one rank."""

    tokens: int
    keys: Sequence[int]  # in each list that it reads
    floats: int  # for each pair of a query and a key
    row_bytes: int  # in the KV cache

    @property
    def key_block_size(self) -> int:
        score_bytes = 4 * self.floats * query_block_size(self.tokens)
        return max(1, _BLOCK_BYTES // max(score_bytes, self.row_bytes) // TILE) * TILE

    @property
    def needs_blocks(self) -> bool:
        """If no list is longer than a block, a single softmax covers them all."""
        return max(self.keys) > self.key_block_size

    @property
    def fits_single_softmax(self) -> bool:
        # The pack's own keys are not counted, so that they do not tip a round length over.
        return 4 * self.floats * self.tokens * max(self.keys) <= _MOST_SCORE_BYTES

    def working_bytes(self, blockwise: bool) -> int:
        """Two copies of the scores of all the queries, and the rows that they attend to."""
        keys = self.key_block_size if blockwise and self.needs_blocks else sum(self.keys)
        return keys * (2 * 4 * self.floats * self.tokens + self.row_bytes)


def attention_shapes(
    blocks: Iterable[Block], positions: Positions, lengths: Mapping[str, int]
) -> Iterator[AttentionShape]:
    """`lengths` has the number of keys in each of a forward's lists, by name, `pack` included."""
    tokens = lengths["pack"]
    for block in blocks:
        if isinstance(attention := block.attention, SelfAttention):
            row_bytes = attention.cache_row.width * attention.cache_row.dtype.itemsize
            keys = [tokens, *(lengths[name] for name in _cached_lists(attention.layer, lengths))]
            yield AttentionShape(tokens, keys, _floats(attention.heads, positions), row_bytes)
            if block.cross is not None:
                yield AttentionShape(tokens, [lengths["encoded"]], attention.heads, row_bytes)


def may_use_single_softmax(shapes: Sequence[AttentionShape]) -> bool:
    """Whether a single softmax would give other graphs, with scores that a core can hold."""
    differs = any(shape.needs_blocks for shape in shapes)
    return differs and all(shape.fits_single_softmax for shape in shapes)


class StaticView:
    """The `View` of one forward inside a graph, where masks are built by comparison.

    The KV cache is only read here. New keys and values leave as `fresh.N`, to be committed.
    """

    def __init__(
        self, table: dict[str, Tensor], positions: Positions, is_causal: bool, blockwise: bool
    ) -> None:
        self._table, self._positions = table, positions
        self._is_causal, self._blockwise = is_causal, blockwise
        pack = table["pack"]
        self._tokens = tokens = pack.shape[1]
        self._angles = positions.angles_at(pack[3])
        self.gains = positions.gains_at(pack[3])
        self._slots = torch.arange(tokens, dtype=torch.int32, device=pack.device)[:, None]
        self._query_blocks = _cut(tokens, query_block_size(tokens))
        self._has_bias = positions.slopes is not None or positions.weight is not None
        # The masks that layers share, by a list's name and the bounds of the queries and keys.
        self._masks: dict[tuple[str, int, int, int, int], AttentionMask] = {}
        self._ancestry: Ancestry | None = None  # The graph's first DeltaNet layer makes it.

    def wanted(self, index: int, x: Tensor) -> Tensor:
        return x

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if key is not None and value is not None:
            key = rotate(key, self._angles[layer.rotary]) if layer.rotary else key
            self._table[f"fresh.{index}"] = to_cache_rows(key, value)
        index = index if layer.kv_source is None else layer.kv_source
        if layer.rotary:
            angles = self._angles[layer.rotary]
            if layer.rotary.dims == query.shape[2]:
                # Scaled sines and cosines scale the queries, with no further pass or rounding.
                angles, layer = angles * layer.scale, replace(layer, scale=1.0)
            query = rotate(query, angles)
        names = ["pack", *_cached_lists(layer, self._table)]
        return self._attend(index, layer, query, names, sinks)

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        return self._attend(index, layer, query, ["encoded"], None)

    def delta_rule(self, index: int, inputs: DeltaInputs) -> Tensor:
        table = self._table
        keys = rows = None
        if "cached" in table:
            keys, rows = table["cached"][1:], self._gather(index, table["cached"])
        self._ancestry = self._ancestry or Ancestry(table["pack"][1:], keys, inputs.shape.taps)
        outputs, table[f"fresh.{index}"] = delta_rule(inputs, self._ancestry, rows)
        return outputs

    def top_experts(self, index: int, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The choice leaves the graph as `experts.N`, since rounding can tip a close one.

        When the CPU checks a binary, it is given the binary's choice under that name. It then
        follows that choice, and leaves its own logits in `router.N` to judge the choice by.
        """
        name = f"experts.{index}"
        if name in self._table:
            self._table[f"router.{index}"] = logits
            chosen = self._table[name].long().clamp(0, logits.shape[1] - 1)
            return logits.gather(1, chosen), chosen
        best, chosen = logits.topk(k)
        self._table[name] = chosen.int()
        return best, chosen

    def _attend(
        self, index: int, layer: Layer, query: Tensor, names: list[str], sinks: Tensor | None
    ) -> Tensor:
        """Attend to the keys in the lists with these `names`."""
        is_cross, heads = "encoded" in names, query.shape[1]
        stored = self._table[f"cache.{index}" if is_cross else f"fresh.{index}"]
        shape = AttentionShape(
            self._tokens,
            [self._table[name].shape[1] for name in names],
            heads if is_cross else _floats(heads, self._positions),
            stored.shape[1] * stored.dtype.itemsize,
        )
        if self._blockwise and shape.needs_blocks:
            return self._attend_in_blocks(index, layer, query, names, sinks, shape.key_block_size)

        rows = {
            name: stored if name == "pack" else self._gather(index, self._table[name])
            for name in names
        }
        skips_keys = self._is_causal and not is_cross
        outputs = []
        for block in self._query_blocks if skips_keys else [slice(0, self._tokens)]:
            parts = []
            for name in names:
                span = slice(0, self._keys_seen(name, block))
                parts.append((rows[name][span], self._shared_mask(name, block, span)))
            outputs.append(attend(query[block], parts, layer, sinks))
        return torch.cat(outputs)

    def _attend_in_blocks(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        names: list[str],
        sinks: Tensor | None,
        size: int,
    ) -> Tensor:
        head_dim = query.shape[2]
        softmaxes = [RunningSoftmax(query[block], layer, sinks) for block in self._query_blocks]
        latest: list[RunningSoftmax] = []  # These took the last block of keys.
        for name in names:
            length = self._table[name].shape[1]
            # A mask that layers share stays in memory, so they share only those of a short list.
            shares_masks = not self._has_bias and 4 * self._tokens * length <= _BLOCK_BYTES
            for span in _cut(length, size):
                keys = self._table[name][:, span]
                if latest:
                    keys = _after(latest, keys)
                is_own = name == "pack"
                rows = self._table[f"fresh.{index}"][span] if is_own else self._gather(index, keys)
                # Every operator takes time to export, so blocks of queries share what they can.
                whole = KeysAndValues.of(rows, head_dim), keys.unbind()
                latest = []
                for block, softmax in zip(self._query_blocks, softmaxes, strict=True):
                    seen = slice(span.start, min(span.stop, self._keys_seen(name, block)))
                    if (count := seen.stop - seen.start) <= 0:
                        continue
                    part, fields = whole
                    if seen != span:
                        part = KeysAndValues.of(rows[:count], head_dim)
                        fields = keys[:, :count].unbind()
                    if shares_masks:
                        mask = self._shared_mask(name, block, seen)
                    else:
                        mask = self._mask(name, block, fields, layer.window is not None)
                    softmax.add([(part, mask)])
                    latest.append(softmax)
        return torch.cat([softmax.result() for softmax in softmaxes])

    def _keys_seen(self, name: str, block: slice) -> int:
        """How many of a list's keys the queries in `block` attend to. No slot sees a later one."""
        stop: int = block.stop
        return stop if name == "pack" and self._is_causal else self._table[name].shape[1]

    def _gather(self, index: int, keys: Tensor) -> Tensor:
        return self._table[f"cache.{index}"].index_select(0, keys[0])

    def _shared_mask(self, name: str, block: slice, span: slice) -> AttentionMask:
        place = name, block.start, block.stop, span.start, span.stop
        if place not in self._masks:
            keys = self._table[name][:, span].unbind()
            self._masks[place] = self._mask(name, block, keys, has_window=True)
        return self._masks[place]

    def _mask(
        self, name: str, block: slice, keys: Sequence[Tensor], has_window: bool
    ) -> AttentionMask:
        """For the queries in `block`, and the four fields of some keys of the list `name`."""
        slots = self._slots[block]
        visible = (keys[1] <= slots) & (slots < keys[2])
        if name == "encoded" or not (has_window or self._has_bias):
            return AttentionMask(visible)
        distances = self._table["pack"][3, block, None] - keys[3]
        return AttentionMask(visible, distances, self._positions.bias(distances))


def _floats(heads: int, positions: Positions) -> int:
    """Each head has a score, and T5's bias is looked up with a float for each of its buckets."""
    return heads if positions.weight is None else max(heads, positions.weight.shape[0])


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _after(softmaxes: Sequence[RunningSoftmax], keys: Tensor) -> Tensor:
    """`keys` unchanged, but as a value that depends on all that `softmaxes` have taken so far.

    A compiler may order independent work as it likes, and XLA would gather every block and compute
    all the scores first. The number that is added is 0, even after a NaN.
    """
    magnitude = reduce(torch.add, [softmax.magnitude() for softmax in softmaxes])
    return keys + (magnitude < 0).int()
