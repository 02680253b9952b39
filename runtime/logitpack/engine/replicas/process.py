"""A replica's process as its parent sees it, and the pickled messages between them."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.engine.request import RequestOutput
from logitpack.errors import Error
from logitpack.layers.quantization import QuantizedMatrix, Tied, Values
from logitpack.results import Stats

CANCEL = b""  # Stops a command that is waited for, such as a long compile, as Ctrl-C would.
_EXIT_SECONDS = 30
# The path is not passed in PYTHONPATH, where it would also reach neuronx-cc's own Python.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.child import main; main()"


class Command(NamedTuple):
    model: int
    method: str  # "open", or a method of `Engine`
    arguments: Sequence[Any] = ()
    ticket: int | None = None  # If set, a report with this ticket follows when it is done.


class Report(NamedTuple):
    """Follows each step, and each command that has a ticket or fails."""

    model: int
    ticket: int | None = None
    outputs: Sequence[RequestOutput] = ()
    error: Error | None = None
    description: str = ""
    stats: Stats | None = None
    resets: int = 0  # The number of the last "reset" command that the replica had received.
    failure: Error | None = None  # It is that of `Engine`.


Listener = Callable[[Report], object]


class Weight(NamedTuple):
    """A weight whose tensors are plain bytes.

    A tensor's own pickle would hold all of the file that it is a view of.
    """

    name: str
    packed: Any

    @classmethod
    def of(cls, name: str, values: Values | Tied) -> Self:
        return cls(name, _converted(values, Tensor, _Bytes.of))

    def values(self) -> Values | Tied:
        values: Values | Tied = _converted(self.packed, _Bytes, _Bytes.tensor)
        return values


class _Bytes(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    raw: np.ndarray

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        return cls(tensor.dtype, tuple(tensor.shape), raw)

    def tensor(self) -> Tensor:
        return torch.from_numpy(self.raw).view(self.dtype).view(self.shape)


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """`value`, with `convert` applied to each part of it that is a `kind`."""
    if isinstance(value, Tied):
        return Tied(_converted(value.embedding, kind, convert))
    if isinstance(value, QuantizedMatrix):
        fields = {name: _converted(each, kind, convert) for name, each in vars(value).items()}
        return QuantizedMatrix(**fields)
    return convert(value) if isinstance(value, kind) else value


class Process:
    """One thread sends all commands and another reads all reports, so Ctrl-C cuts no message.

    It is not a `multiprocessing.Process`, which would import the user's script again.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        path = [entry for entry in sys.path if isinstance(entry, str)]  # Imports ignore the rest.
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *path],
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our standard output is kept for results.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Only the parent gets Ctrl-C, and it passes it on.
            )
        ours.setblocking(True)
        self._channel, self._parent = ours, os.getpid()
        self._outbox = SimpleQueue[bytes | None]()
        self._listeners: dict[int, Listener] = {}  # The keys are the models' numbers.
        self._owners: dict[int, weakref.ref[object]] = {}
        self._deaths: list[Error] = []
        # The threads have no reference to this object, so that dropping it ends the process.
        for target, *arguments in (
            (_send, self._outbox),
            (_read, self._listeners, self._deaths, self._child),
        ):
            connection = Connection(os.dup(ours.fileno()))
            threading.Thread(
                target=target, args=(connection, *arguments), name="logitpack-replica", daemon=True
            ).start()
        weakref.finalize(self, self._outbox.put, None).atexit = False
        self._end = weakref.finalize(self, _end, ours, self._child, self._parent)

    @property
    def is_running(self) -> bool:
        return bool(self._owners) and os.getpid() == self._parent and self._child.poll() is None

    @property
    def death(self) -> Error | None:
        return Error(self._deaths[0].reason) if self._deaths else None

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def admit(self, model: int, owner: object, listener: Listener) -> None:
        """This also frees the models that were dropped without being closed."""
        self._owners[model], self._listeners[model] = weakref.ref(owner), listener
        for other in [other for other, alive in self._owners.items() if alive() is None]:
            self.release(other)

    def release(self, model: int) -> Callable[[], object]:
        """Returns a function that waits until it is done. The process ends with its last model."""
        self._listeners.pop(model, None)
        if self._owners.pop(model, None) is None or os.getpid() != self._parent:
            return lambda: None
        if any(alive() for alive in list(self._owners.values())):
            self.send(pickle.dumps(Command(model, "close")))
            return lambda: None
        self._owners.clear()
        _hang_up(self._channel)
        return self._end


def _send(connection: Connection, outbox: SimpleQueue[bytes | None]) -> None:
    with connection, suppress(OSError):  # The reading thread reports a death.
        while (message := outbox.get()) is not None:
            connection.send_bytes(message)


def _read(
    connection: Connection,
    listeners: dict[int, Listener],
    deaths: list[Error],
    child: subprocess.Popen[bytes],
) -> None:
    with connection, suppress(EOFError, OSError):
        while True:
            match pickle.loads(connection.recv_bytes()):
                case logging.LogRecord() as record:
                    logging.getLogger(record.name).log(record.levelno, "%s", record.msg)
                case report if listener := listeners.get(report.model):
                    listener(report)
    status = child.wait()
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    hint = ", most likely for want of host memory" if status == -signal.SIGKILL else ""
    deaths.append(Error(f"a replica's process {how}{hint}; close the model and load it again"))


def _hang_up(channel: socket.socket) -> None:
    with channel, suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)


def _end(channel: socket.socket, child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() != parent:
        return
    _hang_up(channel)
    try:
        child.wait(_EXIT_SECONDS)  # Its NeuronCores are free only once it has exited.
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
