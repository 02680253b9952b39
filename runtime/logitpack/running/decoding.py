"""Generation: prompts go through packs into the pool, and then many sequences step together.

A prompt's last token is fed by its first step, so all tokens are drawn in one way.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from logitpack.backends.reduction import Floats, Reduction, reduce_logits
from logitpack.running.forwards import Forwards
from logitpack.running.isolation import NotFinite
from logitpack.running.readers import Predictions
from logitpack.running.streams import Drawn, Prompt, Stream
from logitpack.running.watching import check_in
from logitpack.scheduling.batches import Batch, Request, batches
from logitpack.scheduling.plan import Ids, Pack
from logitpack.scheduling.pool import Pool, Step

_NONE: Ids = np.empty(0, np.int32)


def decode(
    forwards: Forwards, top_k: int, keep_logits: bool, prompts: Sequence[Prompt]
) -> Iterator[tuple[int, Drawn]]:
    layout = forwards.layout
    requests = [Request(each.ids[:-1], len(each.ids) - 1, source=each.source) for each in prompts]
    for batch in batches(requests, layout.buckets, layout.encoder_tokens):
        if batch.sources is not None:
            forwards.worker.run(partial(forwards.encode, batch.sources))
        pool, live = Pool(layout.pool_rows), list[Stream]()
        waiting = _Queue(forwards, batch, prompts, pool)
        while True:
            while len(live) < layout.steps[-1].tokens and (admitted := waiting.admit()):
                live.append(admitted)
            if not live:
                break
            check_in()
            results = _step(forwards, batch, live, top_k, keep_logits)
            for stream, drawn in zip(live, results, strict=True):
                if drawn:
                    pool.release(stream.rows)
                    yield batch.indices[stream.place], drawn
            live = [stream for stream, drawn in zip(live, results, strict=True) if not drawn]


def _step(
    forwards: Forwards, batch: Batch, live: list[Stream], top_k: int, keep_logits: bool
) -> list[Drawn | None]:
    segments = np.array([batch.segments[stream.place] for stream in live if batch.sources])
    step = Step.of(
        [stream.ids[-1] for stream in live],
        [stream.rows[: len(stream.ids)] for stream in live],
        batch.sources.spans(segments) if batch.sources else None,
    )

    def run() -> tuple[Reduction, Floats | None]:
        forwards.step(step)
        if not keep_logits and all(stream.takes_argmax for stream in live):
            return forwards.backend.reduce(_NONE, _NONE, top_k), None
        logits = forwards.backend.logits()
        return reduce_logits(logits, _NONE, _NONE, top_k), logits.numpy()

    reduction, logits = forwards.worker.run(run)
    if len(faulty := np.flatnonzero(~np.isfinite(reduction.log_totals))):
        raise NotFinite([batch.indices[live[row].place] for row in faulty])
    rows = np.arange(len(live), dtype=np.int32)
    if logits is None:
        tokens, chosen = reduction.top_ids[:, 0].tolist(), reduction.top_logits[:, 0]
    else:
        tokens = [stream.choose(row) for stream, row in zip(live, logits, strict=True)]
        chosen = logits[rows, tokens]
    predictions = zip(*Predictions.of(reduction, rows, chosen), strict=True)
    kept = logits if keep_logits and logits is not None else [None] * len(live)
    return list(map(Stream.add, live, tokens, predictions, kept))


class _Queue:
    """Admits prompts in sorted order, and runs each pack only when a prompt needs it."""

    def __init__(
        self, forwards: Forwards, batch: Batch, prompts: Sequence[Prompt], pool: Pool
    ) -> None:
        self._forwards, self._pool = forwards, pool
        places = zip(batch.plan.order.tolist(), batch.plan.shared.tolist(), strict=True)
        self._waiting = [
            (place, shared, prompts[batch.indices[place]]) for place, shared in places
        ][::-1]
        self._packs = batch.packs()
        self._next_pack = next(self._packs, None)
        self._path = _NONE  # the rows of the last prompt admitted, which the next may share
        self._unclaimed = _NONE  # the rows of computed slots that belong to later prompts

    def admit(self) -> Stream | None:
        """None if all are admitted, or the pool is too full for now."""
        if not self._waiting:
            return None
        place, shared, prompt = self._waiting[-1]
        self._pool.release(self._path[shared:])
        self._path, own = self._path[:shared], len(prompt.ids) - 1 - shared
        while len(self._unclaimed) < own and (pack := self._next_pack):
            if self._pool.free < pack.filled:
                return None
            check_in()
            rows = self._pool.take(pack.filled)
            self._forwards.worker.run(partial(self._compute, pack, rows))
            self._unclaimed, self._next_pack = (
                np.append(self._unclaimed, rows),
                next(self._packs, None),
            )
        if self._pool.free < prompt.budget:
            return None
        self._waiting.pop()
        self._path, self._unclaimed = (
            np.append(self._path, self._unclaimed[:own]),
            self._unclaimed[own:],
        )
        return Stream(
            place, prompt, np.append(self._pool.share(self._path), self._pool.take(prompt.budget))
        )

    def _compute(self, pack: Pack, rows: Ids) -> None:
        self._forwards.forward(pack)
        self._forwards.backend.keep(rows)
