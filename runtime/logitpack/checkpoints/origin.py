"""Where a model came from."""

import hashlib
import json
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from logitpack.checkpoints.files import WeightFile
from logitpack.checkpoints.location import DEFAULT_HUB, Hub

Mark = str | WeightFile  # identifies weights: a commit, a digest, or a file to digest on demand
_PROBE = "A probe: 12 345, naïve  text\n\t中文 🙂"  # shows how a tokenizer normalises and splits


@dataclass(frozen=True)
class Origin:
    config: dict[str, Any]
    marks: tuple[Mark, ...] = ()
    generation_config: dict[str, Any] = field(default_factory=dict)
    hub: Hub = DEFAULT_HUB  # for later updates from the hub
    quantization: str | None = None  # how the weights are rounded as they load

    def marked(self, *marks: Mark) -> "Origin":
        return replace(self, marks=(*self.marks, *marks))

    def changed(self) -> "Origin":
        """Weights from memory are not hashed. They get a random mark, so that no others match."""
        return replace(self, marks=(uuid.uuid4().hex,))

    def fingerprint(self, tokenizer: Any) -> str:
        weights = [mark if isinstance(mark, str) else mark.digest() for mark in self.marks]
        rules = None if tokenizer is None else _rules(tokenizer)
        facts: list[Any] = [self.config, self.generation_config, weights, rules]
        facts += [self.quantization] if self.quantization else []
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _rules(tokenizer: Any) -> list[Any]:
    """What decides a text's ids. Only a tokenizer with a Rust core can list its merges."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    whole = json.loads(core.to_str()) if core else {"vocabulary": tokenizer.get_vocab()}
    lasting = {key: whole[key] for key in whole.keys() - {"padding", "truncation"}}
    probe, bos = tokenizer(_PROBE)["input_ids"], tokenizer.bos_token_id
    rules = [lasting, probe, bos, tokenizer.eos_token_id]
    # A GGUF file's chats gain the BOS that text gets, if their template writes none.
    if getattr(tokenizer, "init_kwargs", {}).get("add_bos_to_chats") and probe[:1] == [bos]:
        template = str(tokenizer.chat_template or "")
        if template and "bos_token" not in template and tokenizer.bos_token not in template:
            rules.append("add_bos_to_chats")
    return rules
