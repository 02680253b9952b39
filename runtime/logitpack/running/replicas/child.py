"""The program of a replica's process. It ends when its parent hangs up, or dies."""

import logging
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import closing, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from logitpack.backends import choice
from logitpack.errors import Error
from logitpack.running.isolation import Results
from logitpack.running.replicas.messages import CANCEL, Command, Done
from logitpack.running.runner import Runner


class Child:
    """Runs commands in the main thread, where a cancellation can act as Ctrl-C does."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._commands = SimpleQueue[bytes]()
        self._runners: dict[int, Runner] = {}
        self._cancelled = self._interruptible = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._stop_if_cancelled)
        threading.Thread(target=self._listen, daemon=True).start()
        with suppress(ConnectionError):
            while message := self._commands.get():
                self.put_nowait(self._answer(message))
        for runner in self._runners.values():
            runner.close()

    def put_nowait(self, answer: Any) -> None:
        """Named for logging's QueueHandler, which also sends through it."""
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
            self._interruptible = False  # once, so that cleaning up is left in peace
            raise KeyboardInterrupt

    def _answer(self, message: bytes) -> Done:
        error, model = None, -1
        try:
            try:
                command: Command = pickle.loads(message)  # a tokenizer's class may be missing here
                model, self._interruptible = command.model, command.method != "close"
                self._stop_if_cancelled()  # its signal may have come already
                with closing(self._run(command)) as results:
                    for result in results:
                        self.put_nowait(result)
                        self._stop_if_cancelled()
            finally:
                self._interruptible = False
        except KeyboardInterrupt:
            pass
        except Error as raised:
            error = raised
        except Exception as raised:  # which might not survive pickling
            error = Error(f"a replica failed with {raised!r:.300}; try dp_degree=1 to see more")
            error.add_note(traceback.format_exc())
        runner = self._runners.get(model)
        return Done(error, runner.description, runner.stats) if runner else Done(error)

    def _run(self, command: Command) -> Results[Any]:
        model, method, arguments = command
        if method == "open":
            self._runners[model] = Runner(choice.start(*arguments), arguments[0].layout)
        elif method == "close":
            if runner := self._runners.pop(model, None):
                runner.close()
        elif method == "load":
            self._runners[model].load((weight.name, weight.tensor()) for weight in arguments)
        else:
            results: Iterator[Any] | None = getattr(self._runners[model], method)(*arguments)
            yield from results or ()


def main() -> None:
    child = Child(Connection(int(sys.argv[1])))
    logger = logging.getLogger("logitpack")
    logger.handlers, logger.propagate = [QueueHandler(child)], False  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)
    child.serve()
