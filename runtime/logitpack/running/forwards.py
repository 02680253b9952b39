"""A back end's forwards, counted."""

from logitpack.backends.backend import Backend, Layout
from logitpack.results import Stats
from logitpack.running.worker import Worker
from logitpack.scheduling.batches import Sources
from logitpack.scheduling.plan import Pack
from logitpack.scheduling.pool import Step


class Forwards:
    """Its methods, and the back end's, are for jobs of `worker`."""

    def __init__(self, backend: Backend, layout: Layout) -> None:
        self.backend, self.layout = backend, layout
        self.worker = Worker(inline=backend.uses_host)
        self.stats = Stats()

    def encode(self, sources: Sources) -> None:
        self._count(len(sources.segments), self.backend.encode(sources))

    def forward(self, pack: Pack, taps: tuple[int, ...] = ()) -> None:
        self._count(pack.filled, self.backend.forward(pack, taps))

    def step(self, step: Step) -> None:
        self._count(step.vectors.shape[1], self.backend.step(step))

    def _count(self, filled: int, slots: int) -> None:
        self.stats += Stats(forwards=1, tokens_computed=filled, tokens_padded=slots - filled)
