"""Where a model came from."""

import hashlib
import json
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from logitpack.checkpoints.files import Stored, find_weight_files, open_weight_files
from logitpack.checkpoints.location import Location

_PROBE = "A probe: 12 345, naïve  text\n\t中文 🙂"  # shows how a tokenizer normalises and splits


@dataclass(frozen=True)
class Origin:
    config: dict[str, Any]
    marks: tuple[str | Path, ...] = ()  # what identifies the weights: words, or files to be read
    generation_config: dict[str, Any] = field(default_factory=dict)

    def opened(self, location: Location, *names: str) -> tuple["Origin", dict[str, Stored]]:
        paths = find_weight_files(location, *names)
        return self.marked(
            *([location.revision] if location.revision else paths)
        ), open_weight_files(paths)

    def marked(self, *marks: str | Path) -> "Origin":
        return replace(self, marks=(*self.marks, *marks))

    def changed(self) -> "Origin":
        """Weights from memory are taken to be like no others."""
        return replace(self, marks=(uuid.uuid4().hex,))

    def fingerprint(self, tokenizer: Any) -> str:
        vocabulary = tokenizer and (tokenizer.get_vocab(), tokenizer(_PROBE)["input_ids"])
        facts = [
            self.config,
            vocabulary,
            [_digest(m) if isinstance(m, Path) else m for m in self.marks],
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
