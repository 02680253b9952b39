import pickle
import random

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
