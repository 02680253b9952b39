"""A masked model's pseudo-log-likelihoods, against minicons and transformers."""

import asyncio
import functools
import pickle
import threading

import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack import Error, InputError
from logitpack.api import masked
from logitpack.engine.encoder import EncoderEngine
from tests.support.configs import ENCODERS
from tests.support.minicons import conditional_logprobs, masked_logprobs, masked_scorer
from tests.support.models import encoder_tokenizer, reference_encoder, tiny_encoder

TEXTS = [
    "the cat sat on the mat",
    "Hooligans vandalised it, unsurprisingly.",
    " café 東京 🙂  twice\n",
    "a",
]
PAIRS = [("the cat", " vandalised the mat"), ("Hooligans,", " café"), ("hello", ", world")]
LONG = "the hooligans vandalised the café, and then dogs bark at the world"
CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "world"}]
BACKENDS = {"torch": {"backend": "torch"}, "xla": {"backend": "xla", "tp_degree": 2}}
close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def folder(family="bert", **overrides):
    return tiny_encoder(family, "ForMaskedLM", **overrides)


@functools.cache
def loaded(family="bert", backend="torch", **options):
    return logitpack.load(folder(family), dtype="float32", **BACKENDS[backend], **options)


@torch.no_grad()
def reference_logits(ids, position, masks=1):
    ids = torch.tensor([ids])
    ids[0, position : position + masks] = loaded().tokenizer.mask_token_id
    return reference_encoder(folder(), "ForMaskedLM")(ids).logits[0, position]


@pytest.fixture
def small_pieces(monkeypatch):
    """The tokens in each piece that reaches the engine."""
    monkeypatch.setattr(masked, "_PIECE_TOKENS", 300)
    monkeypatch.setattr(masked, "BULK_TOKENS", 100)
    sizes, submit = [], EncoderEngine.submit

    def recorded(engine, requests):
        sizes.append(sum(len(request.prompt) for request in requests))
        submit(engine, requests)

    monkeypatch.setattr(EncoderEngine, "submit", recorded)
    return sizes


@pytest.mark.parametrize(
    ("family", "backend"), [*((family, "torch") for family in ENCODERS), ("roberta", "xla")]
)
def test_texts_and_pairs_match_minicons(family, backend):
    model = loaded(family, backend, max_length=48)
    for text, score in zip(TEXTS, model.score_documents(TEXTS), strict=True):
        close(score.token_logprobs, masked_logprobs(folder(family), text))
        assert score.token_ids.tolist() == model.tokenizer.encode(text)[1:-1]
        assert not score.truncated
    for pair, score in zip(PAIRS, model.score(PAIRS), strict=True):
        close(score.token_logprobs, conditional_logprobs(folder(family), *pair))
        assert score.context_ids.tolist() == model.tokenizer.encode(pair[0])[:-1]


def test_an_empty_context_is_none_and_a_space_moves_to_the_continuation():
    pairs = [("", TEXTS[1]), ([], TEXTS[1]), ("the cat ", "vandalised the mat")]
    empty, no_ids, spaced = asyncio.run(loaded().score_async(pairs))
    close(empty.token_logprobs, masked_logprobs(folder(), TEXTS[1]))
    close(no_ids.token_logprobs, empty.token_logprobs)
    close(spaced.token_logprobs, conditional_logprobs(folder(), *PAIRS[0]))


def test_a_continuation_may_finish_a_word():
    [score] = loaded().score([("the Hoo", "ligans sat")])
    close(score.token_logprobs, conditional_logprobs(folder(), "the Hoo", "ligans sat"))


def test_ids_are_masked_one_at_a_time():
    model, text = loaded(), TEXTS[1]
    ids, expected = model.tokenizer.encode(text), masked_logprobs(folder(), text, "original")
    assert np.abs(expected - masked_logprobs(folder(), text)).max() > 1e-2
    for score in model.score_documents([ids, ids[1:-1]]):
        close(score.token_logprobs, expected)
        assert score.offsets is None
    for score in model.score([(ids[:4], ids[4:]), (ids[1:4], ids[4:-1])]):
        close(score.token_logprobs, expected[3:])
        assert score.context_ids.tolist() == ids[:4]


def test_spelled_special_tokens_are_read_as_minicons_reads_them():
    text = "the cat[SEP]sat[PAD] on[MASK] it"
    plain, wrapped = loaded().score_documents([text, f"[CLS]{text}[SEP]"])
    close(plain.token_logprobs, masked_logprobs(folder(), text))
    close(wrapped.token_logprobs, plain.token_logprobs)
    offsets = pickle.loads(pickle.dumps(plain)).offsets
    assert "".join(text[start:end] for start, end in offsets) == "the catsat on[MASK] it"
    assert wrapped.offsets.tolist() == (offsets + len("[CLS]")).tolist()


def test_the_options_describe_the_masked_position():
    model = loaded()
    ids = model.tokenizer.encode(TEXTS[0])
    [score] = model.score_documents([ids], top_logprobs=3, entropy=True, temperature=0.5)
    logits = torch.stack([reference_logits(ids, place) for place in range(1, len(ids) - 1)])
    expected = (logits / 0.5).log_softmax(-1)
    close(score.token_logprobs, expected[range(len(expected)), ids[1:-1]])
    close(score.top_logprobs, expected.topk(3).values)
    close(score.token_entropies, -(expected.exp() * expected).sum(-1))
    assert score.top_ids.tolist() == expected.topk(3).indices.tolist()
    best = int(reference_logits([*ids[:3], 0, ids[-1]], 3).argmax())
    greedy, other = model.score([(ids[:3], [best]), (ids[:3], [best + 1])])
    assert (greedy.is_greedy, other.is_greedy) == (True, False)


def test_equal_texts_are_computed_once_and_every_text_is_reported(small_pieces):
    model, seen = loaded(), {}
    texts = [LONG, "", TEXTS[1], LONG]
    scores = model.score_documents(texts, entropy=True, on_result=seen.__setitem__)
    assert [seen[index] for index in range(4)] == scores
    assert (scores[1].logprob, scores[1].token_entropies.shape) == (0, (0,))
    assert scores[0].token_logprobs.tolist() == scores[3].token_logprobs.tolist()
    assert not np.shares_memory(scores[0].token_logprobs, scores[3].token_logprobs)
    counts = [len(score.token_ids) for score in scores[:3]]
    assert sum(small_pieces) == sum(count * (count + 2) for count in counts)
    assert model.score_documents([]) == model.score([]) == []


def test_each_token_of_a_long_text_has_a_window_around_it():
    model = loaded(max_length=12)
    encoding = model.tokenizer(LONG)
    (cls, *ids, sep), words = encoding["input_ids"], encoding.word_ids()[1:-1]
    expected = []
    for index, token in enumerate(ids):
        start = min(max(index - 5, 0), len(ids) - 10)
        masks = words[index : start + 10].count(words[index])
        logits = reference_logits([cls, *ids[start : start + 10], sep], index - start + 1, masks)
        expected.append(logits.log_softmax(-1)[token])
    long, fitting = model.score_documents([LONG, ids[:10]], bos_per_window=True)
    close(long.token_logprobs, expected)
    assert (long.truncated, fitting.truncated) == (True, False)
    close(model.surprisal([LONG])[0].surprisals.sum(), -long.logprob)


def test_a_long_pair_loses_the_start_of_its_context():
    model = loaded(max_length=12)
    with pytest.warns(UserWarning, match="1 of 2 requests"):
        cut, whole = model.score([(LONG * 50, " the Hoo"), ("the", " cat")])
    assert (cut.truncated, whole.truncated) == (True, False)
    assert len(cut.context_ids) + len(cut.token_ids) + 1 == 12
    kept = model.tokenizer.decode(cut.context_ids[1:])
    assert LONG.endswith(kept)
    close(cut.token_logprobs, conditional_logprobs(folder(), kept, " the Hoo"))
    with pytest.raises(InputError, match="13 tokens with the special ones"):
        model.score([("the", [9] * 11)])


def test_surprisal_adds_up_minicons_tokens():
    regions = ["the Hooligans", "", "sat", ", twice"]
    text = "the Hooligans sat, twice"
    by_word, by_region = loaded().surprisal([text, regions])
    tokens = -masked_logprobs(folder(), text)
    for found, pieces in [
        (by_word, ["the", " Hooligans", " sat,", " twice"]),
        (by_region, ["the Hooligans", "", " sat", ", twice"]),
    ]:
        counts = [len(loaded().tokenizer.tokenize(piece)) for piece in pieces]
        assert found.num_tokens.tolist() == counts
        close(found.surprisals, [each.sum() for each in np.split(tokens, np.cumsum(counts)[:-1])])


def test_regions_that_would_share_a_token_are_tokenised_apart():
    tokenizer = encoder_tokenizer(token_types=True)
    tokenizer.add_tokens([",;"])
    with logitpack.load(folder(vocab_size=len(tokenizer)), tokenizer=tokenizer) as model:
        [found] = model.surprisal([["Hoo,", "; Zoo"]])
        reference = reference_encoder(folder(vocab_size=len(tokenizer)), "ForMaskedLM")
    pieces = ["H", "o", "o", ",", ";", "Ġ", "Z", "o", "o"]
    ids = [tokenizer.cls_token_id, *tokenizer.convert_tokens_to_ids(pieces), tokenizer.sep_token_id]
    copies = torch.tensor([ids] * len(pieces))
    for row, end in enumerate([3, 3, 3, 4, 5, 9, 9, 9, 9]):
        copies[row, row + 1 : end + 1] = tokenizer.mask_token_id
    logprobs = reference(copies).logits.detach().log_softmax(-1)[range(9), range(1, 10), ids[1:-1]]
    close(found.surprisals, [-logprobs[:4].sum(), -logprobs[4:].sum()])


def test_copies_are_submitted_in_bounded_pieces(small_pieces):
    texts = [LONG, *TEXTS]
    scores = loaded().score_documents(texts)
    sizes = list(small_pieces)
    assert len(sizes) > 3
    assert min(sizes[:-1]) >= 300
    assert 100 <= sizes[-1] <= max(sizes) < 300 + 100 + len(scores[0].token_ids) + 2
    awaited = asyncio.run(loaded().score_async([("", text) for text in texts]))
    assert small_pieces == sizes * 2
    for text, score, other in zip(texts, scores, awaited, strict=True):
        close(score.token_logprobs, masked_logprobs(folder(), text))
        assert other.token_logprobs.tolist() == score.token_logprobs.tolist()


@pytest.mark.usefixtures("small_pieces")
def test_all_pieces_see_one_set_of_weights():
    with logitpack.load(folder(), backend="torch") as model:
        update = threading.Thread(target=model.update_weights, args=[folder(seed=1)])

        def start_update(index, _):
            if index == 0:
                update.start()
                update.join(0.3)

        _, score = model.score_documents(["a", LONG], on_result=start_update)
        update.join()
        close(score.token_logprobs, masked_logprobs(folder(), LONG))
        [score] = model.score_documents([LONG])
        close(score.token_logprobs, masked_logprobs(folder(seed=1), LONG))
        with pytest.raises(Error, match="on_result changed the weights"):
            model.score_documents(["a", LONG], on_result=lambda *_: model.update_weights(folder()))


def test_cancelling_leaves_the_later_pieces_undone(small_pieces):
    model = loaded()
    pairs = [(str(number), f" {LONG}") for number in range(300)]

    async def cancel():
        task = asyncio.create_task(model.score_async(pairs))
        while not small_pieces:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    model.update_weights(folder())  # This waits for the call to let go of the weights.
    assert len(small_pieces) < len(pairs)
    assert model.status.unfinished == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.score_documents(["a", CHAT]), "1.*does not score chats"),
        (lambda model: model.score([(CHAT[:1], "a")]), "does not score chats"),
        (lambda model: model.score([("a", "[SEP]")]), "only special tokens"),
        (lambda model: model.score([("a", "")]), "no tokens"),
        (lambda model: model.score(["a"]), "pairs"),
        (lambda model: model.surprisal(["a"], bow_correction=True), "is for decoders"),
        (lambda model: model.generate(["a"]), "is an encoder"),
        (lambda model: model.choose(["a"], ["b", "c"]), "is an encoder"),
        (lambda model: logitpack.compare(model, model, ["a"]), "is an encoder"),
        (lambda model: asyncio.run(model.score_prompts_async(["a"])), "is an encoder"),
    ],
)
def test_what_a_masked_model_cannot_do_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(loaded())


def test_a_tokenizer_needs_a_mask_token_and_for_text_its_words():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    with logitpack.load(folder(), tokenizer=tokenizer) as model:
        with pytest.raises(InputError, match="mask token"):
            model.score_documents([[9, 10]])
        tokenizer.mask_token = tokenizer.unk_token
        for call in (model.score_documents, model.surprisal):
            with pytest.raises(InputError, match="does not say where words end"):
                call(["the cat"])
        [score] = model.score_documents([[9]])
    ids = torch.tensor([[tokenizer.mask_token_id, tokenizer.eos_token_id]])
    logits = reference_encoder(folder(), "ForMaskedLM")(ids).logits.detach()
    close(score.logprob, logits[0, 0].log_softmax(-1)[9])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("distilbert/distilroberta-base", "torch"),
        pytest.param("distilbert/distilroberta-base", "xla", marks=pytest.mark.slow),
        pytest.param("google-bert/bert-base-uncased", "torch", marks=pytest.mark.slow),
    ],
)
def test_real_weights_match_minicons(name, backend):
    texts = ["The traveler lost the souvenir.", "Zoë's hooligans weren't vandalising 東京!"]
    pair = "The keys to the cabinet", " are unmistakably here."
    expected = [*(masked_logprobs(name, text) for text in texts), conditional_logprobs(name, *pair)]
    masked_scorer.cache_clear()
    with logitpack.load(name, dtype="float32", max_length=64, **BACKENDS[backend]) as model:
        scores = [*model.score_documents(texts), *model.score([pair])]
        [words] = model.surprisal(texts[:1])
    found = np.concatenate([score.token_logprobs for score in scores])
    close(found, np.concatenate(expected), atol=1e-3)
    close(words.surprisals[:4], -expected[0][:4], atol=1e-3)
