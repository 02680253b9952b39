"""The sizes of a model's caches: the least that can work, and what spare memory adds to that."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from logitpack.backends.interface import Layout, LocalLayout
from logitpack.layers.architecture import Architecture
from logitpack.layers.attention import CacheRow
from logitpack.layers.delta_rule import state_size
from logitpack.layers.transformer import Transformer

# These cover two packs in flight, a state being made, and a few groups and running sequences.
_LEAST_STATES = 2 * LocalLayout.pack_states + 6
_MOST_STATES = 1024
# A pack of 512 can start from the rows of the one before, while those have yet to be folded.
_LONGEST_RECURRENT_TAIL = 640
_ROWS_PER_STATE = 64  # A running sequence or a checkpoint has about this many local rows.
_TOKENS_PER_STATE = 32  # A sequence with fewer tokens than about this needs no state.
# Windows get room for the lesser of these, or a few chats that took turns would evict each other.
_LEAST_WINDOWS, _LEAST_WINDOW_ROWS = 8, 8192
# Local layers may take this much of the spare memory. A row of the others holds a token of context,
# and is far smaller.
_MOST_LOCAL_SHARE = 0.75


class CacheBytes(NamedTuple):
    """What each entry takes on one rank, over all the layers that have such entries."""

    row: int
    local_row: int
    state: int

    @classmethod
    def of(
        cls, model: Transformer, layout: Layout, kinds: Mapping[int, CacheRow] | None = None
    ) -> "CacheBytes":
        """`kinds` take the place of the model's own rows."""
        local = model.architecture.local_layers if layout.local else ()
        rows = (kinds or model.decoder.cache_rows).items()
        sizes = {index: width * dtype.itemsize for index, (width, dtype) in rows}
        nets = model.decoder.delta_nets.values()
        local_row = sum(size for index, size in sizes.items() if index in local)
        state = sum(4 * state_size(net.shape) for net in nets)
        return cls(sum(sizes.values()) - local_row, local_row, state)

    def total(self, layout: Layout) -> int:
        """Each cache has rows for padding, and each size of bucket has those that it computes."""
        if layout.bidirectional:
            return 0
        buckets = (*layout.buckets, *layout.extra_buckets, *layout.decode_buckets)
        more = 2 + sum({bucket.tokens for bucket in buckets})
        total = self.row * (layout.cache_rows + more)
        if local := layout.local:
            total += self.local_row * (local.rows + more) + self.state * (local.states + 1)
        return total


class Spare(NamedTuple):
    """Entries beyond the least that can work. They hold running sequences and cached prefixes."""

    rows: int = 0
    local_rows: int = 0
    states: int = 0

    @classmethod
    def within(
        cls, room: int, most_rows: int, tokens: int, layout: Layout, sizes: CacheBytes
    ) -> "Spare":
        """As many as `room` bytes hold, up to `most_rows` and the local entries for `tokens`."""
        local, room = layout.local, max(room, 0)
        if not local:
            return cls(min(room // sizes.row, most_rows))
        # The local layers grow by units: a row of a window, or a state with its rows.
        rows_in_unit, most_units = 1, tokens
        if local.states:
            rows_in_unit = _ROWS_PER_STATE
            most_units = min(tokens // _TOKENS_PER_STATE, _MOST_STATES)
        unit = rows_in_unit * sizes.local_row + sizes.state
        share = min(sizes.local_row / (sizes.local_row + sizes.row), _MOST_LOCAL_SHARE)
        first_units = min(int(room * share) // unit, most_units)
        rows = min((room - first_units * unit) // sizes.row, most_rows) if sizes.row else most_rows
        units = min((room - rows * sizes.row) // unit, most_units)
        return cls(rows, units * rows_in_unit, units if local.states else 0)


def cache_rows(architecture: Architecture, length: int, pack: int, spare: Spare) -> int:
    """The KV cache must hold the longest sequence, with its encoder's output, and one pack."""
    return length * (2 if architecture.encoder else 1) + pack + spare.rows


def local_layout(
    architecture: Architecture, length: int, pack: int, spare: Spare, compiles: bool
) -> LocalLayout | None:
    """None means that all layers keep every token, since windows would save too little."""
    layers = [architecture.layers[index] for index in architecture.local_layers]
    window = max((layer.window or 0 for layer in layers), default=0)
    if any(layer.linear for layer in layers):
        assert architecture.delta_net
        local = LocalLayout(
            rows=0,
            states=_LEAST_STATES + spare.states,
            reach=architecture.delta_net.taps - 1,
            longest_tail=_LONGEST_RECURRENT_TAIL,
            pack_keys=_LONGEST_RECURRENT_TAIL,
            # A graph pays for every state that it could read.
            pack_states=LocalLayout.pack_states + (0 if compiles else min(spare.states // 4, 56)),
        )
    elif 0 < 2 * window < length:
        local = LocalLayout(
            rows=0,
            reach=window - 1,
            longest_tail=window - 1,
            pack_keys=max(2 * window, 1024),  # A pack may end one sequence and go on with another.
            period=max(16 * window, LocalLayout.period),
        )
    else:
        return None
    # One group holds its tail, and a second pack lets its generations fill theirs.
    least = local.working_rows(pack) + local.held_tail + pack
    least = max(least, min(_LEAST_WINDOWS * window, _LEAST_WINDOW_ROWS, length) + pack)
    return replace(local, rows=least + spare.local_rows)
