"""Takes up a job whose record has format 1. Some of its rows followed rules that have changed.

Those rows are scored again. The job's lines are first set aside, without the results that no longer
hold. The job then starts from its first row, and copies back each line that still has a result.
"""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any

from logitpack.jobs.rows import Example, Row
from logitpack.jobs.tasks import Embedding
from logitpack.jobs.write import encode_row
from logitpack.text.chat import Chat

if TYPE_CHECKING:
    from logitpack.jobs.run import Runner
    from logitpack.jobs.shard import Shard
    from logitpack.model import Model

_LONGEST_DEFAULT = 8192  # for `max_length`, in format 1
# An old job could not have had these flags, and may need one in order to go on.
_NEW_SETTINGS = ("join", "no_add_eos", "chat_template_kwargs")


class Migration:
    """`settings` are the `recorded` ones in today's form, which must match like any others."""

    def __init__(self, recorded: dict[str, Any], runner: Runner, shard: Shard) -> None:
        settings, model, self._source = runner.settings, runner.model, shard.sources[0]
        self._key, self._all_changed = runner.task.key, settings["job"] == "surprisal"
        for name, each in zip(("fingerprint", "other_fingerprint"), runner.models, strict=False):
            if recorded.get(name) == each._fingerprint_in_format_1():
                recorded = recorded | {name: settings[name]}
        if isinstance(runner.task, Embedding):
            recorded, is_same = upgraded_embedding(runner.task, recorded, model)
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
        self.settings = recorded

    def has_changed(self, example: Example) -> bool:
        """Whether today's rules may give the row another result."""
        if example.fault is not None:
            return False
        contents = example.context, *example.targets
        columns = self._source.columns
        if self._all_changed or columns.labels or example.kind == "preference":
            return True
        if any(isinstance(each, Chat) for each in contents):
            return True
        if columns.join and not example.is_document:
            return True
        if self._start_changed and (not example.context or str(example.context).isspace()):
            return True
        # A token takes at least a byte, except for a few special ones.
        sizes = [len(str(each).encode()) for each in contents]
        return sizes[0] + max(sizes[1:]) + 4 > self._safe_length

    def without_stale_result(self, line: bytes) -> bytes:
        return encode_row(json.loads(line) | {self._key: None}) if self.is_stale(line) else line

    def is_stale(self, line: bytes) -> bool:
        """A row that was skipped, and would be skipped again, stays as it is."""
        fields = json.loads(line)
        was_skipped = fields.pop(self._key).get("error") is not None
        is_table = self._source.format in ("csv", "tsv", None)
        example = self._source.columns.parse(Row("", fields, None, "table" if is_table else "json"))
        return not was_skipped if example.fault is not None else self.has_changed(example)


def upgraded_embedding(
    task: Embedding, recorded: dict[str, Any], model: Model
) -> tuple[dict[str, Any], bool]:
    """A record's settings in today's form, and whether its vectors are those of today.

    An earlier release recorded only how it pooled, as an object under "pooling". If it would
    not have recorded that for this task's options, the settings are left to be refused.
    """
    before, now = recorded.get("pooling"), task.resolved
    if not isinstance(before, dict):
        return recorded, True
    keys = ("mode", "normalize", "prompt", "as_chat")
    has_modules = model.info["pooling_from"] == "sentence-transformers"
    then, today = [before[key] for key in keys], [now[key] for key in keys]
    # That release followed only modules.json, and only if no pooling was chosen.
    plain = ["last" if task.pooling == "auto" else task.pooling, task.normalize, "", False]
    if then != (today if has_modules and task.pooling == "auto" else plain):
        return recorded, True
    had_eos = has_modules or "score" not in model.info["tasks"]
    longest = model.max_length
    limits = {min(each["max_tokens"] or longest, longest) for each in (before, now)}
    is_same = then == today and len(limits) == 1 and (had_eos or not now["add_eos"])
    return recorded | task.settings() | {"prompt_name": None}, is_same
