import pytest
import torch

import logitpack
from tests.support.configs import VOCAB
from tests.support.models import reference_logits, reference_outputs, tiny_checkpoint
from tests.support.requests import assert_match_reference, random_ids


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_tensor_gives_a_tensor_and_a_list_a_list(model, checkpoint):
    rows = [random_ids(21, seed) for seed in (0, 1, 0)]
    expected = torch.stack([reference_logits(checkpoint, row) for row in rows])
    assert_close(model.logits(torch.tensor(rows)), expected)
    assert_close(model.logits(torch.tensor(rows).numpy(), positions="last"), expected[:, -1])

    text = reference_logits(checkpoint, model.tokenizer("the cat").input_ids)
    assert_close(model.logits([rows[0][:3], "the cat"]), [expected[0, :3], text])
    assert_close(model.logits([rows[1], "the cat"], positions="last"), [expected[1, -1], text[-1]])


def test_columns_beyond_the_tokenizers_are_kept_and_counted():
    checkpoint = tiny_checkpoint("gpt_neox", vocab_size=VOCAB + 27)  # as in pythia
    with logitpack.load(checkpoint, device="cpu") as model:
        assert len(model.tokenizer) < model.vocab_size == VOCAB + 27
        expected = reference_logits(checkpoint, model.tokenizer("the cat").input_ids)
        assert_close(model.logits(["the cat"]), [expected])
        assert_match_reference(checkpoint, model.score([("the", " cat"), ([5], [VOCAB + 26])]))


def test_padding_on_either_side_gives_zeros_and_changes_nothing_else(model, checkpoint):
    ids = torch.tensor([random_ids(20, seed) for seed in range(4)])
    mask, expected = torch.zeros_like(ids), torch.zeros(4, 20, VOCAB)
    for row, span in enumerate([slice(0, 7), slice(5, 20), slice(3, 5)]):
        mask[row, span], expected[row, span] = 1, reference_logits(checkpoint, ids[row, span])
    ids[mask == 0] = -100
    logits = model.logits(ids, attention_mask=mask)
    assert_close(logits, expected)
    assert not logits[mask == 0].any()
    assert_close(
        model.logits(ids, attention_mask=mask.bool(), positions="last"),
        expected[range(4), [6, 19, 4, 0]],
    )


def test_hidden_states_follow_transformers_numbering(model, checkpoint):
    ids = torch.tensor([random_ids(19, seed) for seed in range(2)])
    expected = torch.stack(
        [torch.cat(reference_outputs(checkpoint, row).hidden_states) for row in ids]
    )
    assert_close(model.hidden_states(ids), expected[:, -1])
    assert_close(model.hidden_states(ids, layers=[2, 0, -2]), expected[:, [2, 0, 1]])
    assert_close(model.hidden_states(ids, layers=[1], positions="last"), expected[:, [1], -1])
    assert_close(model.hidden_states(ids.tolist(), layers=range(3)), list(expected))
    assert_close(model.hidden_states(ids.tolist(), positions="last"), list(expected[:, -1, -1]))


def test_results_are_the_callers_own(model):
    first, second = model.logits([[5, 6], [5, 6]])
    kept = second.clone()
    first.zero_()
    model.logits([[7, 8]])
    assert torch.equal(second, kept)


@pytest.mark.parametrize(
    "call", ["logits", "hidden_states", "score", "score_documents", "generate"]
)
def test_an_empty_list_gives_an_empty_list(torch_model, call):
    assert getattr(torch_model, call)([]) == []
