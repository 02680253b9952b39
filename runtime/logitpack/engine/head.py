"""Turns the last forward's hidden states into the outputs that requests want."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.backends.interface import HEAD_ROWS, Backend, ShardSummaries, ranks_in, tempered
from logitpack.engine import _planner
from logitpack.engine.decode import RunningSequence
from logitpack.engine.prefill import TO_SAMPLE, Chunk
from logitpack.engine.request import OutputSpec, RequestId, TokenOutputs
from logitpack.engine.sampler import Candidates, sample, sample_candidates
from logitpack.layers import vocabulary
from logitpack.layers.basic import MASK_VALUE

_FIRST_CHOICE = OutputSpec(top_k=1)


class Distributions(NamedTuple):
    """The next-token distribution at some slots, reduced over the whole vocabulary."""

    log_totals: np.ndarray  # [slots] in float64: a logit minus this is a log-probability
    entropies: Floats
    top_logits: Floats  # [slots, k], best first
    top_ids: Ids

    @classmethod
    def of(cls, shards: ShardSummaries, top_k: int) -> "Distributions":
        moments = np.ascontiguousarray(shards.moments, np.float32)
        log_totals, entropies = np.empty(len(moments)), np.empty(len(moments), np.float32)
        _planner.join_shards(moments, log_totals, entropies, MASK_VALUE)
        top_logits, top_ids = shards.top_logits, shards.top_ids
        if top_logits.shape[1] > 1:
            # Both `argmax` and a stable sort give a tie to the earlier shard, with the lower ids.
            if top_k == 1:
                order = top_logits.argmax(1)[:, None]
            else:
                order = np.argsort(-top_logits, 1, kind="stable")[:, :top_k]
            best = np.arange(len(order))[:, None], order
            top_logits, top_ids = top_logits[best], top_ids[best]
        if top_k > 1:  # A row whose first choice is banned has no distribution.
            for row in np.flatnonzero(top_logits[:, -1] <= MASK_VALUE):
                _list_banned_tokens(top_logits[row], top_ids[row])
        return cls(log_totals, entropies, top_logits, top_ids)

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
    distinct, rows = _distinct(slots)
    if spec.top_k:
        pairs, places = _distinct(rows.astype(np.int64) << 32 | targets)
        pair_rows, pair_targets = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
        shards = _summarise(backend, distinct, spec, pair_rows, pair_targets)
        found = Distributions.of(shards, spec.top_k)
        outputs = found.outputs(spec, rows, targets, shards.target_logits[places])
        if spec.ranks:
            # Among equal logits, the order of the top k decides, so that no two share a rank.
            ranks = np.maximum(shards.target_ranks[places], spec.top_k + 1)
            listed, columns = (outputs.top_ids == targets[:, None]).nonzero()
            ranks[listed] = columns + 1
            return outputs._replace(ranks=ranks)
        return outputs
    if spec.logits:
        outputs = TokenOutputs(logits=backend.logits(distinct))
    else:
        states = [backend.hidden_states(distinct, layer) for layer in spec.hidden_layers]
        outputs = TokenOutputs(hidden_states=np.stack(states, 1))
    return outputs if np.array_equal(distinct, slots) else outputs.at(rows)


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the inverse, which takes thrice as long for the few values of a pack."""
    ordered = np.sort(values)
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    return distinct, distinct.searchsorted(values)


def sample_targets(backend: Backend, chunks: Sequence[Chunk]) -> dict[RequestId, Exception]:
    """Fill in the targets that are `TO_SAMPLE`. Returns the errors that sampling raised."""
    reads = [
        (chunk, read)
        for chunk in chunks
        if chunk.group.samples_last
        for read in np.flatnonzero(chunk.read_targets == TO_SAMPLE).tolist()
    ]
    errors = {}
    for start in range(0, len(reads), HEAD_ROWS):
        some = reads[start : start + HEAD_ROWS]
        slots = np.array([chunk.keys.start_ids[chunk.read_places[read]] for chunk, read in some])
        distinct, rows = _distinct(slots)
        logits = backend.logits(distinct)
        for (chunk, read), row in zip(some, rows.tolist(), strict=True):
            request = chunk.group.requests[chunk.read_requests.item(read)]
            assert request.last_sampling
            chunk.read_targets[read] = 0
            if np.isfinite(logits[row].max()):  # Otherwise the read itself will show the fault.
                prompt = np.concatenate([request.prompt, request.continuation[:-1]])
                try:
                    token = sample(logits[row], request.last_sampling, prompt, ())
                    chunk.read_targets[read] = token
                except Exception as error:
                    errors[request.id] = error
    return errors


def next_tokens(
    backend: Backend, sequences: Sequence[RunningSequence], slots: Ids
) -> list[TokenOutputs | Exception | None]:
    """Choose the next token of each sequence in a decode step.

    A sequence gets None if its logits hold a NaN, and the exception if its sampling raises one.
    """
    specs = [each.request.spec for each in sequences]
    sampled = [n for n, s in enumerate(sequences) if not s.params.takes_argmax(len(s.generated))]
    if not sampled and all(spec == _FIRST_CHOICE for spec in specs):
        return _first_choices(backend, slots)
    top_k, entropy = max(spec.top_k for spec in specs), any(spec.entropy for spec in specs)
    logits: dict[int, Floats] = {}  # The host has these whole rows, by slot.
    returned = [slot for slot, spec in enumerate(specs) if spec.logits or spec.alternatives]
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

    bounds = range(len(slots) + 1)
    by_spec = {
        spec: found.outputs(spec, slots, tokens, chosen).split(bounds) for spec in set(specs)
    }
    outputs: list[TokenOutputs | Exception | None] = []
    for slot, spec in enumerate(specs):
        values = by_spec[spec][slot]
        if spec.logits:
            values = values._replace(logits=logits[slot][None].copy())
        if spec.alternatives:
            listed = np.array([spec.alternatives], np.int32)
            with np.errstate(invalid="ignore"):
                logprobs = (logits[slot][listed] - found.log_totals[slot]).astype(np.float32)
            values = values._replace(top_ids=listed, top_logprobs=logprobs)
        outputs.append(errors.get(slot, values) if is_finite[slot] else None)
    return outputs


def _first_choices(backend: Backend, slots: Ids) -> list[TokenOutputs | Exception | None]:
    """`next_tokens` where all are greedy and want nothing more.

    It makes few calls of NumPy, since each finds cold caches after a forward on a CPU.
    """
    found = Distributions.of(backend.summarise(slots, 1, NO_IDS, NO_IDS, False), 1)
    best, totals = found.top_logits.tolist(), found.log_totals.tolist()
    # [slots, 1, 1], so that one index gives the arrays of a sequence.
    pairs = zip(best, totals, strict=True)
    logprobs = np.array([[[logit - total]] for (logit,), total in pairs], np.float32)
    ids = found.top_ids[:, None].copy()
    return [
        TokenOutputs(ids[n, 0], logprobs[n, 0], ids[n], logprobs[n])
        if math.isfinite(total)
        else None
        for n, total in enumerate(totals)
    ]


def _summarise(
    backend: Backend, slots: Ids, spec: OutputSpec, rows: Ids, targets: Ids
) -> ShardSummaries:
    top_k, temperature, ranks = spec.top_k, spec.temperature, spec.ranks
    if top_k <= backend.max_top_k:
        return backend.summarise(slots, top_k, rows, targets, spec.entropy, temperature, ranks)
    parts = []
    for start in range(0, len(slots), HEAD_ROWS):
        own = slice(*rows.searchsorted([start, start + HEAD_ROWS]))
        logits = backend.logits(slots[start : start + HEAD_ROWS])
        parts.append(
            summarise_logits(logits, top_k, rows[own] - start, targets[own], temperature, ranks)
        )
    return ShardSummaries.concatenate(parts)


def summarise_logits(
    logits: Floats,
    top_k: int,
    rows: Ids = NO_IDS,
    targets: Ids = NO_IDS,
    temperature: float = 1.0,
    ranks: bool = False,
) -> ShardSummaries:
    """Treats whole logits on the host as one shard."""
    logits = logits if temperature == 1 else tempered(logits, temperature)
    whole = torch.from_numpy(logits)
    shards = ShardSummaries.of([vocabulary.summarise(whole, top_k)], 0, logits[rows, targets])
    return shards._replace(target_ranks=ranks_in(whole, rows, targets)) if ranks else shards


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
