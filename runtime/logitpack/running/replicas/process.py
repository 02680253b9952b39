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
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from logitpack.errors import Error
from logitpack.running.replicas.messages import CANCEL, Command, Done

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 30
# Not through PYTHONPATH, which would reach a neuronx-cc that has an environment of its own.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.child import main; main()"

_Job = tuple[Callable[[], Done], Future[Done]]


class Process:
    """Commands run in order. One thread does all the talking, so Ctrl-C never cuts a message.

    It is no `multiprocessing.Process`, which would import the user's script again. The thread is
    no executor's, which would refuse work once the main thread ends, and hold up Python's exit.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        path = [entry for entry in sys.path if isinstance(entry, str)]  # imports ignore the rest
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *path],
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=2,  # our standard output may hold results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to pass on
            )
        ours.setblocking(True)
        self._line, self._connection = ours, Connection(os.dup(ours.fileno()))
        self._jobs = jobs = SimpleQueue[_Job | None]()
        threading.Thread(target=_work, args=(jobs,), name="logitpack-replica", daemon=True).start()
        weakref.finalize(self, jobs.put, None).atexit = False
        self._parent = os.getpid()
        self._end = weakref.finalize(self, _end, ours, self._child, self._parent)
        self._models: dict[int, weakref.ref[object]] = {}

    @property
    def is_running(self) -> bool:
        return bool(self._models) and os.getpid() == self._parent and self._child.poll() is None

    def submit(
        self, command: bytes, on_result: Callable[[Any], object], cancelled: threading.Event
    ) -> Future[Done]:
        if os.getpid() != self._parent:
            raise Error("replicas do not survive a fork; load the model in this process")
        future = Future[Done]()
        self._jobs.put((partial(self._converse, command, on_result, cancelled), future))
        return future

    def admit(self, model: int, owner: object) -> None:
        """Also frees the models that were dropped unclosed."""
        self._models[model] = weakref.ref(owner)
        for other in [other for other, alive in self._models.items() if alive() is None]:
            self.release(other)

    def release(self, model: int) -> Callable[[], object]:
        """Gives the function that waits for it. The process ends with its last model."""
        if self._models.pop(model, None) is None or os.getpid() != self._parent:
            return lambda: None
        if any(alive() for alive in list(self._models.values())):
            command = pickle.dumps(Command(model, "close"))
            return self.submit(command, lambda _: None, threading.Event()).result
        self._models.clear()
        _hang_up(self._line)
        return self._end

    def _converse(
        self, command: bytes, on_result: Callable[[Any], object], cancelled: threading.Event
    ) -> Done:
        is_told = False
        try:
            self._connection.send_bytes(command)
            while True:
                if cancelled.is_set() and not is_told:
                    self._connection.send_bytes(CANCEL)
                    is_told = True
                if not self._connection.poll(_POLL_SECONDS):
                    continue
                match pickle.loads(self._connection.recv_bytes()):
                    case Done() as done:
                        return done
                    case logging.LogRecord() as record:
                        logging.getLogger(record.name).log(record.levelno, "%s", record.msg)
                    case result:
                        on_result(result)
        except (EOFError, OSError):
            return Done(self._death())

    def _death(self) -> Error:
        status = self._child.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        guess = ", most likely for want of host memory" * (status == -signal.SIGKILL)
        return Error(f"a replica's process {how}{guess}; close the model and load it again")


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        try:
            job[1].set_result(job[0]())
        except Exception as error:
            job[1].set_exception(error)
        del job  # or an idle thread would keep its process alive


def _hang_up(line: socket.socket) -> None:
    with line, suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def _end(line: socket.socket, child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() != parent:
        return
    _hang_up(line)
    try:
        child.wait(_EXIT_SECONDS)  # its cores are free only after that
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
