import pickle
import random
from itertools import accumulate

import pytest

from logitpack.text.detokenizer import Detokenizer, detokenize
from logitpack.text.tokenizer import Tokenizer
from tests.support.tokenizers import decode, each_kind, encode, make, random_text, wrapped


def run(kind, prompt, ids, **options):
    """The pieces of text, the tokens taken, and whether a stop string ended them."""
    detokenizer, pieces = Detokenizer(wrapped(kind), prompt, **options), []
    for token in ids:
        pieces.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.flush()], len(pieces), detokenizer.stopped


@each_kind
@pytest.mark.parametrize("skip", [False, True])
def test_prompt_and_answer_spell_the_whole_wherever_it_is_cut(kind, skip):
    rng = random.Random(0)
    for _ in range(40):
        ids = encode(kind, random_text(rng, 10))
        whole = decode(kind, ids, skip_special_tokens=skip)
        for cut in range(len(ids)):
            before, _, _ = run(kind, [], ids[:cut], skip_special_tokens=skip)
            after, _, _ = run(kind, ids[:cut], ids[cut:], skip_special_tokens=skip)
            assert "".join(before[:-1] + after) == whole


@each_kind
def test_it_stops_at_the_token_that_completes_a_stop_string(kind):
    rng = random.Random(1)
    for _ in range(150):
        ids = encode(kind, "the" + random_text(rng, 10))
        pieces, whole = run(kind, [], ids)[0], decode(kind, ids)
        starts = rng.choices(range(len(whole)), k=2)
        stop = [whole[at : at + rng.randint(1, 5)] + rng.choice(["", "", "?"]) for at in starts]
        texts = ["".join(pieces[:count]) for count in range(1, len(ids) + 1)]
        hit = next((text for text in texts if any(each in text for each in stop)), None)
        got, taken, stopped = run(kind, [], ids, stop=stop)
        if hit is None:
            assert ("".join(got), stopped) == (whole, False)
        else:
            end = min(hit.find(each) for each in stop if each in hit)
            assert ("".join(got), taken, stopped) == (hit[:end], texts.index(hit) + 1, True)


@each_kind
def test_a_stop_string_is_found_with_and_without_the_skipped_tokens(kind):
    rng, special = random.Random(3), wrapped(kind).special_ids
    for _ in range(150):
        text = "<|end|>".join(random_text(rng, rng.randint(0, 3)) for _ in range(3))
        ids = encode(kind, text)
        views = [decode(kind, ids, skip_special_tokens=skip) for skip in (False, True)]
        view = rng.choice(views) or "?"
        at = rng.randrange(len(view))
        stop = view[at : at + rng.randint(1, 12)]
        # Each view is decoded as far as its characters are whole.
        spelled, shown = (
            list(accumulate(run(kind, [], ids, skip_special_tokens=skip)[0]))
            for skip in (False, True)
        )
        assert [spelled[-1], shown[-1]] == views
        got, taken, stopped = run(kind, [], ids, stop=[stop], skip_special_tokens=True)
        last = next((i for i in range(len(ids)) if stop in spelled[i] or stop in shown[i]), None)
        if last is None:
            assert ("".join(got), stopped) == (views[1], False)
            continue
        ends = [shown[last].find(stop)] if stop in shown[last] else []
        if (start := spelled[last].find(stop)) >= 0:
            first = next(i for i in range(len(ids)) if len(spelled[i]) > start)
            within = 0 if ids[first] in special else len(spelled[first]) - start
            ends.append(max(len(shown[first]) - within, 0))
        assert ("".join(got), taken, stopped) == (shown[last][: min(ends)], last + 1, True)


@pytest.mark.parametrize("kind", ["gpt2", "python"])
@pytest.mark.parametrize("skip", [False, True])
def test_an_echo_and_what_follows_it_spell_random_tokens_once(kind, skip):
    rng = random.Random(4)
    ordinary = sorted(set(range(len(make(kind)))) - wrapped(kind).special_ids)
    for _ in range(40):
        ids = encode(kind, random_text(rng, 4, special=False))
        for _ in range(2):
            ids.insert(rng.randint(0, len(ids)), rng.choice(ordinary))
        for cut in range(len(ids) + 1):
            echo, _ = detokenize(wrapped(kind), ids[:cut], final=False)
            pieces, _, _ = run(kind, ids[:cut], ids[cut:], skip_special_tokens=skip, echo=True)
            assert echo + "".join(pieces) == decode(kind, ids)


def test_a_skipped_token_ends_an_incomplete_character():
    first, *_ = encode("python", "猫")
    ids = [first, *encode("python", "<|end|>x")]
    pieces, taken, _ = run("python", [], ids, stop=["<|end|>"], skip_special_tokens=True)
    assert ("".join(pieces), taken) == (decode("python", [first]), 2)


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    pieces, _, stopped = run("python", [], encode("python", "xabxa"), stop=["abc"])
    assert (pieces, stopped) == (["x", "", "", "abx", "", "a"], False)


@pytest.mark.parametrize("kind", ["gpt2", "python"])
def test_random_tokens_decode_as_the_tokenizer_decodes_them(kind):
    rng = random.Random(2)
    for _ in range(200):
        ids = rng.choices(range(len(make(kind))), k=12)
        assert detokenize(wrapped(kind), ids)[0] == decode(kind, ids)


@pytest.mark.parametrize("kind", ["llama2", "mistral"])
def test_runs_of_byte_tokens(kind):
    prompt = encode(kind, "say 😀😀\n")
    answer = encode(kind, "say 😀😀\n😀 ok")[len(prompt) :]
    assert detokenize(wrapped(kind), answer, prompt)[0] == "😀 ok"
    pieces, _, stopped = run(kind, [], encode(kind, "ok 鬱鬱鬱鬱\nmore"), stop=["\n"])
    assert ("".join(pieces), stopped) == ("ok 鬱鬱鬱鬱", True)
    assert detokenize(wrapped(kind), encode(kind, "the 猫 sat"))[1] == [0, 3, 4, 4, 4, 5]
    stray, cat = make(kind).convert_tokens_to_ids("<0xE7>"), encode(kind, "猫")[1:]
    assert detokenize(wrapped(kind), [stray, *cat]) == ("\ufffd猫", [0, 1, 1, 1])
    assert detokenize(wrapped(kind), cat, [stray])[0] == "猫"


def test_each_token_decodes_a_bounded_number_of_others(monkeypatch):
    tokenizer, lengths = Tokenizer(make("llama2"), None, False), []
    whole = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or whole(ids))
    ids = [tokenizer.hf.convert_tokens_to_ids("<0xE7>")] * 500 + encode("llama2", "the cat " * 250)
    detokenize(tokenizer, ids, ids)
    assert sum(lengths) < 8 * len(ids)


def test_an_encoders_input_does_not_precede_the_answer():
    ids = encode("t5", "the cat")
    assert detokenize(Tokenizer(make("t5"), None, True), ids, ids)[0] == "the cat"
    assert detokenize(wrapped("t5"), ids, ids)[0] == " the cat"


@each_kind
def test_it_survives_pickling_and_ids_that_the_tokenizer_lacks(kind):
    first, *rest = encode(kind, " the cat")
    copy = pickle.loads(pickle.dumps(Detokenizer(wrapped(kind), [first])))
    text = "".join(map(copy.add, [len(make(kind)) + 1, *rest]))
    assert decode(kind, [first]) + text == decode(kind, [first, *rest])
