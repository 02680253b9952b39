"""Chats and offsets, from the caller's side. tests/text has the rules in depth."""

import dataclasses
import pickle

import numpy as np

from tests.support.requests import assert_match_reference

ASKED = [{"role": "user", "content": "hello"}]
REPLY = [{"role": "assistant", "content": "the dog"}]


def test_a_chat_is_a_context_a_prompt_or_a_document(torch_model, checkpoint):
    decode = torch_model.tokenizer.decode
    text, turn = torch_model.score([(ASKED, " the dog"), (ASKED, REPLY)])
    assert decode(text.context_ids) == "user: hello\nassistant:"
    assert (decode(text.token_ids), decode(turn.token_ids)) == (" the dog", " the dog\n")
    (out,) = torch_model.generate([ASKED], max_new_tokens=2)
    assert list(out.context_ids) == list(text.context_ids)
    assert_match_reference(checkpoint, [text, turn, out])

    longer = [*ASKED, *REPLY, {"role": "user", "content": "cat"}]
    _, second = torch_model.score([(ASKED, REPLY), (longer, REPLY)])
    (document,) = torch_model.score_documents([longer + REPLY])
    assert decode(document.token_ids) == " the dog\n" * 2
    expected = np.concatenate([turn.token_logprobs, second.token_logprobs])
    np.testing.assert_allclose(document.token_logprobs, expected, atol=1e-4)


def test_offsets_give_each_tokens_characters(torch_model):
    text = " sat on the mat"
    scores = [*torch_model.score([("the cat", text)]), *torch_model.score_documents([text])]
    for score in [*scores, *pickle.loads(pickle.dumps(scores))]:
        pieces = [text[start:end] for start, end in score.offsets]
        assert pieces == [torch_model.tokenizer.decode([token]) for token in score.token_ids]
    assert torch_model.score([([5], [6])])[0].offsets is None
    assert not any(map(callable, dataclasses.asdict(scores[0]).values()))
