"""A back end whose KV cache holds the prefixes themselves, so that any wrong mask or row shows."""

import zlib

import numpy as np

from logitpack.arrays import NO_ROW
from logitpack.engine.head import summarise_logits

VOCAB = 5
POISON = 99  # A batch that holds this token gives NaNs everywhere, as a masked NaN does.


def logits_after(source, prefix):
    """Any change to the encoder's input or to the prefix changes them."""
    seed = zlib.crc32(repr((tuple(map(int, source)), tuple(map(int, prefix)))).encode())
    return np.array([(seed >> 6 * i & 63) / 8 + i / 100 for i in range(VOCAB)], np.float32)


class SymbolicBackend:
    description, compilations, max_top_k = "symbols", 0, 2
    vocab_size, sampling_candidates = VOCAB, 2
    failure, padding = None, 0
    shows_source = True  # If not, a NaN seems to begin in every slot of its batch.

    def __init__(self, layout, static_shapes):
        self.layout, self.static_shapes = layout, static_shapes
        self.rows, self.batches = {}, []
        self.local_rows, self.states, self.folds = {}, {}, 0

    def forward(self, batch):
        self.batches.append(batch)
        own, cached, count = batch.own, batch.cached, len(batch.input_ids)
        assert 0 < count <= batch.bucket.tokens
        assert len(set(own.rows)) == count
        assert own.rows.max() < self.layout.cache_rows
        assert not set(own.rows) & {*cached.rows, *batch.encoded.rows}
        assert all(field.dtype == np.int32 for field in (*own, *cached, *batch.encoded))
        if self.static_shapes:
            assert len(cached.rows) <= batch.bucket.cache_rows
            assert len(batch.encoded.rows) <= self.layout.encoder_tokens
        tokens = batch.input_ids.tolist()
        read = [self.rows[row] for row in (*cached.rows, *batch.encoded.rows)]
        assert not any(spoilt for *_, spoilt in read)
        is_spoilt = POISON in tokens
        self.outputs, self.is_spoilt = {}, is_spoilt
        for slot, row in enumerate(own.rows):
            seen = [tokens[key] for key in _seen(own, slot)]
            if batch.phase == "encoder":
                self.rows[row] = tuple(seen), own.cache_ids[slot], is_spoilt
                continue
            encoded = [self.rows[batch.encoded.rows[key]] for key in _seen(batch.encoded, slot)]
            source = encoded[0][0] if encoded else ()
            assert sorted(each[:2] for each in encoded) == [(source, i) for i in range(len(source))]
            keys = [(own.cache_ids[key], tokens[key], None) for key in _seen(own, slot)]
            for key in _seen(cached, slot):
                held = self.rows[cached.rows[key]][:2]
                keys.append((cached.cache_ids[key], held[1][-1], held))
            keys.sort(key=lambda key: key[0])
            assert [key[0] for key in keys] == list(range(own.cache_ids[slot] + 1))
            prefix = tuple(key[1] for key in keys)
            assert all(held in (None, (source, prefix[: at + 1])) for at, _, held in keys)
            self.rows[row] = source, prefix, is_spoilt
            if slot in batch.wanted:
                self.outputs[slot] = logits_after(source, prefix) * (np.nan if is_spoilt else 1)
        assert (batch.local is None) == (self.layout.local is None)
        if batch.local:
            self._run_local_layers(batch.in_local_layers(), [self.rows[r][1] for r in own.rows])

    def _run_local_layers(self, batch, prefixes):
        layout, own, cached = self.layout.local, batch.own, batch.cached
        assert len(set(own.rows)) == len(prefixes)
        assert 0 <= own.rows.min() <= own.rows.max() < layout.rows
        assert not set(own.rows) & set(cached.rows)
        assert all(field.dtype == np.int32 for field in (*own, *cached, *batch.local[2:]))
        if self.static_shapes:
            assert len(cached.rows) <= layout.keys(batch.phase, batch.bucket)
        if batch.phase == "prefill":
            assert len(set(batch.local.states) - {NO_ROW}) <= layout.pack_states
        assert not any(self.local_rows[row][1] for row in cached.rows)
        for slot, prefix in enumerate(prefixes):
            first = max(len(prefix) - 1 - layout.reach, 0)
            if layout.states:
                state, length = batch.local.states[slot], batch.local.state_lengths[slot]
                assert length <= first
                assert (() if state == NO_ROW else self.states[state]) == prefix[:length]
                first = length
            seen = [prefixes[key] for key in _seen(own, slot)]
            seen += [self.local_rows[cached.rows[key]][0] for key in _seen(cached, slot)]
            assert all(each == prefix[: len(each)] for each in seen)
            lengths = sorted(len(each) for each in seen if len(each) > first)
            assert lengths == list(range(first + 1, len(prefix) + 1))
        for row, prefix in zip(own.rows, prefixes, strict=True):
            self.local_rows[row] = prefix, self.is_spoilt

    def fold(self, fold):
        prefix = () if fold.source == NO_ROW else self.states[fold.source]
        for row in fold.rows:
            longer, is_spoilt = self.local_rows[row]
            assert (longer[:-1], is_spoilt) == (prefix, False)
            prefix = longer
        assert 0 <= fold.target < self.layout.local.states
        self.states[fold.target] = prefix
        self.folds += 1

    def count_nonfinite(self, finite_slots):
        """A NaN reaches the rows of the other slots in the second layer. An encoder has one."""
        batch = self.batches[-1]
        assert all(np.isfinite(self.outputs[slot]).all() for slot in finite_slots)
        yield np.full(len(batch.input_ids), int(self.is_spoilt))
        if batch.phase != "encoder" and self.shows_source:
            yield (batch.input_ids == POISON).astype(int)

    def logits(self, slots):
        assert list(slots) == sorted(set(slots))
        return np.stack([self.outputs[slot] for slot in slots])

    def summarise(self, slots, top_k, rows, targets, entropy, temperature=1.0, ranks=False):
        assert top_k <= self.max_top_k
        return summarise_logits(self.logits(slots), top_k, rows, targets, temperature, ranks)


class AsyncSymbolicBackend(SymbolicBackend):
    """A forward that was started runs only when it is waited for, and nothing may come between."""

    started, starts = None, 0

    def start_forward(self, batch):
        assert self.started is None
        self.started, self.outputs = batch, None
        self.starts += 1

    def wait(self):
        if batch := self.started:
            self.started = None
            self.forward(batch)

    def forward(self, batch):
        assert self.started is None
        super().forward(batch)

    def fold(self, fold):
        assert self.started is None
        super().fold(fold)

    def count_nonfinite(self, finite_slots):
        self.wait()
        return super().count_nonfinite(finite_slots)

    def logits(self, slots):
        self.wait()
        return super().logits(slots)


def _seen(keys, slot):
    return np.flatnonzero((keys.start_ids <= slot) & (slot < keys.end_ids))
