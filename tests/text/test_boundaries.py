"""Cutting a text at its boundaries never changes the ids that the tokenizers library gives it."""

import copy
import random
from collections import Counter
from itertools import product

import pytest
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Core

from logitpack.checkpoints.gguf.tokenizer import _PRE_TOKENIZERS
from logitpack.text.boundaries import ANCHOR, Boundaries
from logitpack.text.tokenizer import Tokenizer
from tests.support.tokenizers import each_kind, make, random_text
from tests.text.test_inputs import counting

PIECES = [*"aaabbB1.'>s  \n", " ", " a", " b", "  ", "\t", "<x>", "\u0301", "¨", "猫", "▁", "\x00"]
PATTERNS = sorted({each for rule in _PRE_TOKENIZERS.values() for each in rule.patterns})
NORMALIZERS = [
    *(normalizers.NFC(), normalizers.NFKD(), normalizers.Lowercase(), normalizers.Nmt()),
    *(normalizers.StripAccents(), normalizers.BertNormalizer(), normalizers.Strip()),
    *(normalizers.Prepend("▁"), normalizers.Replace(" ", "▁"), normalizers.Replace("b a", "s")),
    *(normalizers.Replace(Regex(" {2,}"), "▁"), normalizers.Replace(Regex(r"\s+"), " ")),
]
PRE_TOKENIZERS = [
    *(pre_tokenizers.ByteLevel(a, use_regex=b) for a, b in product([False, True], repeat=2)),
    *(
        pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
        for scheme, split in product(["always", "first", "never"], [False, True])
    ),
    *(pre_tokenizers.Whitespace(), pre_tokenizers.WhitespaceSplit()),
    *(pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits(), pre_tokenizers.FixedLength(3)),
    *map(pre_tokenizers.Punctuation, ["isolated", "merged_with_next", "removed"]),
    *(pre_tokenizers.Split(Regex(each), "isolated") for each in [*PATTERNS, r"\S+ ?|\s+"]),
    *(pre_tokenizers.Split(Regex(each), "removed", True) for each in (PATTERNS[0], r"\p{N}")),
    pre_tokenizers.Split(" ", "merged_with_previous"),
]


def random_model(rng):
    """Some of its tokens span a space, and some characters are unknown to it."""
    tokens = ["<unk>", *(each for each in "abB1.'>s \n▁Ġ" if rng.random() < 0.95)]
    merges = []
    for _ in range(30):
        pair = rng.choice(tokens[1:]), rng.choice(tokens[1:])
        if "".join(pair) not in tokens and (pair[1][0] not in " ▁" or rng.random() < 0.15):
            merges.append(pair)
            tokens.append("".join(pair))
    kind = rng.choice(["BPE", "BPE", "BPE", "Unigram", "WordPiece"])
    if kind == "Unigram":
        return models.Unigram([(each, -rng.choice([0.1, 0.2, 0.3])) for each in tokens], 0)
    if kind == "WordPiece":
        tokens += [f"##{each}" for each in tokens]
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind == "WordPiece":
        return models.WordPiece(vocab, unk_token="<unk>", max_input_chars_per_word=8)
    options = {"unk_token": "<unk>", "fuse_unk": True} if rng.random() < 0.7 else {}
    return models.BPE(vocab, merges, ignore_merges=rng.random() < 0.2, **options)


def random_tokenizer(rng):
    core = Core(random_model(rng))
    if steps := rng.sample(NORMALIZERS, rng.randint(0, 3)):
        core.normalizer = normalizers.Sequence(steps)
    if steps := rng.sample(PRE_TOKENIZERS, rng.randint(0, 3)):
        core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    for content in rng.sample(["<x>", "b b", "  ", " b", "B", "1 ", "a."], rng.randint(0, 2)):
        flags = {name: rng.random() < 0.4 for name in ("lstrip", "rstrip", "normalized")}
        if content.isspace():  # The library panics at a token that it strips to nothing.
            flags = {"normalized": False}
        core.add_tokens([AddedToken(content, single_word=rng.random() < 0.1, **flags)])
    return core


def check_every_boundary(core, texts):
    """Returns how many there were."""

    def encode(text):
        return core.encode(text, add_special_tokens=False).ids

    boundaries, anchor, count = Boundaries(core), encode(ANCHOR), 0
    for text in texts:
        for cut in range(len(text)):
            if boundaries.lie_between(text[:cut], text[cut:]):
                after = encode(ANCHOR + text[cut:])
                assert after[: len(anchor)] == anchor
                assert encode(text[:cut]) + after[len(anchor) :] == encode(text), (text, cut)
                count += 1
    return count


def test_no_stage_of_a_random_tokenizer_looks_across_a_boundary():
    rng, found = random.Random(0), Counter()
    for _ in range(1000):
        core = random_tokenizer(rng)
        texts = ["".join(rng.choices(PIECES, k=12)) for _ in range(12)]
        found[type(core.model).__name__] += check_every_boundary(core, texts)
    assert min(found.values()) > 100


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m", "google/flan-t5-small"]
)
def test_no_stage_of_a_published_tokenizer_looks_across_a_boundary(name):
    hf, rng = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    pieces = [*PIECES, *hf.all_special_tokens[:3], " the", "ing", "'ll", "\u0600", "\u200d", "\xa0"]
    texts = ["".join(rng.choices(pieces, k=20)) for _ in range(500)]
    assert check_every_boundary(hf.backend_tokenizer, texts) > 300


@pytest.mark.parametrize("name", _PRE_TOKENIZERS)
def test_the_pre_tokenizers_of_gguf_files_have_boundaries(name):
    core = Core(models.BPE())
    splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in _PRE_TOKENIZERS[name].patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(splits)
    assert Boundaries(core).lie_between("Answer:", " A")


@each_kind
def test_texts_that_share_parts_get_their_own_ids(kind, monkeypatch):
    monkeypatch.setattr("logitpack.text.boundaries._LEAST_SHARED", 2)
    rng, tokenizer = random.Random(0), Tokenizer(make(kind), None, False)
    for _ in range(40):
        parts = [random_text(rng, 12) for _ in range(4)]
        texts = ["".join(rng.choices(parts, k=rng.randint(0, 4))) for _ in range(8)]
        expected = make(kind)(texts, add_special_tokens=False)["input_ids"]
        assert [ids.tolist() for ids in tokenizer.encode_each(texts)] == expected


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "mistral", "t5"])
def test_shared_examples_and_answers_are_tokenised_once(kind):
    (given, lengths), examples = counting(kind, 8192), "the cat sat then. " * 200
    given.pairs([(f"{examples}{n} ok.", answer) for n in range(50) for answer in (" a", " cat")])
    assert sum(lengths) < len(examples) + 50 * 20


@pytest.mark.parametrize("token", ["cat the cat", AddedToken("t", rstrip=True)])
def test_a_token_that_is_added_later_takes_its_boundary_away(token):
    hf, texts = copy.deepcopy(make("gpt2")), ["cat " * 9 + "the cat " * 40 + end for end in "12"]
    tokenizer = Tokenizer(hf, None, False)
    list(tokenizer.encode_each(texts))
    hf.add_tokens([token])
    assert [ids.tolist() for ids in tokenizer.encode_each(texts)] == hf(texts)["input_ids"]
