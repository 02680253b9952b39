"""What `--resume` needs to know of an earlier run, kept in a small file beside the output."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from logitpack.errors import InputError
from logitpack.jobs.job import Job, Position
from logitpack.jobs.writing.files import replacing
from logitpack.options import SCORE_SETTINGS
from logitpack.text.chat import parse_template_kwargs

if TYPE_CHECKING:
    from logitpack.model import Model

VERSION = 2
START_AGAIN = "pass --overwrite in place of --resume to start again"


def model_settings(model: Model) -> dict[str, Any]:
    """The fingerprint stands in for the name, so that a checkpoint may move.

    The back end, the degrees and the buckets change only rounding, so a job may go on with others.
    """
    info = model.info
    return {"fingerprint": model.fingerprint()} | {name: info[name] for name in SCORE_SETTINGS}


def settings_of(job: Job, model: Model) -> dict[str, Any]:
    """What must stay the same, besides the input, for all rows of an output to be comparable.

    Older records lack a setting that is added later. They are taken to have had it switched off,
    so a new setting's default must be None, False, zero or empty.
    """
    columns = asdict(job.source.columns)
    del columns["documents_only"]
    return {
        **model_settings(model),
        "job": None,  # Every task but scoring gives its name here.
        **job.task.settings(),
        "output_key": job.task.key,
        "labels": columns.pop("labels"),
        "join": columns.pop("join"),
        "chat_template_kwargs": parse_template_kwargs(columns.pop("template_kwargs")),
        **{f"{name}_column": value for name, value in columns.items()},
    }


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]
    end: Position | None  # the whole input; None for a pipe, or once a bad row may be mended
    done: Position = field(default_factory=Position)
    size: int = 0  # the bytes written for the rows done
    checksum: int = 0  # their CRC-32
    finished: bool = False
    parquet_checksum: int | None = None  # the CRC-32 of the Parquet or CSV file made of them
    earlier_rows: int = 0  # how many rows of a job in format 1 were set aside to be copied back
    version: int = VERSION

    @classmethod
    def begin(cls, settings: dict[str, Any], end: Position | None) -> Self:
        return cls({"release": version("logitpack")} | settings, end)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            format = stored["version"]
            if format in (1, VERSION):
                stored["settings"] = dict(stored["settings"])
                stored["end"] = stored["end"] and Position(**stored["end"])
                stored["done"] = Position(**stored["done"])
                return cls(**stored)
        except FileNotFoundError:
            raise InputError(f"there is no {path} to resume from; {START_AGAIN}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is damaged; {START_AGAIN}") from None
        raise InputError(
            f"{path} has format {format}, and this logitpack reads up to {VERSION}; "
            f"use the release that wrote it, or {START_AGAIN}"
        )

    @property
    def is_from_another_release(self) -> bool:
        return self.version < VERSION or self.settings.get("release") != version("logitpack")

    @property
    def is_closed(self) -> bool:
        """Whether the job read a whole file, which unlike a pipe cannot have ended early.

        Release 0.1.0 recorded the end of a pipe as it did a file's, so its jobs are never closed.
        """
        return self.finished and self.end is not None and "release" in self.settings

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(json.dumps(asdict(self), indent=1).encode())

    def require(self, settings: dict[str, Any]) -> None:
        """Refuse to go on with settings that differ from the earlier run's."""
        for name, now in json.loads(json.dumps(settings)).items():  # as they would be stored
            if (before := self.settings.get(name)) != now and (before or now):
                change = "the model or tokenizer files are not those of the earlier run"
                if not name.endswith("fingerprint"):
                    change = f"{name} was {before!r} in the earlier run, and is now {now!r}"
                raise InputError(f"cannot resume: {change}; go back to that, or {START_AGAIN}")
