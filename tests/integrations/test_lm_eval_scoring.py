"""Scoring requests, one awkward kind after another, against `hf`."""

import random

import pytest

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations.lm_eval_support import ask, both, compare, counts
from tests.support.configs import LIMIT
from tests.support.models import BOS, reference_logprobs, tiny_checkpoint, tiny_tokenizer

PAIRS = [
    ("the cat sat on", " the mat"),
    ("the cat sat on \n ", "the mat"),
    ("the cat ", ""),
    ("", "the cat"),
    ("", "<s>the cat"),
    ("<s>the cat", " sat"),
    ("</s>the cat", " sat</s>"),
    ("café 東京", " 🙂"),
]
TEXTS = [("",), ("the cat",), ("<s>the cat",), ("the dog ran in the rain. " * 30,)]


@pytest.mark.parametrize(
    ("family", "tokenizer", "arguments"),
    [
        ("llama", "plain", {}),
        ("llama", "plain", {"add_bos_token": True}),
        ("llama", "plain", {"prefix_token_id": 0}),
        ("llama", "bos", {}),
        ("llama", "bos", {"add_bos_token": False}),
        ("llama", "bos", {"prefix_token_id": 2, "max_length": 40}),
        ("bloom", "plain", {"use_fast_tokenizer": False}),
        ("t5", "plain", {"backend": "seq2seq"}),
        ("t5", "plain", {"add_bos_token": False, "max_length": 40}),
    ],
)
def test_special_tokens_and_white_space_follow_hf(family, tokenizer, arguments):
    ours, theirs = pair = both(tiny_checkpoint(family, tokenizer), **arguments)
    assert (ours.max_length, ours.prefix_token_id) == (theirs.max_length, theirs.prefix_token_id)
    compare(pair, "loglikelihood", PAIRS)
    compare(pair, "loglikelihood_rolling", TEXTS[1:])
    assert ask(ours, "loglikelihood_rolling", TEXTS[:1]) == pytest.approx(
        ask(theirs, "loglikelihood_rolling", TEXTS[:1]), abs=1e-4
    )
    assert not counts(ours)


@pytest.mark.filterwarnings("ignore:.* requests ")
def test_a_multimodal_checkpoint_follows_hf():
    pair = both(tiny_checkpoint("gemma3"))
    assert pair[0].max_length == pair[1].max_length
    compare(pair, "loglikelihood", [("the cat sat", " on the mat")])
    compare(pair, "generate_until", [("the cat", {"until": ["\n"], "max_gen_toks": 3})])


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_random_pairs_on_both_sides_of_the_limit_follow_hf(family):
    draw = random.Random(0)

    def words(most):
        pieces = ["the", " cat", " sat", "s", " ", "\n", " ra", "in", "é"]
        return "".join(draw.choices(pieces, k=draw.randint(0, most)))

    pair = both(tiny_checkpoint(family), max_length=12)
    compare(pair, "loglikelihood", [(f"a{words(14)}", f"{words(2)}.") for _ in range(60)])
    compare(pair, "loglikelihood_rolling", [("." * size,) for size in (11, 12, 13, 24, 25)])
    assert 0 < counts(pair[0])["truncated"] < 60


def test_a_greedy_continuation_is_flagged():
    ours, _ = pair = both(tiny_checkpoint("llama"))
    [best] = ours.model.generate([[5, 6, 7]], max_new_tokens=3)
    requests = [(None, [5, 6, 7], best.token_ids.tolist()), (None, [5, 6, 7], [8, 9])]
    for lm in pair:
        assert [flag for _, flag in lm._loglikelihood_tokens(requests)] == [True, False]


def test_text_lost_at_the_join_is_lost_as_in_hf_and_counted():
    pair = both(tiny_checkpoint("llama"))
    with pytest.warns(UserWarning, match="1 of 2 requests have a token that spans the join"):
        compare(pair, "loglikelihood", [("the dog", "s bark"), ("the dogs", " bark")])
    assert counts(pair[0]) == {"lost_text": 1}


@pytest.mark.parametrize(
    ("context", "continuation", "seen", "scored"),
    [("the dog", "s", "the dog", "s"), (" ", "cat", "<s>", " cat")],
)
def test_a_pair_that_stops_hf_is_scored_whole(context, continuation, seen, scored):
    folder, encode = tiny_checkpoint("llama"), tiny_tokenizer().encode
    ours, theirs = both(folder)
    with pytest.raises(AssertionError):
        ask(theirs, "loglikelihood", [(context, continuation)])
    with pytest.warns(UserWarning, match="1 of 1 requests would stop hf"):
        [(logprob, _)] = ask(ours, "loglikelihood", [(context, continuation)])
    expected = reference_logprobs(folder, encode(seen), encode(scored)).sum()
    assert logprob == pytest.approx(expected, abs=1e-4)
    assert counts(ours) == {"rescued": 1}


@pytest.mark.filterwarnings("ignore:.*would stop hf")
@pytest.mark.parametrize(
    ("pair", "reason"),
    [
        (("the cat", ""), "no tokens"),
        (("", ""), "no tokens"),
        (("the cat", "." * (LIMIT + 1)), f"{LIMIT + 1} tokens, but max_length is {LIMIT}"),
        (("the \ud83d", " cat"), "surrogate"),
    ],
)
def test_an_impossible_request_is_named_before_any_work(pair, reason):
    lm = LogitpackLM(tiny_checkpoint("llama"))
    with pytest.raises(logitpack.InputError, match=f"task pets, document 1: .*{reason}"):
        ask(lm, "loglikelihood", [PAIRS[0], pair])
    assert lm.model.stats.forwards == 0


LONG_REQUESTS = [
    ("loglikelihood", ("." * 21, "!")),
    ("loglikelihood_rolling", ("." * 21,)),
    ("generate_until", ("." * 19, {"max_gen_toks": 2})),
]


def test_by_default_a_long_request_gets_the_answer_of_hf(monkeypatch):
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 20)
    pair = both(tiny_checkpoint("llama"))
    for method, request in LONG_REQUESTS:
        compare(pair, method, [request])
    assert not counts(pair[0])


def test_a_request_that_only_hf_has_room_for_is_refused(monkeypatch):
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 20)
    monkeypatch.setattr("logitpack.backends.sizing.total_memory", lambda _: 0)
    ours, _ = pair = both(tiny_checkpoint("llama"))
    compare(pair, "loglikelihood", [("." * 20, "!")])
    compare(pair, "loglikelihood_rolling", [("." * 20,)])
    for method, request in LONG_REQUESTS:
        message = f"document 0: .*max_length=20, where hf allows {LIMIT}; put max_length=N"
        with pytest.raises(logitpack.InputError, match=message):
            ask(ours, method, [request])


@pytest.mark.filterwarnings("ignore:.*lost the start")
def test_a_loaded_model_cuts_at_the_max_length_that_it_was_given():
    folder = tiny_checkpoint("llama")
    pair = LogitpackLM(logitpack.load(folder, max_length=20)), both(folder, max_length=20)[1]
    for method, request in LONG_REQUESTS:
        compare(pair, method, [request])
    assert counts(pair[0]) == {"truncated": 2}


def test_no_requests_give_no_answers():
    lm = LogitpackLM(tiny_checkpoint("llama"), prefix_token_id=BOS)
    for method in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
        assert ask(lm, method, []) == []
