"""Where a model came from, and its fingerprint.

Users' files store fingerprints, so whatever goes into one must stay exactly as it is.
"""

import hashlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from logitpack.checkpoints.files import WeightFile
from logitpack.checkpoints.location import DEFAULT_HUB, Hub

Digest = str | WeightFile  # Weights are known by a commit, a digest, or a file to digest on demand.
# The ids of these texts show how a tokenizer normalises and splits.
_PROBE = "A probe: 12 345, naïve  text\n\t中文 🙂"
_MORE_PROBES = (
    " The cat's, DON'T we'll (x=-1.5e3); snake_case camelCase a/b\\c... 1234567 $9,000%!?",
    "one\r\n\r\n  two \n\n\n    three\t\tfour:\n/five   ",
    "\xc9t\xe9 e\u0301 Stra\xdfe \ufb01 \uff21\uff11 \xb2 \u201cq\u201d a\xa0b\u200bc\x07",
    "Привет καλημέρα مرحبا नमस्ते สวัสดี 한국어 ひらがなカタカナ漢字。",
)
# A rounding that has changed its weights takes a new name here, so that no old result matches.
_ROUNDINGS = {"int4": "int4, version 2"}
IN_MEMORY = "<in memory>"  # The name of an adapter that came from no file.


@dataclass(frozen=True)
class Origin:
    config: dict[str, Any]
    weight_digests: tuple[Digest, ...] = ()  # These are the base model's.
    generation_config: dict[str, Any] = field(default_factory=dict)
    hub: Hub = DEFAULT_HUB  # Later updates from the hub use this.
    quantization: str | None = None  # How the weights are rounded as they load.
    adapter: str | None = None  # Its name stays here while it is disabled.
    adapter_digests: tuple[Digest, ...] = ()
    disabled_by: frozenset[object] = frozenset()  # Each open `disable_adapter` block is here.
    tokenizer_given: bool = False  # The caller chose the tokenizer, so no adapter's replaces it.
    chat_template: Any = None  # It is set only if an adapter's has replaced the base model's.

    @property
    def applied_adapter(self) -> str | None:
        return None if self.disabled_by else self.adapter

    def with_digests(self, *digests: Digest) -> "Origin":
        return replace(self, weight_digests=(*self.weight_digests, *digests))

    def changed(self) -> "Origin":
        """Weights from memory are not hashed. They get a random digest, so that no others match."""
        return replace(self, weight_digests=_unique(), adapter_digests=_unique())

    def with_adapter(self, name: str | None, digests: tuple[Digest, ...] = ()) -> "Origin":
        return replace(self, adapter=name, adapter_digests=digests or _unique())

    def fingerprint(self, tokenizer: Any) -> str:
        """It covers what the tokenizer does, and not how a version of its library describes it."""
        if tokenizer is None:
            return self._digest(None)
        return self._digest([_behavior(tokenizer), getattr(tokenizer, "chat_template", None)])

    def fingerprint_in_format_1(self, tokenizer: Any) -> str:
        """The digest that a job's record holds if it has format 1."""
        rules = None if tokenizer is None else tokenizer_rules(tokenizer)
        template = [{"chat_template": self.chat_template}] if self.chat_template else []
        return self._digest(rules, template)

    def _digest(self, rules: Any, others: Sequence[Any] = ()) -> str:
        digests = self.weight_digests
        if self.applied_adapter == IN_MEMORY:  # Its digest is unique, so no file needs to be read.
            digests = self.adapter_digests
        elif self.applied_adapter is not None:
            digests += self.adapter_digests
        weights = [each if isinstance(each, str) else each.digest() for each in digests]
        facts: list[Any] = [self.config, self.generation_config, weights, rules]
        if self.quantization:
            facts.append(_ROUNDINGS.get(self.quantization, self.quantization))
        facts += others
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _unique() -> tuple[str]:
    return (uuid.uuid4().hex,)


def tokenizer_rules(tokenizer: Any) -> list[Any]:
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


def _behavior(tokenizer: Any) -> list[Any]:
    """The vocabulary and the merges, and for all other rules, the ids of texts that show them."""
    described, *probed = tokenizer_rules(tokenizer)
    model, added = described.get("model", {}), described.get("added_tokens", [])
    vocabulary = model.get("vocab") or described["vocabulary"]
    if isinstance(vocabulary, list):  # Each of a unigram model's tokens has a score.
        vocabulary = [(token, round(score, 4)) for token, score in vocabulary]
    else:  # Two flat lists are quicker to write than a sorted object.
        tokens = sorted(vocabulary)
        vocabulary = [tokens, [vocabulary[token] for token in tokens]]
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.get("merges", [])]
    flags = ("id", "content", "lstrip", "rstrip", "single_word")
    ids = [tokenizer(text, verbose=False)["input_ids"] for text in _MORE_PROBES]
    return [vocabulary, merges, [[each[flag] for flag in flags] for each in added], ids, *probed]
