"""What the engine asks of a back end, and the batch that describes one forward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.errors import Error
from logitpack.layers.basic import MASK_VALUE
from logitpack.layers.quantization import NamedWeights, Quantization
from logitpack.layers.vocabulary import Summary

Phase = Literal["prefill", "decode", "encoder"]
# A graph of the head takes this many slots. On inf2, fewer are bound by reading the weights.
HEAD_ROWS = 256
# Compiling an extra bucket takes longer than it would save a short job. So a call takes one only if
# it has this many tokens. That does not depend on earlier calls, as a resumed job must round alike.
BULK_TOKENS = 16384


class Bucket(NamedTuple):
    """A shape that a forward may have."""

    tokens: int
    cache_rows: int  # the most rows from earlier forwards that the tokens can attend to

    @property
    def segment(self) -> int:
        """An encoder has no cache, so its buckets give the length of a pack's segments there.

        No request crosses from one segment to the next, and so attention skips the others.
        """
        return self.cache_rows


class Keys(NamedTuple):
    """Attention keys. A slot is a token's index in its batch.

    Key i is seen from the slots from `start_ids[i]` up to, but not including, `end_ids[i]`.
    """

    rows: Ids = NO_IDS  # in the KV cache
    start_ids: Ids = NO_IDS
    end_ids: Ids = NO_IDS
    cache_ids: Ids = NO_IDS  # the position in its own sequence

    @classmethod
    def spanning(cls, rows: Ids, start: int, end: int) -> Self:
        """The keys of one sequence, all seen from the same slots."""
        positions = np.arange(len(rows), dtype=np.int32)
        return cls(rows, np.full_like(rows, start), np.full_like(rows, end), positions)

    def where(self, mask: np.ndarray) -> Self:
        return type(self)(*(field[mask] for field in self))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        fields = zip(cls(), *parts, strict=True)
        return cls._make(np.concatenate(each, dtype=np.int32) for each in fields)


class LocalKeys(NamedTuple):
    """What a forward reads and writes in the local layers, whose rows are not the KV cache's."""

    rows: Ids = NO_IDS  # [slots], for the batch's own keys
    cached: Keys = Keys()  # only those that some slot reads
    # [slots]: the recurrent state that each token starts from, or NO_ROW, and the number of tokens
    # in that state. A recurrent layer hides those tokens' keys from that slot.
    states: Ids = NO_IDS
    state_lengths: Ids = NO_IDS

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        rows, cached, states, lengths = zip(*parts, strict=True)
        join = np.concatenate
        return cls(join(rows), Keys.concatenate(cached), join(states), join(lengths))


class Fold(NamedTuple):
    """Makes the recurrent state `target` from the state `source` and the tokens that follow it."""

    source: int  # It is NO_ROW at the start of a sequence.
    rows: Ids  # in the local layers
    target: int


@dataclass(frozen=True)
class Batch:
    """One forward: its tokens, and the rows of the KV cache that they attend to.

    Prefill, decode and an encoder differ only in which keys each token sees.
    """

    phase: Phase
    bucket: Bucket
    input_ids: Ids  # [slots], with no padding at the end
    own: Keys  # the keys of these tokens, and the rows that the forward writes them to
    cached: Keys  # the keys that earlier forwards wrote
    encoded: Keys  # the encoder's output, for cross-attention
    wanted: Ids  # the slots whose outputs will be read, ascending
    hidden_layers: tuple[int, ...] = ()  # the inner layers whose inputs will be read
    input_embeds: Floats | None = None  # [slots, width], which take the embedding's place
    local: LocalKeys | None = None  # if the layout has local layers
    found_prefix: bool = False  # Some of its tokens follow a prefix that the prefix cache had.
    planned_tokens: int = 0  # The largest plan that it is cut from has this many.
    # [2, slots], for an encoder: each token's row among the learned positions, and its type.
    position_and_type_ids: Ids | None = None

    def in_local_layers(self) -> Self:
        """The same batch, with their rows in `own` and `cached`."""
        assert self.local
        return replace(self, own=self.own._replace(rows=self.local.rows), cached=self.local.cached)


@dataclass(frozen=True, kw_only=True)
class LocalLayout:
    """The cache of the local layers, which are those with a sliding window or a recurrent state.

    A token's tail is what the next token reads in them: see engine/local_cache.py.
    """

    rows: int
    states: int = 0  # It is 0 for windows.
    reach: int  # A token reads this many earlier rows, in its window or in its convolution.
    longest_tail: int  # No pack starts from a tail of more rows.
    pack_keys: int  # A compiled pack reads at most this many rows.
    pack_states: int = 8  # A pack starts from at most this many states.
    # A checkpoint also serves a request that parts this many tokens sooner, as a chat's next turn
    # may.
    margin: int = 16
    interval: int = 32  # A sequence lets go of old rows each time that it has this many more.
    period: int = 4096  # A long prompt has a checkpoint after each run of this many tokens.

    @property
    def held_tail(self) -> int:
        """The most rows that a sequence holds between forwards."""
        return self.reach + self.interval + (self.margin if self.states else 0)

    @property
    def promised_rows(self) -> int:
        """The most rows to keep free for a generation's next tokens."""
        return min(self.held_tail, 8 * self.interval)

    def working_rows(self, pack: int) -> int:
        """With these, any group can go on, and can start a generation while a pack is spared."""
        return self.longest_tail + self.promised_rows + pack + 1

    def keys(self, phase: Phase, bucket: Bucket) -> int:
        """The most cached rows that a forward in `bucket` reads."""
        most = bucket.tokens * self.held_tail if phase == "decode" else self.pack_keys
        return min(most, bucket.cache_rows)

    def states_read(self, phase: Phase, bucket: Bucket) -> int:
        return bucket.tokens if phase == "decode" else self.pack_states


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All that decides the shapes of a model's tensors, beside its architecture."""

    dtype: torch.dtype
    tp_degree: int
    max_length: int
    buckets: tuple[Bucket, ...]  # for prefill, in ascending order
    decode_buckets: tuple[Bucket, ...]
    cache_rows: int  # the size of the KV cache
    layers_per_graph: int | None
    pads_shards: bool = False  # to whole tiles of the chip's array, as in `Sharding`
    quantization: Quantization | None = None
    # A compiled back end may run a pack in one of these, to read fewer rows than its bucket does.
    extra_buckets: tuple[Bucket, ...] = ()
    ties_head: bool = False  # The head multiplies by the embedding's table, and has no weight.
    blockwise_attention: bool = True  # A graph takes its softmax over a block of keys at a time.
    local: LocalLayout | None = None
    bidirectional: bool = False  # The model is an encoder, so it has no KV cache and never decodes.

    @property
    def widest(self) -> int:
        return self.buckets[-1].tokens

    @property
    def encoder_tokens(self) -> int:
        return max(self.widest, self.max_length)

    def forwards(self, has_encoder: bool, decode: bool) -> list[tuple[Phase, Bucket]]:
        """Every forward that a compiled model may run."""
        shapes: list[tuple[Phase, Bucket]] = []
        if has_encoder:
            shapes.append(("encoder", Bucket(self.encoder_tokens, 0)))
        shapes += [("prefill", bucket) for bucket in self.buckets + self.extra_buckets]
        if decode:
            shapes += [("decode", bucket) for bucket in self.decode_buckets]
        return shapes

    def key_lists(self, phase: Phase, bucket: Bucket, has_encoder: bool) -> dict[str, int]:
        """The length of each list of keys that such a forward has, by name."""
        lengths = {
            "pack": bucket.tokens,
            "encoded": self.encoder_tokens if has_encoder and phase != "encoder" else 0,
            "local": self.local.keys(phase, bucket) if self.local else 0,
            "cached": 0 if self.bidirectional else bucket.cache_rows,
        }
        return {name: length for name, length in lengths.items() if length}


class ShardSummaries(NamedTuple):
    """Logits summarised over each shard of the vocabulary: a rank's share, or a tile."""

    moments: Floats  # [slots, shards, 3], as in layers/vocabulary.py
    top_logits: Floats  # [slots, candidates]: each shard's best in turn
    top_ids: Ids
    target_logits: Floats  # [targets]
    target_ranks: Ids = NO_IDS  # [targets], if they were asked for

    @classmethod
    def of(cls, shards: Sequence[Summary], size: int, target_logits: Floats) -> Self:
        """Shard i starts at id `i * size`."""
        moments = torch.stack([shard.moments for shard in shards], 1)
        top_logits = torch.cat([shard.top_logits for shard in shards], 1)
        top_ids = torch.cat([shard.top_ids + i * size for i, shard in enumerate(shards)], 1)
        return cls(
            moments.cpu().numpy(), top_logits.cpu().numpy(), top_ids.cpu().numpy(), target_logits
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


def tempered(logits: Floats, temperature: float) -> Floats:
    """The logits over the temperature. A masked one stays as it is, so that it is still known."""
    return np.where(logits > MASK_VALUE / 2, logits * np.float32(1 / temperature), logits)


def ranks_in(logits: torch.Tensor, rows: Ids, targets: Ids) -> Ids:
    """For each i, 1 and the number of logits in row `rows[i]` above that of `targets[i]`."""
    if logits.is_cpu:  # NumPy counts faster than PyTorch, and copies no rows.
        values, places = logits.numpy(), zip(rows.tolist(), targets.tolist(), strict=True)
        counts = [np.count_nonzero(values[row] > values[row, target]) for row, target in places]
        return np.array(counts, np.int32) + 1
    parts = [NO_IDS]
    for some in torch.from_numpy(np.stack([rows, targets])).to(logits.device).split(HEAD_ROWS, 1):
        above = logits[some[0]] > logits[some[0], some[1], None]
        parts.append(above.sum(1, dtype=torch.int32).cpu().numpy())
    return np.concatenate(parts) + 1


def nonfinite_per_row(rows: torch.Tensor) -> np.ndarray:
    if _is_finite(rows):  # This usual case takes only one pass.
        return np.zeros(len(rows), np.int64)
    return (~rows.isfinite()).sum(1).cpu().numpy()


def _is_finite(rows: torch.Tensor) -> bool:
    if rows.dtype == torch.bfloat16 and rows.is_cpu:
        # These come from a chip, whose host has better uses for its cores than PyTorch's threads.
        magnitudes = rows.view(torch.int16).numpy() & 0x7FFF
        return bool(magnitudes.max(initial=0) < 0x7F80)  # This is infinity, and NaNs lie above it.
    return bool(rows.sum(dtype=torch.float32).isfinite())


class Backend(Protocol):
    """`count_nonfinite` and the methods after it, except `close`, read the last forward.

    Their slots are some of its wanted slots, distinct and ascending.
    """

    @property
    def description(self) -> str: ...

    @property
    def compilations(self) -> int: ...

    @property
    def failure(self) -> Error | None:
        """Why the device is lost for good, if that is known. Any thread may ask at any time."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def static_shapes(self) -> bool:
        """Whether a batch is padded to its bucket, and cannot read more cache rows than that."""

    @property
    def padding(self) -> int:
        """How many slots of the last forward were padding."""

    @property
    def max_top_k(self) -> int:
        """The largest `top_k` that `summarise` takes."""

    @property
    def sampling_candidates(self) -> int:
        """How many of the best logits to sample from first. It is 0 if whole logits are cheap."""

    def load(self, weights: NamedWeights) -> None:
        """Copy in whole weights, by name. Each comes in the type that the checkpoint stores."""

    def prepare(self, decode: bool, everything: bool = False) -> None:
        """Compile and allocate for prefill, and perhaps decode. It is cheap when already done.

        Graphs that only some calls need wait for their first use, unless `everything` is set.
        """

    def forward(self, batch: Batch) -> None:
        """Run the layers, and write the batch's keys and values to the KV cache."""

    def fold(self, fold: Fold) -> None:
        """Write a state of every recurrent layer."""

    def count_nonfinite(self, finite_slots: Ids) -> Iterator[np.ndarray]:
        """[slots] for each layer, last first: the NaNs and infinities in the rows just written.

        It may yield nothing if finite last states at `finite_slots` prove that there are none.
        """

    def hidden_states(self, slots: Ids, layer: int | None) -> Floats:
        """[slots, width]: the input of one of the batch's `hidden_layers`, or the last state."""

    def mean_states(self, firsts: Ids, lasts: Ids) -> Floats:
        """[spans, width]: the mean of an encoder's last states in each run of wanted slots."""

    def logits(self, slots: Ids) -> Floats:
        """[slots, vocabulary]."""

    def summarise(
        self,
        slots: Ids,
        top_k: int,
        rows: Ids,
        targets: Ids,
        entropy: bool,
        temperature: float = 1.0,
        ranks: bool = False,
    ) -> ShardSummaries:
        """Also find the logit of `targets[i]` at `slots[rows[i]]`. `rows` ascend.

        The third moment, from which entropies come, need only be right if `entropy` is set. All
        results are those of the logits over `temperature`. With `ranks`, the targets get theirs.
        """

    def close(self) -> None: ...


@runtime_checkable
class AsyncBackend(Protocol):
    """A back end whose device can run a forward while the host does other work."""

    def start_forward(self, batch: Batch) -> None:
        """`forward`, but it may return first.

        The methods that read the last forward wait for it, as late as they can. Call `wait` before
        any other.
        """

    def wait(self) -> None:
        """Wait for the forward that was started, if any, and raise its error."""
