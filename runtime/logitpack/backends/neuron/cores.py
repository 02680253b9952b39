"""Which cores a process may use, and the variables that tell libnrt so."""

import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from logitpack.backends.neuron.libnrt import Library
from logitpack.errors import Error

VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
NUM_CORES = "NEURON_RT_NUM_CORES"
COMM_ID = "NEURON_RT_ROOT_COMM_ID"
_LOOPBACK = "127.0.0.1"
_log = logging.getLogger("logitpack")


def allowed_cores(library: Library) -> range:
    """The instance's cores, less those that the environment rules out. It claims none.

    libnrt's own count of visible cores is not used, as it is valid only after `nrt_init`.
    """
    total = library.total_cores()
    if listed := os.environ.get(VISIBLE_CORES):
        cores = _parse_cores(listed)
        if total and cores.stop > total:
            raise Error(f"{VISIBLE_CORES} is {listed}, but this instance has cores 0-{total - 1}")
        return cores if total else range(0)
    count = os.environ.get(NUM_CORES) or "0"
    if not count.isdecimal():
        raise Error(f"{NUM_CORES} must be a number of cores, not {count!r}")
    return range(min(int(count) or total, total))


def claim_settings(library: Library, count: int) -> dict[str, str]:
    """The variables with which `nrt_init` takes `count` cores. Without them it takes all."""
    cores = _first_cores(library, count)
    if os.environ.get(VISIBLE_CORES):
        return {VISIBLE_CORES: _format_cores(cores)}
    return {NUM_CORES: str(count)}  # libnrt then picks cores that are free.


def replica_environments(dp_degree: int, tp_degree: int) -> list[dict[str, str]]:
    """For each replica's process, the variables that give it cores and a comm id of its own."""
    cores = _first_cores(Library(), tp_degree, dp_degree)
    return [
        {VISIBLE_CORES: _format_cores(cores[n * tp_degree :][:tp_degree]), COMM_ID: comm_id}
        for n, comm_id in enumerate(free_comm_ids(dp_degree))
    ]


def free_comm_ids(count: int) -> list[str]:
    """Distinct loopback addresses at which ranks can meet."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [f"{_LOOPBACK}:{server.getsockname()[1]}" for server in servers]


@contextmanager
def variables(settings: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the calls that read them, so that child processes do not inherit them."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _first_cores(library: Library, tp_degree: int, dp_degree: int = 1) -> range:
    cores, count = allowed_cores(library), tp_degree * dp_degree
    if not cores:
        raise Error("no NeuronCore was found; use an inf2 instance on which `neuron-ls` works")
    if len(cores) < count:
        limits = [name for name in (VISIBLE_CORES, NUM_CORES) if os.environ.get(name)]
        remedy = f"widen {limits[0]}" if limits else "use a larger instance"
        fewer = (
            f"set dp_degree={len(cores) // tp_degree} (--dp-degree {len(cores) // tp_degree})"
            if len(cores) >= tp_degree
            else "see with `logitpack plan` which options fit fewer cores"
        )
        raise Error(
            f"{count} NeuronCores are needed and this process can see {len(cores)}; "
            f"{fewer}, or {remedy}"
        )
    # A chip has cores 2n and 2n + 1, and a replica of several cores should lie on whole chips.
    if tp_degree > 1 and cores.start % 2:
        if len(cores) > count:
            return cores[1 : count + 1]
        _log.warning(
            "%s starts on the odd core %d, so a replica spans parts of chips and its collectives "
            "may be slow or fail; start it on an even core",
            VISIBLE_CORES,
            cores.start,
        )
    return cores[:count]


def _parse_cores(listed: str) -> range:
    """Read libnrt's notation, such as 3, 3-6 or 3-5,6."""
    parts = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in listed.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    follow_on = all(a.stop == b.start for a, b in pairwise(spans))
    if not (all(parts) and all(spans) and follow_on):
        raise Error(f"{VISIBLE_CORES} must name consecutive cores, such as 0-3, not {listed!r}")
    return range(spans[0].start, spans[-1].stop)


def _format_cores(cores: range) -> str:
    return str(cores[0]) if len(cores) == 1 else f"{cores[0]}-{cores[-1]}"
