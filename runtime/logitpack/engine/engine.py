"""The engine: requests come and go at any time, and each step runs one batch of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from logitpack.arrays import NO_IDS
from logitpack.backends.backend import Backend, Layout
from logitpack.engine import head
from logitpack.engine.decode import RunningSequence
from logitpack.engine.prefill import Chunk
from logitpack.engine.request import OutputSpec, Request, RequestId, RequestOutput, TokenOutputs
from logitpack.engine.scheduler import Scheduler, Step
from logitpack.errors import Error
from logitpack.layers.quantization import NamedWeights
from logitpack.results import Stats


class Engine(Protocol):
    """One copy of a model, or several. Only one thread at a time may call its methods."""

    @property
    def description(self) -> str: ...

    @property
    def stats(self) -> Stats:
        """The totals, except `tokens_requested`, which the client counts."""

    @property
    def has_requests(self) -> bool: ...

    @property
    def failure(self) -> Error | None:
        """Why the engine can never work again, if that is so. Any thread may ask at any time."""

    def submit(self, requests: Sequence[Request]) -> None: ...

    def abort(self, request_ids: Iterable[RequestId]) -> None: ...

    def step(self) -> list[RequestOutput]:
        """Do the next piece of work. After an exception, call `reset` before anything else."""

    def reset(self) -> None:
        """Drop all requests, and all that the KV cache holds."""

    def reset_prefix_cache(self) -> None: ...

    def load(self, weights: NamedWeights) -> None:
        """Copy in weights by name, while there are no requests. This empties the prefix cache."""

    def prepare(self, decode: bool, everything: bool = False) -> None:
        """Compile and allocate for prefill, and perhaps decode."""

    def close(self) -> None: ...


class _NotFinite(Exception):
    def __init__(self, suspects: Iterable[Request]) -> None:
        self.suspects = {request.id for request in suspects}


class LocalEngine:
    """The engine for one copy of a model, in this process."""

    def __init__(self, backend: Backend, layout: Layout, prefix_cache: int) -> None:
        self._backend, self._layout, self._prefix_cache = backend, layout, prefix_cache
        self.description, self._stats = backend.description, Stats()
        self.scheduler = Scheduler(layout, prefix_cache, backend.static_shapes)

    @property
    def stats(self) -> Stats:
        return replace(self._stats, compilations=self._backend.compilations)

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.requests)

    @property
    def failure(self) -> Error | None:
        return self._backend.failure

    def submit(self, requests: Sequence[Request]) -> None:
        self.scheduler.add(requests)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        for request_id in request_ids:
            self.scheduler.abort(request_id)

    def step(self) -> list[RequestOutput]:
        step = self.scheduler.schedule()
        self._run(step)
        try:
            outputs = self._sample(step.sequences) if step.sequences else self._read(step.chunks)
            outputs += self._read_images(step) if step.images else []
        except _NotFinite as fault:
            return self._isolate(fault.suspects)
        outputs = [output for output in outputs if output.id in self.scheduler.requests]
        for output in outputs:
            if output.finished:
                self.scheduler.remove(output.id)
        self.scheduler.finish(step)
        return outputs

    def reset(self) -> None:
        self.scheduler = Scheduler(self._layout, self._prefix_cache, self._backend.static_shapes)

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.clear()

    def load(self, weights: NamedWeights) -> None:
        self.reset_prefix_cache()
        self._backend.load(weights)

    def prepare(self, decode: bool, everything: bool = False) -> None:
        self._backend.prepare(decode, everything)

    def close(self) -> None:
        self._backend.close()

    def _run(self, step: Step) -> None:
        if step.chunks:
            self._stats += Stats(tokens_cached=sum(chunk.tokens_cached for chunk in step.chunks))
        for batch in step.batches:
            self._backend.forward(batch)
            tokens = len(batch.input_ids)
            padding = batch.bucket.tokens - tokens if self._backend.static_shapes else 0
            self._stats += Stats(forwards=1, tokens_computed=tokens, tokens_padded=padding)

    def _read(self, chunks: Sequence[Chunk]) -> list[RequestOutput]:
        """Chunks that want the same kind of output share one run of the head."""
        by_spec: dict[OutputSpec, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            if not chunk.group.generates:
                by_spec[chunk.group.spec].append(chunk)
        outputs = []
        for spec, alike in by_spec.items():
            slots = [chunk.read_slots for chunk in alike]
            targets = np.concatenate([chunk.read_targets[chunk.read_is_new] for chunk in alike])
            found, faulty, start = TokenOutputs(), np.zeros(0, np.bool_), 0
            if len(targets):
                found = head.read(self._backend, spec, np.concatenate(slots), targets)
                faulty = head.is_faulty(found)
            for chunk, count in zip(alike, map(len, slots), strict=True):
                own, start = slice(start, start + count), start + count
                if len(suspects := chunk.read_requests[chunk.read_is_new][faulty[own]]):
                    raise _NotFinite(chunk.group.requests[index] for index in suspects)
                finished = chunk.group.outputs(chunk, found.at(own))
                outputs += [RequestOutput(request.id, values) for request, values in finished]
        return outputs

    def _read_images(self, step: Step) -> list[RequestOutput]:
        found = head.read(self._backend, step.images[0].spec, step.batches[0].wanted, NO_IDS)
        if len(faulty := np.flatnonzero(head.is_faulty(found))):
            raise _NotFinite(step.images[index] for index in faulty.tolist())
        return [RequestOutput(r.id, found.at(slice(n, n + 1))) for n, r in enumerate(step.images)]

    def _sample(self, sequences: Sequence[RunningSequence]) -> list[RequestOutput]:
        found = list(zip(sequences, head.next_tokens(self._backend, sequences), strict=True))
        if suspects := [sequence.request for sequence, values in found if values is None]:
            raise _NotFinite(suspects)
        outputs = []
        for sequence, values in found:
            assert values
            sequence.generated.append(values.token_ids.item())
            sequence.isolated = False
            outputs.append(RequestOutput(sequence.request.id, values, sequence.is_finished))
        return outputs

    def _unfinished(self) -> dict[RequestId, Request]:
        """Each request in a form that goes on from where it is, after a `reset`."""
        running = {key: each.resumable() for key, each in self.scheduler.running.items()}
        return self.scheduler.requests | running

    def _isolate(self, suspects: set[RequestId]) -> list[RequestOutput]:
        """Find the request behind a NaN, which spreads to others even through the mask.

        Any cached row may be spoilt, so all requests start again, and the suspects run alone. One
        that fails alone is at fault.
        """
        requests = self._unfinished()
        guilty = [key for key in suspects if key in requests and requests[key].isolated]
        self.reset()
        innocent = [request for key, request in requests.items() if key not in suspects]
        rerun = (requests[key] for key in sorted(suspects.difference(guilty)) if key in requests)
        self.submit([replace(request, isolated=True) for request in rerun])
        self.submit(innocent)
        reason = (
            "the model gave a NaN or an infinity; check its weights, and if dtype is float16, "
            "use bfloat16 or float32"
        )
        return [RequestOutput(key, TokenOutputs(), True, reason) for key in guilty]
