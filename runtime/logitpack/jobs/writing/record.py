"""What `--resume` needs to know of an earlier run, kept in a small file beside the output."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from logitpack.errors import InputError
from logitpack.jobs.job import Position

VERSION = 1
START_AGAIN = "pass --overwrite in place of --resume to start again"


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # all but the input that decides the output
    end: Position | None  # the whole input; None for a pipe, or once a bad row may be mended
    done: Position = field(default_factory=Position)
    size: int = 0  # the bytes written for the rows done
    checksum: int = 0  # their CRC-32
    finished: bool = False
    parquet_checksum: int | None = None  # the CRC-32 of the Parquet file made from them

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            version = stored.pop("version")
            if version == VERSION:
                stored["end"] = stored["end"] and Position(**stored["end"])
                stored["done"] = Position(**stored["done"])
                return cls(**stored)
        except FileNotFoundError:
            raise InputError(f"there is no {path} to resume from; {START_AGAIN}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is damaged; {START_AGAIN}") from None
        raise InputError(
            f"{path} has format {version}, and this logitpack reads {VERSION}; "
            f"use the release that wrote it, or {START_AGAIN}"
        )

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(json.dumps({"version": VERSION} | asdict(self), indent=1).encode())

    def require(self, settings: dict[str, Any]) -> None:
        for name, now in json.loads(json.dumps(settings)).items():  # as they would be stored
            if (before := self.settings.get(name)) != now:
                change = "the model or tokenizer files are not those of the earlier run"
                if name != "fingerprint":
                    change = f"{name} was {before!r} in the earlier run, and is now {now!r}"
                raise InputError(f"cannot resume: {change}; go back to that, or {START_AGAIN}")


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
