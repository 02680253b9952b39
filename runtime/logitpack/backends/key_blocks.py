"""How a graph cuts attention into blocks of queries and keys, and the memory that they take."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from logitpack.backends.interface import Bucket, Layout
from logitpack.layers.attention import SelfAttention
from logitpack.layers.positions import Positions
from logitpack.layers.sharding import TILE
from logitpack.layers.transformer import Block, Transformer

# A block's scores take at most this much, as do its rows of the KV cache. A core has 24 MiB of
# memory on the chip.
_BLOCK_BYTES = 16 * 2**20
_MOST_SCORE_BYTES = 2**30  # A single softmax is not tried on more scores than this.
_SEGMENT_SCORE_BYTES = 2**27  # An encoder takes as many queries at a time as have these scores.


def segment_query_block_size(bucket: Bucket, floats: int) -> int:
    """The queries that an encoder takes at a time from each segment. A pair takes `floats`."""
    most = max(1, _SEGMENT_SCORE_BYTES // (4 * floats * bucket.tokens) // TILE) * TILE
    return min(bucket.segment, most, 4 * TILE)


def segment_working_bytes(model: Transformer, bucket: Bucket) -> int:
    """Two copies of the scores of an encoder's block of queries."""
    floats = floats_per_pair(model.sharding.size("heads"), model.decoder.positions)
    return 2 * 4 * floats * bucket.tokens * segment_query_block_size(bucket, floats)


def query_block_size(tokens: int) -> int:
    """The slots in each of a pack's blocks of queries. The last block may have fewer.

    A slot multiplies the values of its own block and of all earlier ones, masked or not. In a
    causal pack it skips those of later blocks.
    """
    return TILE if tokens == 2 * TILE else min(tokens, 2 * TILE)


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

    def shares_masks(self, keys: int) -> bool:
        """A mask that layers share stays in memory, so they share only those of a short list."""
        return 4 * self.tokens * keys <= _BLOCK_BYTES

    def working_bytes(self, blockwise: bool) -> int:
        """For the first step: two copies of all the queries' scores, and the rows that it reads."""
        keys = sum(min(each, self.key_block_size) if blockwise else each for each in self.keys)
        return keys * (2 * 4 * self.floats * self.tokens + self.row_bytes)


def attention_shapes(
    blocks: Iterable[Block], positions: Positions, local: Container[int], lengths: Mapping[str, int]
) -> Iterator[AttentionShape]:
    """`lengths` has the number of keys in each of a forward's lists, by name, `pack` included."""
    tokens = lengths["pack"]
    for block in blocks:
        if isinstance(attention := block.attention, SelfAttention):
            row_bytes = attention.cache_row.width * attention.cache_row.dtype.itemsize
            keys = [tokens, lengths.get(cached_list(block.index, local), 0)]
            floats = floats_per_pair(attention.heads, positions)
            yield AttentionShape(tokens, keys, floats, row_bytes)
            if block.cross is not None:
                yield AttentionShape(tokens, [lengths["encoded"]], attention.heads, row_bytes)


def all_attention_shapes(model: Transformer, layout: Layout) -> list[AttentionShape]:
    """Those of every layer in every forward. An encoder's keys are never cut into blocks."""
    found: list[AttentionShape] = []
    if layout.bidirectional:
        return found
    local, has_encoder = model.decoder.local_layers if layout.local else (), bool(model.encoder)
    for phase, bucket in layout.forwards(has_encoder, decode=True):
        stack = (model.encoder if phase == "encoder" else None) or model.decoder
        lengths = layout.key_lists(phase, bucket, has_encoder)
        found += attention_shapes(stack.layers, stack.positions, local, lengths)
    return found


def cached_list(index: int, local: Container[int]) -> str:
    """The name of the list of cached keys that a layer reads."""
    return "local" if index in local else "cached"


def may_use_single_softmax(shapes: Sequence[AttentionShape]) -> bool:
    """Whether a single softmax would give other graphs, with scores that a core can hold."""
    differs = any(shape.needs_blocks for shape in shapes)
    return differs and all(shape.fits_single_softmax for shape in shapes)


def floats_per_pair(heads: int, positions: Positions) -> int:
    """Each head has a score, and T5's bias is looked up with a float for each of its buckets."""
    return heads if positions.weight is None else max(heads, positions.weight.shape[0])
