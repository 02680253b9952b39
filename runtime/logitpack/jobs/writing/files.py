"""Writing files without destroying someone else's: checks, locks and atomic replacement."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from logitpack.errors import Error, InputError
from logitpack.jobs.reading.source import Source

logger = logging.getLogger("logitpack")


def check_target(path: Path, source: Source, *, may_exist: bool, remedy: str) -> None:
    """Refuse an output that cannot or must not be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device; name an ordinary file")
    if not os.access(path.parent, os.W_OK):
        reason = "is not writable" if path.parent.is_dir() else "does not exist"
        raise InputError(f"cannot write {path}: the folder {path.parent} {reason}")
    if source.reads(path):
        raise InputError(f"{path} is the input; name another file for the output")
    if path.exists() and not may_exist:
        raise InputError(f"{path} already exists; {remedy}")


def stamp(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file is written. It is None for a missing or empty file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None


@contextmanager
def locked(path: Path, output: Path) -> Iterator[IO[bytes]]:
    """Open `path` for appending, and keep other runs from writing `output` until it is closed."""
    busy = Error(f"another run is writing {output}; let it end first")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            logger.info("%s cannot be locked; see that no other run writes it", output)
        # The run that held the lock may have deleted the file after this one opened it.
        if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise busy
        yield file


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` whole, or not at all."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
