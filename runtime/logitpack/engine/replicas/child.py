"""The program of a replica's process. It ends when its parent hangs up, or dies."""

import logging
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from logitpack.backends import choice
from logitpack.engine.engine import Engine, engine_for
from logitpack.engine.replicas.process import CANCEL, Command, Report
from logitpack.errors import Error


class Child:
    """Steps its engines whenever no command is waiting. A process may hold several models."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._commands = SimpleQueue[bytes]()
        self._engines: dict[int, Engine] = {}
        self._resets: dict[int, int] = {}  # The keys are the models' numbers.
        self._cancelled = self._interruptible = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._stop_if_cancelled)
        threading.Thread(target=self._listen, daemon=True).start()
        with suppress(ConnectionError):
            while True:
                busy = [model for model, engine in self._engines.items() if engine.has_requests]
                if busy and self._commands.empty():
                    for model in busy:
                        self._answer(Command(model, "step"))
                elif message := self._commands.get():
                    self._answer(pickle.loads(message))
                else:
                    break
        for engine in self._engines.values():
            engine.close()

    def put_nowait(self, answer: Any) -> None:
        """It has this name because logging's QueueHandler also sends through it."""
        with self._sending:
            self._connection.send_bytes(pickle.dumps(answer))

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if (message := self._connection.recv_bytes()) == CANCEL:
                    self._cancel()
                else:
                    self._cancelled = False
                    self._commands.put(message)
        self._cancel()
        self._commands.put(b"")

    def _cancel(self) -> None:
        self._cancelled = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _stop_if_cancelled(self, *signal_and_frame: object) -> None:
        if self._cancelled and self._interruptible and not self._sending.locked():
            self._interruptible = False  # Cleaning up must not be interrupted in its turn.
            raise KeyboardInterrupt

    def _answer(self, command: Command) -> None:
        outputs, error = None, None
        try:
            try:
                self._interruptible = command.method in ("open", "prepare", "load")
                self._stop_if_cancelled()  # Its signal may have come already.
                outputs = self._run(command)
            finally:
                self._interruptible = False
        except KeyboardInterrupt:
            error = Error("a replica was interrupted while it compiled; try again")
        except Error as raised:
            error = raised
        except Exception as raised:  # It might not survive pickling.
            error = Error(f"a replica failed with {raised!r:.300}; try dp_degree=1 to see more")
            error.add_note(traceback.format_exc())
        resets = self._resets.get(command.model, 0)
        report = Report(command.model, command.ticket, outputs or (), error, resets=resets)
        if engine := self._engines.get(command.model):
            if error and command.ticket is None:
                engine.reset()
            report = report._replace(
                description=engine.description, stats=engine.stats, failure=engine.failure
            )
        if error or command.ticket is not None or command.method == "step":
            self.put_nowait(report)

    def _run(self, command: Command) -> Any:
        model, method, arguments, _ = command
        if method == "open":
            self._engines[model] = engine_for(choice.start(*arguments), arguments[0])
        elif method == "close":
            if engine := self._engines.pop(model, None):
                engine.close()
        elif method == "reset":
            (self._resets[model],) = arguments
            self._engines[model].reset()
        elif method == "load":
            self._engines[model].load((weight.name, weight.values()) for weight in arguments)
        else:
            return getattr(self._engines[model], method)(*arguments)
        return None


def main() -> None:
    child = Child(Connection(int(sys.argv[1])))
    logger = logging.getLogger("logitpack")
    logger.handlers, logger.propagate = [QueueHandler(child)], False  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)
    child.serve()
