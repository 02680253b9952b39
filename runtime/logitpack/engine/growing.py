"""An engine that moves to a longer layout when a request outgrows its present one."""

from collections.abc import Sequence

import torch

from logitpack.backends.backend import GrowingBackend
from logitpack.backends.config import EngineConfig
from logitpack.backends.fitting import setting
from logitpack.engine.engine import LocalEngine
from logitpack.engine.request import Request, RequestId, RequestOutput, TokenOutputs


class GrowingEngine(LocalEngine):
    """Growing empties the KV cache, so unfinished requests are prefilled again."""

    _backend: GrowingBackend

    def __init__(self, backend: GrowingBackend, config: EngineConfig) -> None:
        super().__init__(backend, config.layout, config.prefix_cache)
        self._config = config
        self._submitted = 0  # the greatest reach of the requests submitted since the last step
        # The `max_length` for which memory was last short, and the requests that this restarted.
        self._refused = 0, set[RequestId]()

    def submit(self, requests: Sequence[Request]) -> None:
        super().submit(requests)
        if self._can_grow:
            self._submitted = max(self._submitted, max(map(_reach, requests), default=0))

    def step(self) -> list[RequestOutput]:
        if self._can_grow:
            running = self.scheduler.running.values()
            reaches = (_reach(each.request, len(each.generated)) for each in running)
            longest, self._submitted = max([self._submitted, *reaches]), 0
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
        longest = max(map(_reach, requests), default=0)
        if longest <= length:  # The long request has been aborted.
            return []
        config = self._config.holding(longest)
        fitting = [each for each in requests if _reach(each) <= length]
        reason = (
            f"the GPU has too little free memory for {longest} tokens; free some, or cut "
            f"long inputs with {setting('max_length', length)}"
        )
        too_long = (each for each in requests if _reach(each) > length)
        failed = [RequestOutput(each.id, TokenOutputs(), True, reason) for each in too_long]
        if self._is_refused(config):
            self.abort([output.id for output in failed])
            return failed
        try:
            backend = self._backend.grown(config)
        except torch.OutOfMemoryError:
            requests = fitting
            self._refused = config.layout.max_length, {each.id for each in fitting}
        else:
            self._backend, self._layout, failed = backend, config.layout, []
            self._prefix_cache = config.prefix_cache
        self.reset()
        self.submit(requests)
        return failed

    def _is_refused(self, config: EngineConfig) -> bool:
        """Even a failed attempt empties the KV cache, so no request is restarted for a second."""
        length, restarted = self._refused
        is_running = not restarted.isdisjoint(self.scheduler.requests)
        return is_running and config.layout.max_length >= length


def _reach(request: Request, generated: int = 0) -> int:
    """The `max_length` that a request needs for now. A generation may end before its budget."""
    length = request.length
    if request.sampling:
        length += max(generated - len(request.continuation), 0) + request.decode_rows(generated)
    return max(length, request.encoder_length)
