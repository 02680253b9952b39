"""Finds where a text can be cut without changing its ids, from the tokenizer's own definition.

A boundary lies between a printable ASCII character and a space. A text's ids are those of the part
before a boundary, and then those that the part after it adds to `ANCHOR`. The anchor takes whatever
a tokenizer does to the start of a text, such as adding a space.

That holds if no stage of the tokenizer looks across the boundary: no added token, normalizer,
pre-tokenizer or model. A tokenizer with a stage that is not known here has no boundaries.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

ANCHOR = "a"
_LEAST_SHARED = 48  # A part has a fixed cost, about that of tokenising this many characters.
_PRINTABLE = [chr(code) for code in range(33, 127)]
Stage = dict[str, Any]

# These change one character with its marks at a time, or only the ends of a text.
_LOCAL_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer"}
_LOCAL_NORMALIZERS |= {"Nmt", "Precompiled", "Prepend", "Strip"}
_SPACES = [{"String": " "}, {"Regex": " {2,}"}, {"Regex": r"\s+"}]  # What `Replace` may replace.

_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
# The alternatives in the patterns of GPT-2, Llama 3, Qwen, Mistral and gpt-oss. None matches a
# space after a printable character or looks behind, and only white space looks ahead.
_ALTERNATIVES = {
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", _CONTRACTION),
    *(r" ?\p{L}+", *(_LEAD + each for each in (r"\p{L}+", r"[\p{L}]+", r"[\p{L}\p{M}]+"))),
    *(each + ending for each in _CASED for ending in ("", f"{_CONTRACTION}?")),
    *(r" ?\p{N}+", r"\p{N}", r"\p{N}{1,3}"),
    *(rf" ?[^\s\p{{L}}\p{{N}}]+{ending}" for ending in ("", r"[\r\n]*", r"[\r\n/]*")),
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
}
_BAR = re.compile(r"\|(?![^(]*\))")  # This is a bar outside brackets.


class Boundaries:
    """Those of `core`, a tokenizer of the tokenizers library."""

    def __init__(self, core: Any) -> None:
        self._core, self._settings = core, _settings(core)
        boundary = (self._settings and _boundary_pattern(core, *self._settings)) or "(?!)"
        self._boundary = re.compile(boundary)
        self._until_last = re.compile(f".*{boundary}", re.DOTALL)

    @property
    def are_outdated(self) -> bool:
        """Whether the tokenizer has been changed since they were found."""
        return _settings(self._core) != self._settings

    def lie_between(self, before: str, after: str) -> bool:
        return bool(before and self._boundary.match(before[-1] + after[:2]))

    def last_shared(self, a: str, b: str) -> int:
        """The last boundary in the start that two texts share, or 0 if they share little."""
        shared, most = _LEAST_SHARED, min(len(a), len(b))
        if most < shared or not a.startswith(b[:shared]):
            return 0
        while shared < most:
            middle = (shared + most + 1) // 2
            if a.startswith(b[shared:middle], shared):
                shared = middle
            else:
                most = middle - 1
        found = self._until_last.match(a, 0, shared)
        return found.end() if found else 0


def _settings(core: Any) -> tuple[list[Any], list[Stage], list[Stage]] | None:
    """The added tokens, the normalizers and the pre-tokenizers, all of which a user can change."""
    try:
        normalizers = _stages(core.normalizer, "normalizers")
        pre_tokenizers = _stages(core.pre_tokenizer, "pretokenizers")
    except Exception:  # A stage that is written in Python has no definition to read.
        return None
    added = core.get_added_tokens_decoder()
    return [added[token] for token in sorted(added)], normalizers, pre_tokenizers


def _boundary_pattern(
    core: Any, added: list[Any], normalizers: list[Stage], pre_tokenizers: list[Stage]
) -> str | None:
    """It matches the character before a boundary."""
    if not all(map(_is_local, normalizers)) or any(token.single_word for token in added):
        return None

    normalize = core.normalizer.normalize_str if normalizers else str
    start, joined = normalize(ANCHOR), normalize(f"{ANCHOR} {ANCHOR}")
    space = joined[len(start) : -1]
    if space not in (" ", "\N{LOWER ONE EIGHTH BLOCK}"):
        return None
    # An added token may span the space, or take it, or make it the start of a new text.
    contents = [each for token in added for each in (token.content, normalize(token.content))]
    unsafe = _followed_by(f"[ {space}]|$", contents)
    if (merging := _merging_with(space, pre_tokenizers, core)) is None:
        return None
    unsafe |= merging

    def is_safe(character: str) -> bool:
        own = normalize(character)
        stays_apart = normalize(f"{character} {ANCHOR}") == own + joined[len(start) :]
        return stays_apart and own[-1:] in _PRINTABLE and unsafe.isdisjoint((character, own[-1]))

    if not is_safe(ANCHOR):
        return None
    # These normalizers may change the space together with what follows it.
    looks_ahead = any(
        each["type"] == "Precompiled" or "Regex" in each.get("pattern", ()) for each in normalizers
    )
    before = re.escape("".join(filter(is_safe, _PRINTABLE)))
    return f"[{before}](?= [!-~])" if looks_ahead else f"[{before}](?= )"


def _stages(component: Any, members: str) -> list[Stage]:
    def flattened(stage: Stage) -> list[Stage]:
        if stage["type"] != "Sequence":
            return [stage]
        return [each for member in stage[members] for each in flattened(member)]

    return [] if component is None else flattened(json.loads(component.__getstate__()))


def _is_local(normalizer: Stage) -> bool:
    if normalizer["type"] == "Replace":
        return normalizer["pattern"] in _SPACES and len(normalizer["content"]) == 1
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _merging_with(space: str, pre_tokenizers: list[Stage], core: Any) -> set[str] | None:
    """The characters that may share a token with the `space` after them. None means any may.

    Once a stage has split the text there, the later ones and the model see the two sides apart.
    """
    for stage in pre_tokenizers:
        match stage, space:
            case {"type": "Digits" | "Punctuation"}, " ":
                pass
            case {"type": "Whitespace" | "WhitespaceSplit" | "BertPreTokenizer"}, " ":
                return set()
            case {"type": "ByteLevel", "use_regex": True}, " ":
                return set()
            case {"type": "Split", "pattern": {"Regex": pattern}}, " " if _keeps_matches(stage):
                alternatives = set(_BAR.split(pattern))
                if not alternatives <= _ALTERNATIVES:
                    return None
                if r"\s+" in alternatives:  # Then some match starts at the space.
                    return set()
            case {"type": "Split", "pattern": {"String": " "}, "invert": False}, _ if space != " ":
                pass  # Gemma's normalizer has left no space to split at.
            case {"type": "Metaspace", "replacement": replacement}, _ if space in (
                " ",
                replacement,
            ):
                if stage["split"]:
                    return set()
                space = replacement
            case _:
                return None
    return _merging_in_model(space, core)


def _keeps_matches(split: Stage) -> bool:
    """Whether each match of the pattern becomes a word."""
    return (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))


def _merging_in_model(space: str, core: Any) -> set[str] | None:
    """BPE merges two neighbours only into a token that it has. The others weigh a whole text."""
    model = core.model
    if type(model).__name__ != "BPE" or model.token_to_id(space) is None:
        return None
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    unknown = {each for each in _PRINTABLE if model.token_to_id(each) is None}
    return unknown | _followed_by(re.escape(space), core.get_vocab(False))


def _followed_by(pattern: str, tokens: Iterable[str]) -> set[str]:
    return set(re.findall(f"(?m)[!-~](?={pattern})", "\n".join(tokens)))
