"""The tokenizer that a GGUF file describes.

The file holds the vocabulary, but only a name for the rule that splits text into words. A rule that
we do not know is refused, where transformers would go on with GPT-2's and give other tokens.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from logitpack.checkpoints.gguf.file import Contents
from logitpack.errors import InputError

_Merges = list[tuple[str, str]]  # These are merges, with the best first.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # These are GGUF's types of token.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# transformers' name for each special token is given with GGUF's.
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENDS_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _GAPS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{symbols}|{_GAPS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_GAPS}"


class _PreTokenizer(NamedTuple):
    patterns: list[str]  # Each splits the pieces that the one before it left.
    whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges.
    composes: bool = False  # Text is first normalised to NFC.
    adds_bos: bool = False  # The file may say otherwise.


_PRE_TOKENIZERS = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2": _PreTokenizer([_GPT2]),
        "olmo mpt": _PreTokenizer([_GPT2], composes=True),
        "smollm starcoder refact": _PreTokenizer([r"\p{N}", _GPT2]),
        "llama-bpe llama3 llama-v3": _PreTokenizer(
            [_words("{1,3}")], whole_words=True, adds_bos=True
        ),
        "dbrx": _PreTokenizer([_words("{1,3}")]),
        "smaug-bpe": _PreTokenizer([_words("{1,3}")], whole_words=True),
        "qwen2 deepseek-r1-qwen": _PreTokenizer([_words("")], composes=True),
        "qwen35": _PreTokenizer([_words("", r"\p{L}\p{M}")], composes=True),
        "tekken pixtral": _PreTokenizer([_cased_words("")], whole_words=True, adds_bos=True),
        "gpt-4o": _PreTokenizer([_cased_words("{1,3}", f"{_CONTRACTION}?")], whole_words=True),
    }.items()
    for name in names.split()
}


def read_tokenizer(contents: Contents, add_bos: bool | None = None) -> Any:
    """A transformers tokenizer, or None if the file has no vocabulary."""
    from transformers import PreTrainedTokenizerFast

    own = _settings(contents)
    if not own.get("tokens"):
        return None
    if own.get("model") == "gemma4":  # Early files wrongly say no, so llama.cpp always adds it.
        own["add_bos_token"] = True
    if add_bos is not None:
        own["add_bos_token"] = add_bos
    try:
        core, special = _build(own, _strips_after_markers(contents), _ends_of_turn(contents))
    except Exception as error:  # The tokenizers library raises nothing finer.
        cause = str(error) if isinstance(error, InputError) else f"is damaged ({error!r:.100})"
        raise InputError(
            f"the tokenizer in {contents.files[0].path} {cause}; "
            "pass the original model's name as tokenizer="
        ) from error
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_chat_template(contents),
        add_bos_to_chats=True,  # As in llama.cpp, a chat starts with a BOS if text does.
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **{f"{name}_token": token for name, token in special.items()},
    )


def stop_ids(contents: Contents) -> list[int]:
    """The tokens that end a text or a turn. The format has no list of them."""
    own, ends = _settings(contents), _ends_of_turn(contents)
    ids = [own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    if "<|return|>" in ends:  # In gpt-oss, <|end|> closes only one part of a reply.
        ends = {"<|return|>", "<|call|>"}
    tokens = own["tokens"] if isinstance(own.get("tokens"), list) else []
    ids += [tokens.index(token) for token in sorted(ends) if token in tokens]
    return list(dict.fromkeys(each for each in ids if type(each) is int))


def _settings(contents: Contents) -> dict[str, Any]:
    """As in llama.cpp, an id outside the vocabulary counts as absent. Some writers put -1."""
    own = contents.section("tokenizer.ggml")
    if isinstance(tokens := own.get("tokens"), list):
        for key in [key for key in own if key.endswith("_token_id")]:
            if own[key] not in range(len(tokens)):
                del own[key]
    return _SENTENCEPIECE_DEFAULTS | own if own.get("model") == "llama" else own


def _chat_template(contents: Contents) -> Any:
    """A file may have a second template, for chats with tools."""
    default = contents.metadata.get("tokenizer.chat_template")
    if tool_use := contents.metadata.get("tokenizer.chat_template.tool_use"):
        return {"default": default or tool_use, "tool_use": tool_use}
    return default


def _ends_of_turn(contents: Contents) -> set[str]:
    template = str(_chat_template(contents))
    return {token for token in _ENDS_OF_TURN if token in template}


def _strips_after_markers(contents: Contents) -> bool:
    """Phi-3's markers, such as <|user|>, swallow the white space that follows them.

    llama.cpp knows Phi-3 by its name, which also finds copies that are stored as Llama.
    """
    is_named = re.search("phi-?3", str(contents.metadata.get("general.name")), re.IGNORECASE)
    is_phi3 = bool(is_named) or contents.architecture == "phi3"
    return is_phi3 and contents.metadata.get("tokenizer.ggml.model") == "llama"


def _build(
    own: Mapping[str, Any], strips: bool, ends_of_turn: set[str]
) -> tuple[Tokenizer, dict[str, str]]:
    tokens: list[str] = own["tokens"]
    types = dict(zip(tokens, own.get("token_type") or [_NORMAL] * len(tokens), strict=True))
    vocab = {token: index for index, token in enumerate(tokens)}
    for token in ends_of_turn & vocab.keys():  # Early files give some of these as plain text.
        if types[token] != _USER_DEFINED:
            types[token] = _CONTROL
    ids = {name: own.get(f"{key}_token_id") for name, key in _SPECIAL.items()}
    special = {name: tokens[index] for name, index in ids.items() if index is not None}
    if own.get("model") != "llama" and own.get("metaspace.prepend_scheme", "never") != "never":
        raise InputError("sets metaspace.prepend_scheme, which logitpack lacks")
    adds_bos, unknown = True, special.get("unk")
    if own.get("model") == "gpt2":
        if (rule := _PRE_TOKENIZERS.get(own.get("pre", ""))) is None:
            raise InputError(f"splits text by the rule {own.get('pre')!r}, which logitpack lacks")
        core = _byte_level(vocab, _merges(own), rule)
        adds_bos = rule.adds_bos
    elif own.get("model") == "llama":
        merges = _merges_by_score(vocab, types, own)
        core = _sentencepiece(vocab, merges, unknown, prefixed=own.get("add_space_prefix", True))
    elif own.get("model") == "gemma4":
        core = _sentencepiece(vocab, _merges(own), unknown, prefixed=False)
    else:
        raise InputError(f"is of the kind {own.get('model')!r}, which logitpack lacks")

    core.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips and bool(re.fullmatch(r"<\|(?!endoftext).*\|>|</s>", token)),
            )
            for token, kind in types.items()
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    added = {"bos": own.get("add_bos_token", adds_bos), "eos": own.get("add_eos_token")}
    for name in added.keys() - special.keys():
        if added[name]:  # llama.cpp would add token 11, whatever that is.
            raise InputError(f"adds a {name}_token to text, but has no {name}_token_id")
    before, after = ([special[name]] if added[name] else [] for name in ("bos", "eos"))
    core.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[(token, vocab[token]) for token in {*before, *after}],
    )
    return core, special


def _merges(own: Mapping[str, Any]) -> _Merges:
    return [(left, right) for left, right in (merge.split(" ") for merge in own["merges"])]


def _byte_level(vocab: dict[str, int], merges: _Merges, rule: _PreTokenizer) -> Tokenizer:
    core = Tokenizer(models.BPE(vocab, merges, ignore_merges=rule.whole_words))
    if rule.composes:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _merges_by_score(
    vocab: dict[str, int], types: dict[str, int], own: Mapping[str, Any]
) -> _Merges:
    """SentencePiece joins the two neighbours that make the best-scored token, so any way to cut a
    token into two others is a merge."""
    normal = [token for token in vocab if types[token] == _NORMAL]
    normal.sort(key=lambda token: -own["scores"][vocab[token]])
    return [
        (token[:cut], token[cut:])
        for token in normal
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _sentencepiece(
    vocab: dict[str, int], merges: _Merges, unknown: str | None, prefixed: bool
) -> Tokenizer:
    """Merges run over the whole text, with a mark for each space, and if `prefixed` before it."""
    core = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    core.normalizer, core.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return core
