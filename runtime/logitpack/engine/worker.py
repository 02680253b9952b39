"""A thread that exists only while it has work, and never keeps the interpreter from exiting."""

import atexit
import threading
from collections.abc import Callable

exiting = threading.Event()  # A worker's task must return soon once this is set.
_threads: set[threading.Thread] = set()


class Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_due = self._is_running = False

    def run_soon(self, task: Callable[[], None]) -> None:
        """Have `task` start once more after this call. It must be the same task every time."""
        with self._lock:
            self._is_due = True
            if not self._is_running and not exiting.is_set():
                threading.Thread(target=self._run, args=[task], daemon=True).start()
                self._is_running = True

    def _run(self, task: Callable[[], None]) -> None:
        _threads.add(threading.current_thread())
        while self._take_turn():
            task()
        _threads.discard(threading.current_thread())

    def _take_turn(self) -> bool:
        with self._lock:
            self._is_running, self._is_due = self._is_due, False
            return self._is_running


@atexit.register
def _stop() -> None:
    """A daemon thread that is still inside PyTorch at exit would abort the process."""
    exiting.set()
    for thread in list(_threads):
        thread.join()
