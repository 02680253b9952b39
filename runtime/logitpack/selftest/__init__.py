"""Checks a back end from the bottom up, so that the first failure points at its cause."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from logitpack.arguments import one_of
from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.neuron import visible_cores
from logitpack.loading import plan
from logitpack.selftest import buckets, small_graphs
from logitpack.selftest.outcome import Outcome, failed


def run(name: str | None, options: dict[str, Any]) -> Iterator[Outcome]:
    """`options` are `load`'s keywords. Without a `name`, a small random model is made."""
    if options.get("backend", "auto") == "auto":
        options = options | {"backend": "neuron" if visible_cores() else "xla"}
    backend = options["backend"]
    with ExitStack() as stack:
        if name is None:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="logitpack-selftest-"))
            buckets.save_small_model(Path(name))
            can = BACKENDS[one_of("backend", backend, list(BACKENDS))]
            has_two = can.tensor_parallel and (not can.on_neuron_cores or visible_cores() > 1)
            options = buckets.SMALL_LAYOUT | {"tp_degree": 2 if has_two else 1} | options
        try:
            engine_config = plan(name, **options)
        except Exception as error:
            yield failed("plan", error)
            return
        layout = engine_config.layout
        dtype = str(layout.dtype).removeprefix("torch.")
        settings = f"{dtype}, tp_degree {layout.tp_degree}, max_length {layout.max_length}"
        yield Outcome("plan", "ok", f"{backend} back end, {settings}")

        for outcome in small_graphs.check(backend, layout.tp_degree, options.get("cache_dir")):
            yield outcome
            if outcome.verdict == "FAILED":  # A model would take minutes to fail the same way.
                return
        yield from buckets.check(name, options, engine_config)
