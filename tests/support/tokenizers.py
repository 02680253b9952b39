"""Tiny tokenizers of the sorts that real checkpoints have, and random text for them."""

import functools
import json
import random

import pytest
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Core

from logitpack.text.inputs import Inputs
from logitpack.text.tokenizer import Tokenizer

KINDS = ("gpt2", "llama3", "llama2", "mistral", "t5", "python")
each_kind = pytest.mark.parametrize("kind", KINDS)
SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_COMMON = [" the", " cat", " sat", " then", "the", "cat", "s", "a", "aaaa", " ok", "'s", " ", "  "]
_COMMON += ["1", "12", "345", ".", "!", "==", ",", "é", "が"]
_RARE = ["\n", "\n\n", "猫", "寝", "る", "鬱", "😀", "。", "\N{REPLACEMENT CHARACTER}", "e\u0301"]
# Words, numbers in groups of three digits, punctuation and white space.
_WORDS = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"


def random_text(rng, pieces, special=True):
    """Some texts draw on only a few pieces, which gives long words and runs."""
    choices = _COMMON + _RARE + ["</s>", "<|end|>"] * special
    if rng.random() < 0.4:
        choices = rng.sample(choices, rng.randint(1, 4))
    return "".join(rng.choices(choices, k=pieces))


@functools.cache
def make(kind):
    """A transformers tokenizer, shared within the process. Copy it before changing it."""
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    if kind == "python":
        tokenizer = PythonTokenizer(**names)
        tokenizer.add_tokens(SPECIAL[3:], special_tokens=True)
    else:
        build = {"gpt2": _byte_level, "llama3": _byte_level, "t5": _unigram}.get(kind, _fallback)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=build(kind), **names)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@functools.cache
def composing():
    """Byte-level BPE after NFC, as Qwen's tokenizer is."""
    core = _byte_level("gpt2")
    core.normalizer = normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@functools.cache
def wrapped(kind):
    return Tokenizer(make(kind), None, False)


def inputs_for(kind, max_length=4096):
    return Inputs(len(make(kind)), wrapped(kind), make(kind).bos_token_id, max_length)


def encode(kind, text):
    return make(kind)(text, add_special_tokens=False)["input_ids"]


def decode(kind, ids, **options):
    return make(kind).decode(list(ids), clean_up_tokenization_spaces=False, **options)


def _corpus(pieces):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=12)) for _ in range(200)]


def _with_bos(core):
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core


def _byte_level(kind):
    core = Core(models.BPE())
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")]
    split = [pre_tokenizers.Split(Regex(_WORDS), "isolated")] * (kind == "llama3")
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(split + steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(_corpus(_COMMON + _RARE), trainer)
    return _with_bos(core) if kind == "llama3" else core


def _fallback(kind):
    """BPE with byte fallback. Neither sort splits text into words before it merges."""
    trained = Core(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=90, show_progress=False)
    trained.train_from_iterator(_corpus(_COMMON), trainer)
    model = json.loads(trained.to_str())["model"]
    learned = sorted(model["vocab"], key=model["vocab"].get)
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned, "▁▁"]
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]
    vocab = {token: index for index, token in enumerate(tokens)}
    core = Core(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    core.add_special_tokens(SPECIAL)
    if kind == "llama2":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return _with_bos(core)


def _unigram(_):
    """It normalises text, joins runs of white space, and has no token for rare characters."""
    words = {piece.replace(" ", "▁") for piece in _COMMON if piece.strip()}
    tokens = [*sorted(words | set("".join(words) + "0usrin")), "===", "▁a"]
    scores = [(token, -3 - index / 7) for index, token in enumerate(tokens)]
    core = Core(models.Unigram([(token, 0.0) for token in SPECIAL] + scores, 0))
    core.add_special_tokens(SPECIAL)
    steps = [normalizers.NFKC(), normalizers.Replace(Regex(r"\s+"), " ")]
    core.normalizer = normalizers.Sequence(steps)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return core


class PythonTokenizer(transformers.PreTrainedTokenizer):
    """A slow tokenizer with a token for each byte and for a few words."""

    WORDS = (b" the", b" cat", b"cat", b" ok")
    TOKENS = (*SPECIAL[:3], *map(chr, range(256)), *(word.decode() for word in WORDS))

    @property
    def vocab_size(self):
        return len(self.TOKENS)

    def get_vocab(self):
        return {token: index for index, token in enumerate(self.TOKENS)} | self.added_tokens_encoder

    def _tokenize(self, text):
        data, tokens, at = text.encode(), [], 0
        while at < len(data):
            piece = next((w for w in self.WORDS if data.startswith(w, at)), data[at : at + 1])
            tokens.append(piece.decode("latin-1"))
            at += len(piece)
        return tokens

    def _convert_token_to_id(self, token):
        return self.TOKENS.index(token)

    def _convert_id_to_token(self, index):
        return self.TOKENS[index]

    def _decode(self, token_ids, skip_special_tokens=False, **options):
        kept = [
            each
            for each in token_ids
            if not (skip_special_tokens and each in self.added_tokens_decoder)
        ]
        return "".join(self.convert_ids_to_tokens(kept)).encode("latin-1").decode(errors="replace")
