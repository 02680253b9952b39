"""Turns the last forward's hidden states into the outputs that requests want."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.backends.interface import Backend, ShardSummaries
from logitpack.engine.decode import RunningSequence
from logitpack.engine.request import OutputSpec, TokenOutputs
from logitpack.engine.sampler import Candidates, sample, sample_candidates
from logitpack.layers import vocabulary
from logitpack.layers.basic import MASK_VALUE

# When the back end cannot find the top k itself, the host takes this many rows of logits at a time.
_HOST_ROWS = 256


class Distributions(NamedTuple):
    """The next-token distribution at some slots, reduced over the whole vocabulary."""

    log_totals: np.ndarray  # [slots] in float64: a logit minus this is a log-probability
    entropies: Floats
    top_logits: Floats  # [slots, k], best first
    top_ids: Ids

    @classmethod
    def of(cls, shards: ShardSummaries, top_k: int) -> "Distributions":
        peaks, sums, weighted = shards.moments.transpose(2, 1, 0).astype(np.float64, "C")
        # A shard of banned tokens adds nothing. Its sums may be NaN, which is -inf minus -inf.
        is_banned = peaks < float(np.float32(MASK_VALUE))
        peaks[is_banned], sums[is_banned], weighted[is_banned] = MASK_VALUE, 0, 0
        peak = peaks.max(0)
        peak[peak <= MASK_VALUE / 2] = np.nan  # With every token banned, there is no distribution.
        with np.errstate(all="ignore"):  # The engine looks for NaNs afterwards.
            scales = np.exp(peaks - peak)
            total = (scales * sums).sum(0)
            log_total = np.log(total)
            entropies = log_total - (scales * (weighted + sums * (peaks - peak))).sum(0) / total
            log_totals = peak + log_total
        logits = shards.top_logits
        # Both `argmax` and a stable sort give a tie to the earlier shard, which has the lower ids.
        order = logits.argmax(1)[:, None] if top_k == 1 else np.argsort(-logits, 1, kind="stable")
        best = np.arange(len(logits))[:, None], order[:, :top_k]
        top_logits, top_ids = logits[best], shards.top_ids[best]
        for row in np.flatnonzero(top_logits[:, -1] <= MASK_VALUE):
            _list_banned_tokens(top_logits[row], top_ids[row])
        return cls(log_totals, entropies.astype(np.float32), top_logits, top_ids)

    def outputs(
        self, spec: OutputSpec, rows: np.ndarray, tokens: Ids, token_logits: Floats
    ) -> TokenOutputs:
        """A token that is among the top k gets the very same number in both places."""
        totals, top = self.log_totals[rows], (rows, slice(spec.top_k))
        with np.errstate(invalid="ignore", over="ignore"):
            logprobs = (token_logits - totals).astype(np.float32)
            top_logprobs = (self.top_logits[top] - totals[:, None]).astype(np.float32)
        entropies = self.entropies[rows] if spec.entropy else None
        return TokenOutputs(tokens, logprobs, self.top_ids[top], top_logprobs, entropies)


def _list_banned_tokens(top_logits: Floats, top_ids: Ids) -> None:
    """End a top k with the lowest banned ids, in place, when fewer than k tokens are allowed.

    A shard masks its padding and its best token with a finite value, which outranks a logit of
    -inf. Its own list may therefore end with a repeated id, or with one outside the vocabulary.
    """
    is_banned = top_logits <= MASK_VALUE
    unlisted = np.setdiff1d(np.arange(len(top_ids)), top_ids[~is_banned])
    top_logits[is_banned], top_ids[is_banned] = -np.inf, unlisted[: is_banned.sum()]


def read(backend: Backend, spec: OutputSpec, slots: Ids, targets: Ids) -> TokenOutputs:
    """The outputs at `slots`, which may repeat. `targets` are the tokens to score there."""
    distinct, rows = np.unique(slots, return_inverse=True)
    if spec.top_k:
        pairs, places = np.unique(rows.astype(np.int64) << 32 | targets, return_inverse=True)
        pair_rows, pair_targets = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
        shards = _summarise(backend, distinct, spec.top_k, pair_rows, pair_targets, spec.entropy)
        found = Distributions.of(shards, spec.top_k)
        return found.outputs(spec, rows, targets, shards.target_logits[places])
    if spec.logits:
        outputs = TokenOutputs(logits=backend.logits(distinct))
    else:
        states = [backend.hidden_states(distinct, layer) for layer in spec.hidden_layers]
        outputs = TokenOutputs(hidden_states=np.stack(states, 1))
    return outputs if np.array_equal(distinct, slots) else outputs.at(rows)


def next_tokens(
    backend: Backend, sequences: Sequence[RunningSequence]
) -> list[TokenOutputs | Exception | None]:
    """Choose the next token of each sequence in a decode step.

    A sequence gets None if its logits hold a NaN, and the exception if its sampling raises one.
    """
    slots = np.arange(len(sequences), dtype=np.int32)
    specs = [each.request.spec for each in sequences]
    top_k, entropy = max(spec.top_k for spec in specs), any(spec.entropy for spec in specs)
    sampled = [n for n, s in enumerate(sequences) if not s.params.takes_argmax(len(s.generated))]
    logits: dict[int, Floats] = {}  # The host has these whole rows, by slot.
    returned = [slot for slot, spec in enumerate(specs) if spec.logits]
    if ((sampled or returned) and not backend.sampling_candidates) or top_k > backend.max_top_k:
        whole = backend.logits(slots)
        shards, logits = summarise_logits(whole, top_k), dict(enumerate(whole))
    else:
        top_k = max(top_k, backend.sampling_candidates) if sampled else top_k
        shards = backend.summarise(slots, top_k, NO_IDS, NO_IDS, entropy)
    found = Distributions.of(shards, top_k)
    is_finite = np.isfinite(found.log_totals)
    tokens, chosen = found.top_ids[:, 0].copy(), found.top_logits[:, 0].copy()

    unsettled, errors = [], dict[int, Exception]()
    for slot in sampled:
        if not is_finite[slot]:
            continue
        each, ids, top = sequences[slot], found.top_ids[slot], found.top_logits[slot]
        candidates = Candidates(ids, top, found.log_totals.item(slot), backend.vocab_size)
        try:
            token = None
            if not logits:
                token = sample_candidates(
                    candidates, each.params, each.request.prompt, each.generated
                )
            if token is None:
                unsettled.append(slot)
            else:
                tokens[slot], chosen[slot] = token, top[(ids == token).argmax()]
        except Exception as error:
            errors[slot] = error
    if missing := sorted({*unsettled, *returned} - logits.keys()):
        logits = dict(zip(missing, backend.logits(slots[missing]), strict=True))
    for slot in unsettled:
        each = sequences[slot]
        try:
            token = sample(logits[slot], each.params, each.request.prompt, each.generated)
            tokens[slot], chosen[slot] = token, logits[slot][token]
        except Exception as error:
            errors[slot] = error

    by_spec = {spec: found.outputs(spec, slots, tokens, chosen) for spec in set(specs)}
    outputs: list[TokenOutputs | Exception | None] = []
    for slot, spec in enumerate(specs):
        values = by_spec[spec].at(slice(slot, slot + 1))
        if spec.logits:
            values = values._replace(logits=logits[slot][None].copy())
        outputs.append(errors.get(slot, values) if is_finite[slot] else None)
    return outputs


def _summarise(
    backend: Backend, slots: Ids, top_k: int, rows: Ids, targets: Ids, entropy: bool
) -> ShardSummaries:
    if top_k <= backend.max_top_k:
        return backend.summarise(slots, top_k, rows, targets, entropy)
    parts = []
    for start in range(0, len(slots), _HOST_ROWS):
        own = slice(*rows.searchsorted([start, start + _HOST_ROWS]))
        logits = backend.logits(slots[start : start + _HOST_ROWS])
        parts.append(summarise_logits(logits, top_k, rows[own] - start, targets[own]))
    return ShardSummaries.concatenate(parts)


def summarise_logits(
    logits: Floats, top_k: int, rows: Ids = NO_IDS, targets: Ids = NO_IDS
) -> ShardSummaries:
    """Treats whole logits on the host as one shard."""
    summary = vocabulary.summarise(torch.from_numpy(logits), top_k)
    return ShardSummaries.of([summary], 0, logits[rows, targets])


def is_faulty(outputs: TokenOutputs) -> np.ndarray:
    """Which positions hold a NaN or an overflow. A logit of -inf only bans its token."""
    # One number for each position shows the fault, with no array of flags as large as the logits.
    if outputs.logprobs is not None:
        witnesses = np.exp(outputs.logprobs)
    elif outputs.logits is not None:
        witnesses = torch.from_numpy(outputs.logits).amax(1).numpy()
    else:
        witnesses = torch.from_numpy(outputs.hidden_states).sum((1, 2)).numpy()
    return np.asarray(~np.isfinite(witnesses))
