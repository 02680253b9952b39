"""The host's chip, its libnrt, and the cores that a process may use. Nothing here claims a core."""

import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from logitpack.backends.devices.libnrt import Library, NeuronError
from logitpack.backends.hardware import AN_INSTANCE, INF2, Chip, chip_of
from logitpack.errors import Error
from logitpack_compiler.errors import CompileError

_OLDEST_GOOD_LIBNRT = (2, 35)
_VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"
_NUM_CORES = "NEURON_RT_NUM_CORES"
COMM_ID = "NEURON_RT_ROOT_COMM_ID"
_LOOPBACK = "127.0.0.1"
_log = logging.getLogger("logitpack")


def host_chip() -> Chip:
    """The chip of a host that has NeuronCores. One that we do not describe is refused.

    AWS does not say whether libnrt tells the family before `nrt_init`. If it does not, the chip
    is taken for the one that NEURON_CC_FLAGS names, or else for Inferentia2, until `confirm_chip`
    is called.
    """
    try:
        family = Library().instance_family()
    except NeuronError:
        return chip_of(flagged_target()) or INF2
    if chip := chip_of(family):
        return chip
    raise Error(
        f"this host's Neuron instance family is {family}, which logitpack does not support; use "
        f"{AN_INSTANCE}, or run on this host's CPU with backend='torch' (--backend torch)"
    )


def confirm_chip(expected: Chip) -> None:
    """Once libnrt has started, raise unless the chip is the one that the model was sized for."""
    if (found := host_chip()) != expected:
        raise Error(
            f"this host has {found.name}, but the model was prepared for {expected.name}, since "
            "libnrt named the chip only after it had started; start again with "
            f"--target={found.target} in NEURON_CC_FLAGS"
        )


def flagged_target() -> str | None:
    """The value of `--target` in NEURON_CC_FLAGS."""
    from logitpack_compiler.neuronx_cc import given_target

    try:
        return given_target()
    except CompileError as error:
        raise Error(str(error)) from error


def libnrt_warning() -> str | None:
    """Why this host's libnrt should not be used, if it has one that is too old."""
    try:
        version = Library().version()
    except Error:
        return None
    if version >= _OLDEST_GOOD_LIBNRT:
        return None
    found, good = (".".join(map(str, each)) for each in (version, _OLDEST_GOOD_LIBNRT))
    return (
        f"libnrt {found} has faults in transfers and gathers that can give wrong results, which "
        f"AWS fixed in {good} (Neuron SDK 2.33); upgrade aws-neuronx-runtime-lib and "
        "aws-neuronx-collectives"
    )


def allowed_cores(library: Library) -> list[int]:
    """The instance's cores, less those that the environment rules out. It claims none.

    libnrt's own count of visible cores is not used: AWS's header allows it before `nrt_init`, but
    its guide says that it reflects the variables only afterwards.
    """
    total = library.total_cores()
    if listed := os.environ.get(_VISIBLE_CORES):
        spans = _parse_cores(listed)
        if total and spans[-1].stop > total:
            raise Error(f"{_VISIBLE_CORES} is {listed}, but this instance has cores 0-{total - 1}")
        return [core for span in spans for core in span] if total else []
    count = os.environ.get(_NUM_CORES) or "0"
    if not count.isdecimal():
        raise Error(f"{_NUM_CORES} must be a number of cores, not {count!r}")
    return list(range(min(int(count) or total, total)))


def claim_settings(library: Library, count: int) -> dict[str, str]:
    """The variables with which `nrt_init` takes `count` cores. Without them it takes all."""
    [cores] = _groups(library, count)
    if os.environ.get(_VISIBLE_CORES):
        return {_VISIBLE_CORES: _format_cores(cores)}
    # AWS has deprecated this variable, but nothing else makes libnrt pick cores that are free.
    return {_NUM_CORES: str(count)}


def replica_environments(dp_degree: int, tp_degree: int) -> list[dict[str, str]]:
    """For each replica's process, the variables that give it cores and a comm id of its own."""
    groups = _groups(Library(), tp_degree, dp_degree)
    return [
        {_VISIBLE_CORES: _format_cores(cores), COMM_ID: comm_id}
        for cores, comm_id in zip(groups, free_comm_ids(dp_degree), strict=True)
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


def _groups(library: Library, tp_degree: int, dp_degree: int = 1) -> list[list[int]]:
    """The cores of each replica. They start where the chip's links suit them, if there is room."""
    cores, count = allowed_cores(library), tp_degree * dp_degree
    if not cores:
        raise Error(f"no NeuronCore was found; use {AN_INSTANCE} on which `neuron-ls` works")
    if len(cores) < count:
        limits = [name for name in (_VISIBLE_CORES, _NUM_CORES) if os.environ.get(name)]
        remedy = f"widen {limits[0]}" if limits else "use a larger instance"
        if copies := len(cores) // tp_degree:
            fewer = f"set dp_degree={copies} (--dp-degree {copies})"
        else:
            fewer = "see with `logitpack plan` which options fit fewer cores"
        raise Error(
            f"{count} NeuronCores are needed and this process can see {len(cores)}; "
            f"{fewer}, or {remedy}"
        )
    step = min(tp_degree, host_chip().alignment)
    groups = _consecutive(cores, tp_degree, step)[:dp_degree]
    if len(groups) < dp_degree:
        groups = _consecutive(cores, tp_degree, 1)[:dp_degree]
    if len(groups) < dp_degree:
        raise Error(
            f"{_VISIBLE_CORES} must name consecutive cores for each copy of a model with "
            f"tp_degree={tp_degree}, such as 0-{tp_degree - 1}, not {os.environ[_VISIBLE_CORES]!r}"
        )
    if unaligned := [group[0] for group in groups if group[0] % step]:
        _log.warning(
            "%s puts a replica's first core at %d, so its collectives may be slow or fail; "
            "start it at a multiple of %d",
            _VISIBLE_CORES,
            unaligned[0],
            step,
        )
    return groups


def _consecutive(cores: list[int], size: int, step: int) -> list[list[int]]:
    """Separate groups of `size` consecutive cores, each starting at a multiple of `step`."""
    groups, free = [], set(cores)
    for first in cores:
        if first % step == 0 and free.issuperset(group := range(first, first + size)):
            groups.append(list(group))
            free.difference_update(group)
    return groups


def _parse_cores(listed: str) -> list[range]:
    """Read libnrt's notation, such as 3, 3-6 or 0,2,4-5."""
    parts = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in listed.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    ascend = all(a.stop <= b.start for a, b in pairwise(spans))
    if not (all(parts) and all(spans) and ascend):
        raise Error(
            f"{_VISIBLE_CORES} must list cores in rising order, such as 0-3 or 0,2, not {listed!r}"
        )
    return spans


def _format_cores(cores: list[int]) -> str:
    return str(cores[0]) if len(cores) == 1 else f"{cores[0]}-{cores[-1]}"
