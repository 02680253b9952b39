"""The engine: requests come and go at any time, and each step runs one batch of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np
import torch

from logitpack.arrays import NO_IDS, Mask
from logitpack.backends.config import EngineConfig, GrowingBackend
from logitpack.backends.interface import AsyncBackend, Backend, Batch, Layout
from logitpack.backends.sizing import setting
from logitpack.engine import faults, head
from logitpack.engine.encoder import EncoderEngine
from logitpack.engine.faults import Fault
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


class LocalEngine:
    """The engine for one copy of a decoder.

    If it `overlaps`, it schedules the next pack while one runs, and starts that pack before it
    returns this one's outputs. Which packs run depends on the requests alone, and never on timing.
    """

    def __init__(
        self, backend: Backend, layout: Layout, prefix_cache: int, overlaps: bool = False
    ) -> None:
        self._backend, self._layout, self._prefix_cache = backend, layout, prefix_cache
        self._async = backend if overlaps and isinstance(backend, AsyncBackend) else None
        self._started: Step | None = None  # The last step started this one's forward.
        self.description = backend.description
        self._forwards = self._tokens_computed = self._tokens_padded = self._tokens_cached = 0
        self.scheduler = Scheduler(layout, prefix_cache, backend.static_shapes)

    @property
    def stats(self) -> Stats:
        return Stats(
            forwards=self._forwards,
            tokens_computed=self._tokens_computed,
            tokens_padded=self._tokens_padded,
            compilations=self._backend.compilations,
            tokens_cached=self._tokens_cached,
        )

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.requests)

    @property
    def failure(self) -> Error | None:
        return self._backend.failure

    def submit(self, requests: Sequence[Request]) -> None:
        self.scheduler.add(requests)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        self._cancel_started()
        self.scheduler.abort(request_ids)

    def step(self) -> list[RequestOutput]:
        step = self._started or self.scheduler.schedule()
        if step.sequences:
            outputs, fault = self._decode(step)
        else:
            outputs, fault = self._prefill(step)
        if fault:
            outputs += [RequestOutput.failure(each.id, faults.REASON) for each in fault.guilty]
        outputs = [output for output in outputs if output.id in self.scheduler.requests]
        self.scheduler.finish(step, [output.id for output in outputs if output.finished], fault)
        return outputs

    def reset(self) -> None:
        self._started = None
        self.scheduler = Scheduler(self._layout, self._prefix_cache, self._backend.static_shapes)

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.clear()

    def load(self, weights: NamedWeights) -> None:
        self.reset_prefix_cache()
        self._wait()
        self._backend.load(weights)

    def prepare(self, decode: bool, everything: bool = False) -> None:
        self._cancel_started()  # A check would overwrite its hidden states.
        self._wait()
        self._backend.prepare(decode, everything)

    def close(self) -> None:
        with suppress(Exception):  # Nobody wants that forward's result any more.
            self._wait()
        self._backend.close()

    def _forward(self, batch: Batch) -> None:
        self._fold()
        self._backend.forward(batch)
        self._count(batch)

    def _start(self, step: Step) -> None:
        assert self._async
        self._started = step
        for batch in step.batches:
            self._fold()
            self._async.start_forward(batch)
            self._count(batch)

    def _fold(self) -> None:
        """Wait for the last forward, and then make the states that the next one may read."""
        self._wait()
        if local := self.scheduler.cache.local:
            folds, local.folds = local.folds, []
            for fold in folds:
                self._backend.fold(fold)

    def _wait(self) -> None:
        if self._async:
            self._async.wait()

    def _cancel_started(self) -> None:
        """The device may go on writing its rows, since any later forward waits for it."""
        if self._started:
            self.scheduler.cancel(self._started)
            self._started = None

    def _count(self, batch: Batch) -> None:
        self._forwards += 1
        self._tokens_computed += len(batch.input_ids)
        self._tokens_padded += self._backend.padding

    def _prefill(self, step: Step) -> tuple[list[RequestOutput], Fault | None]:
        """The rows are checked too, since a NaN in them need not show in any wanted output."""
        looks_ahead = self._async is not None and self.scheduler.can_look_past(step)
        if looks_ahead and not self._started:
            self._start(step)
        batches = () if self._started else step.batches
        self._started = None
        for batch in batches:
            self._forward(batch)
            if batch.phase == "encoder" and (damage := faults.inspect(self._backend)):
                return [], faults.in_encoder(step.chunks, damage)
        following = self.scheduler.schedule_after(step) if looks_ahead else None
        unsampled = head.sample_targets(self._backend, step.chunks)
        found, faulty = self._read(step.chunks)
        is_faulty = any(flags.any() for flags in faulty.values())
        damage = None
        if any(batch.phase == "prefill" for batch in step.batches):
            last = [c.read_slots for c in found if not c.group.wants_inner_layers_only]
            finite_slots = NO_IDS if is_faulty else np.concatenate([NO_IDS, *last])
            damage = faults.inspect(self._backend, finite_slots)
        fault = faults.in_prefill(faulty, damage) if is_faulty or damage else None
        if following and fault:
            self.scheduler.cancel(following)
        elif following:
            self._start(following)
        undone = set(fault.chunks) if fault else set()
        sound = [chunk for chunk in step.chunks if chunk not in undone]
        outputs = []
        self._tokens_cached += sum(chunk.tokens_cached for chunk in sound)
        for chunk in sound:
            if chunk in found:
                finished = chunk.group.outputs(chunk, found[chunk])
                outputs += [RequestOutput(request.id, values) for request, values in finished]
        if unsampled:
            outputs = [_failure(o.id, unsampled[o.id]) if o.id in unsampled else o for o in outputs]
        return outputs, fault

    def _read(self, chunks: Sequence[Chunk]) -> tuple[dict[Chunk, TokenOutputs], dict[Chunk, Mask]]:
        """The outputs at each chunk's `read_slots`, and which of them are faulty.

        Chunks that want the same kind of output share one run of the head.
        """
        by_spec: dict[OutputSpec, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            if not chunk.group.generates:
                by_spec[chunk.group.spec].append(chunk)
        outputs, faulty = {}, dict.fromkeys(chunks, np.zeros(0, np.bool_))
        for spec, alike in by_spec.items():
            slots = [chunk.read_slots for chunk in alike]
            targets = np.concatenate([chunk.read_targets[chunk.read_is_new] for chunk in alike])
            found, flags, start = TokenOutputs(), np.zeros(0, np.bool_), 0
            if len(targets):
                found = head.read(self._backend, spec, np.concatenate(slots), targets)
                flags = head.is_faulty(found)
            for chunk, count in zip(alike, map(len, slots), strict=True):
                own = slice(start, start + count)
                outputs[chunk], faulty[chunk] = found.at(own), flags[own]
                start += count
        return outputs, faulty

    def _decode(self, step: Step) -> tuple[list[RequestOutput], Fault | None]:
        """Every slot has an output, so a spoilt row shows there."""
        (batch,) = step.batches
        self._forward(batch)
        found, outputs = head.next_tokens(self._backend, step.sequences, batch.wanted), []
        for sequence, values in zip(step.sequences, found, strict=True):
            if isinstance(values, Exception):
                outputs.append(_failure(sequence.request.id, values))
            elif values is not None:
                sequence.generated.append(values.token_ids.item())
                sequence.isolated = False
                outputs.append(RequestOutput(sequence.request.id, values, sequence.is_finished))
        if len(outputs) == len(found):
            return outputs, None
        is_faulty = np.array([values is None for values in found])
        return outputs, faults.in_decode(step.sequences, is_faulty, faults.inspect(self._backend))


class GrowingEngine(LocalEngine):
    """It moves to a longer layout when a request outgrows its present one.

    That empties the KV cache, so unfinished requests are prefilled again.
    """

    _backend: GrowingBackend

    def __init__(self, backend: GrowingBackend, config: EngineConfig) -> None:
        super().__init__(backend, config.layout, config.prefix_cache, config.capabilities.overlaps)
        self._config = config
        self._submitted = 0  # The requests submitted since the last step need this length.
        # The `max_length` for which memory was last short, and the requests that this restarted.
        self._refused = 0, set[RequestId]()

    def submit(self, requests: Sequence[Request]) -> None:
        super().submit(requests)
        if self._can_grow:
            self._submitted = max(self._submitted, max(map(_needed_length, requests), default=0))

    def step(self) -> list[RequestOutput]:
        if self._can_grow:
            running = self.scheduler.running.values()
            lengths = (_needed_length(each.request, len(each.generated)) for each in running)
            longest = max([self._submitted, *lengths])
            self._submitted = 0
            if longest > self._layout.max_length:
                return self._grow()
        return super().step()

    @property
    def _can_grow(self) -> bool:
        return self._layout.max_length < self._config.max_length

    def _grow(self) -> list[RequestOutput]:
        """If memory is short, only the requests that need more of it fail."""
        requests = [self.scheduler.resumable(key) for key in self.scheduler.requests]
        length = self._layout.max_length
        longest = max(map(_needed_length, requests), default=0)
        if longest <= length:  # The long request has been aborted.
            return []
        config = self._config.holding(longest)
        fitting = [each for each in requests if _needed_length(each) <= length]
        reason = (
            f"the GPU has too little free memory for {longest} tokens; free some, or cut "
            f"long inputs with {setting('max_length', length)}"
        )
        too_long = (each for each in requests if _needed_length(each) > length)
        failed = [RequestOutput.failure(each.id, reason) for each in too_long]
        if self._is_refused(config):
            self.abort([output.id for output in failed])
            return failed
        try:
            backend = self._backend.grown(config)
        except torch.OutOfMemoryError:
            requests = fitting
            self._refused = config.layout.max_length, {each.id for each in fitting}
        else:
            self._backend, self._layout = backend, config.layout
            self._prefix_cache = config.prefix_cache
            failed = []
        self.reset()
        self.submit(requests)
        return failed

    def _is_refused(self, config: EngineConfig) -> bool:
        """Even a failed attempt empties the KV cache, so no request is restarted for a second."""
        length, restarted = self._refused
        is_running = not restarted.isdisjoint(self.scheduler.requests)
        return is_running and config.layout.max_length >= length


def engine_for(backend: GrowingBackend, config: EngineConfig) -> Engine:
    """The engine for one copy of a model, in this process."""
    kind = EncoderEngine if config.layout.bidirectional else GrowingEngine
    return kind(backend, config)


def _failure(request_id: RequestId, error: Exception) -> RequestOutput:
    """The output of a request whose sampling raised `error`."""
    unforeseen = f"choosing its next token failed with {error!r:.300}"
    return RequestOutput.failure(
        request_id, error.reason if isinstance(error, Error) else unforeseen
    )


def _needed_length(request: Request, generated: int = 0) -> int:
    """The `max_length` that a request needs for now. A generation may end before its budget."""
    length = request.length
    if request.sampling:
        length += max(generated - len(request.continuation), 0) + request.decode_rows(generated)
    return max(length, request.encoder_length)
