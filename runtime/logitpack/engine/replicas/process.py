"""A replica's process, as its parent sees it."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from logitpack.engine.replicas.messages import Command, Report
from logitpack.errors import Error

_EXIT_SECONDS = 30
# The path is not passed in PYTHONPATH, where it would also reach neuronx-cc's own Python.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.child import main; main()"

Listener = Callable[[Report], object]


class Process:
    """One thread sends all commands and another reads all reports, so Ctrl-C cuts no message.

    It is not a `multiprocessing.Process`, which would import the user's script again.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        path = [entry for entry in sys.path if isinstance(entry, str)]  # imports ignore the rest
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
        self._line, self._parent = ours, os.getpid()
        self._outbox = SimpleQueue[bytes | None]()
        self._listeners: dict[int, Listener] = {}  # by model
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
        _hang_up(self._line)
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
    guess = ", most likely for want of host memory" * (status == -signal.SIGKILL)
    deaths.append(Error(f"a replica's process {how}{guess}; close the model and load it again"))


def _hang_up(line: socket.socket) -> None:
    with line, suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def _end(line: socket.socket, child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() != parent:
        return
    _hang_up(line)
    try:
        child.wait(_EXIT_SECONDS)  # Its NeuronCores are free only once it has exited.
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
