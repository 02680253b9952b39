import numpy as np
import pytest
import torch

import logitpack
from tests.support.configs import LIMIT, VOCAB
from tests.support.models import tiny_checkpoint

GOOD = {"score": ([5], [6]), "score_documents": [5], "logits": [5], "generate": [5]}
IDS = torch.ones(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "request_", "message"),
    [
        ("score", ([5], [VOCAB]), f"continuation has token id {VOCAB}"),
        ("score", ([-1], [5]), "context has token id -1"),
        ("score", ([2**32 + 5], [5]), "token id 4294967301"),
        ("score", ([2**70], [5]), "list of token ids"),
        ("score", ([5], []), "no tokens"),
        ("score", ("the cat ", ""), "no tokens"),
        ("score", ([5], [6] * (LIMIT + 1)), f"{LIMIT + 1} tokens"),
        ("score", ([5.0], [6]), "list of token ids"),
        ("score", ([5, True], [6]), "list of token ids"),
        ("score", (None, "a"), "list of token ids"),
        ("score", (b"a", "a"), "list of token ids"),
        ("score", ([[5], [6, 7]], [6]), "list of token ids"),
        ("score", ("a", "\ud800"), "surrogate"),
        ("score", ("a", "b", "c"), "pairs"),
        ("score", "ab", "pairs"),
        ("score_documents", ("a", "b"), "list of token ids"),
        ("score_documents", [VOCAB], "token id"),
        ("logits", [5] * (LIMIT + 1), "max_length"),
        ("logits", [], "no tokens"),
        ("logits", 5, "list of token ids"),
        ("generate", [VOCAB], "token id"),
    ],
)
def test_a_bad_request_is_named_before_any_work(torch_model, call, request_, message):
    before = torch_model.stats
    with pytest.raises(logitpack.InputError, match=f"^request 1: .*{message}") as caught:
        getattr(torch_model, call)([GOOD[call], request_])
    assert isinstance(caught.value, ValueError)
    assert caught.value.request == 1
    assert torch_model.stats == before


@pytest.mark.parametrize(
    ("call", "inputs", "options", "message"),
    [
        ("score", "text", {}, "must be a list"),
        ("score", ("context", "continuation"), {}, "pairs"),
        ("score", ([5, 6], [7, 8]), {}, "list of token ids"),
        ("score", [], {"top_logprobs": VOCAB + 1}, "top_logprobs"),
        ("score", [], {"top_logprobs": True}, "top_logprobs"),
        ("score", [], {"entropy": "no"}, "entropy"),
        ("score", [], {"on_result": 1}, "on_result"),
        ("score_documents", "text", {}, "must be a list"),
        ("logits", None, {}, "must be a list"),
        ("logits", IDS[0], {}, "batch, length"),
        ("logits", IDS.float(), {}, "token ids"),
        ("logits", IDS, {"attention_mask": IDS[:1]}, "attention_mask"),
        ("logits", IDS, {"attention_mask": 2 * IDS}, "attention_mask"),
        ("logits", IDS, {"attention_mask": [[1, 1, 1], [1, 0, 1]]}, "request 1: .*gap"),
        ("logits", [[5]], {"attention_mask": [[1]]}, "attention_mask"),
        ("logits", IDS, {"positions": "first"}, "positions"),
        ("logits", IDS, {"decoder_input_ids": IDS}, "encoder"),
        ("hidden_states", IDS, {"layers": [3]}, "from -3 to 2"),
        ("hidden_states", IDS, {"layers": []}, "at least one"),
        ("generate", "text", {}, "must be a list"),
        ("generate", [[5], [5]], {"max_new_tokens": [4, LIMIT]}, "request 1: .*no room"),
        ("generate", [[5]], {"max_new_tokens": 0}, "max_new_tokens"),
        ("generate", [[5]], {"temperature": np.nan}, "temperature"),
        ("generate", [[5]], {"top_p": 0}, "top_p"),
        ("generate", [[5]], {"top_k": -1}, "top_k"),
        ("generate", [[5]], {"repetition_penalty": 0}, "repetition_penalty"),
        ("generate", [[5]], {"n": 0}, "n must"),
        ("generate", [[5]], {"seed": [1, 2]}, "2 entries for 1 prompts"),
        ("generate", [[5]], {"stop": [""]}, "stop"),
        ("generate", [[5]], {"eos_token_ids": [VOCAB]}, "EOS"),
    ],
)
def test_a_bad_call_is_refused(torch_model, call, inputs, options, message):
    with pytest.raises(logitpack.InputError, match=message):
        getattr(torch_model, call)(inputs, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tpu"}, "backend must be one of"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"tp_degree": 2}, "tp_degree must be 1"),
        ({"backend": "xla", "tp_degree": 0}, "tp_degree"),
        ({"backend": "xla", "device": "cpu"}, "device"),
        ({"device": "abacus"}, "device must be"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"max_length": LIMIT + 1}, f"{LIMIT} positions"),
        ({"buckets": []}, "buckets"),
        ({"buckets": [(0, 4)]}, "bucket's size"),
        ({"layers_per_graph": 0}, "layers_per_graph"),
        ({"add_bos": "yes"}, "add_bos"),
        ({"tokenizer": 7}, "tokenizer"),
    ],
)
def test_a_bad_option_of_load_is_refused(checkpoint, options, message):
    with pytest.raises(logitpack.Error, match=message):
        logitpack.load(checkpoint, **options)


def test_a_folder_without_a_tokenizer_works_on_ids(checkpoint):
    bare = tiny_checkpoint("llama", tokenizer=None)
    model = logitpack.load(bare)
    assert model.tokenizer is None
    assert model.generate([[]], max_new_tokens=2)[0].text is None
    with pytest.raises(logitpack.InputError, match="no tokenizer"):
        model.score([("a", "b")])
    assert logitpack.load(bare, tokenizer=checkpoint).score([("a", "b")])[0].logprob < 0


def test_a_closed_model_says_so(checkpoint):
    with logitpack.load(checkpoint) as model:
        model.logits([[5]])
    model.close()
    assert model.stats.forwards == 1
    with pytest.raises(logitpack.Error, match="closed"):
        model.logits([[5]])
