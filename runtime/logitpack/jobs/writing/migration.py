"""Takes up a job whose record has format 1. Some of its rows followed rules that have changed.

Those rows are scored again. The job's lines are first set aside, without the results that no longer
hold. The job then starts from its first row, and copies back each line that still has a result.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitpack.jobs.job import Job
from logitpack.jobs.rows import Request, Row
from logitpack.jobs.tasks.embedding import Embedding
from logitpack.jobs.writing.files import replacing
from logitpack.jobs.writing.jsonl import encode_rows
from logitpack.jobs.writing.record import VERSION, Record
from logitpack.text.chat import Chat

if TYPE_CHECKING:
    from logitpack.model import Model

_LONGEST_DEFAULT = 8192  # for `max_length`, in format 1
# An old job could not have had these flags, and may need one in order to go on.
_NEW_SETTINGS = ("join", "no_add_eos", "chat_template_kwargs")


class Migration:
    """`record` is the old one in today's form, which must pass `require` like any other."""

    def __init__(self, old: Record, settings: dict[str, Any], job: Job, model: Model) -> None:
        self._job, self._key = job, old.settings.get("output_key", job.task.key)
        recorded, self._all_changed = old.settings, settings["job"] == "surprisal"
        if isinstance(job.task, Embedding):
            recorded, is_same = job.task.upgraded(recorded, model)
            self._all_changed = not is_same
        recorded = recorded | {name: settings.get(name) for name in _NEW_SETTINGS}
        # A file of choices whose context was left unnamed is now refused until it is named.
        if recorded.get("choices_column") and not recorded.get("context_column"):
            self._all_changed |= settings["context_column"] is not None
            recorded["context_column"] = settings["context_column"]
        # A row of up to this many tokens was not cut, or would be cut alike today.
        self._safe_length = math.inf if model.info["truncates"] else model.max_length
        default = min(model.info["model_limit"], _LONGEST_DEFAULT)
        for name in ("max_length", "other_max_length"):
            if recorded.get(name) == default < settings.get(name, 0):
                recorded[name], self._safe_length = settings[name], default
        tokenizer, start = model.tokenizer, model.info["start_token_id"]
        self._start_changed = (
            tokenizer is not None
            and not model.info["add_bos"]
            and start not in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        )
        self.record = replace(old, settings=recorded, version=VERSION)

    def has_changed(self, request: Request) -> bool:
        """Whether today's rules may give the row another result."""
        if request.fault is not None:
            return False
        contents = request.context, *request.targets
        columns = self._job.source.columns
        if self._all_changed or columns.labels or request.kind == "preference":
            return True
        if any(isinstance(each, Chat) for each in contents):
            return True
        if columns.join and not request.is_document:
            return True
        if self._start_changed and (not request.context or str(request.context).isspace()):
            return True
        # A token takes at least a byte, except for a few special ones.
        sizes = [len(str(each).encode()) for each in contents]
        return sizes[0] + max(sizes[1:]) + 4 > self._safe_length

    def set_aside(self, lines: Iterable[bytes], path: Path) -> None:
        """Copy the lines to `path`, with null for each result that no longer holds."""
        with replacing(path) as file:
            for line in lines:
                is_stale = self.is_stale(line)
                file.write(
                    encode_rows([json.loads(line) | {self._key: None}]) if is_stale else line
                )

    def is_stale(self, line: bytes) -> bool:
        """A row that was skipped, and would be skipped again, stays as it is."""
        fields = json.loads(line)
        was_skipped = fields.pop(self._key).get("error") is not None
        request = self._job.source.columns.request(Row("", fields))
        return not was_skipped if request.fault is not None else self.has_changed(request)
