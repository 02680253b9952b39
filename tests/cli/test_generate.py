import pytest
import torch

import logitpack
from logitpack.cli import model_commands
from logitpack.text.tokenizer import Tokenizer
from tests.jobs.support import run
from tests.support.models import (
    reference_logprobs,
    reference_model,
    tiny_checkpoint,
    tiny_tokenizer,
)

TOKENIZER = tiny_tokenizer()


def generate(prompt, *flags, **options):
    return run(
        "generate", tiny_checkpoint("llama"), prompt, "--max-new-tokens", 6, *flags, **options
    )


def greedy(prompt):
    ids = torch.tensor([TOKENIZER.encode(prompt)])
    model = reference_model(tiny_checkpoint("llama"))
    return model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()


def test_only_the_new_text_is_printed():
    outcome = generate("the cat ")
    assert outcome.out == TOKENIZER.decode(greedy("the cat ")) + "\n"
    assert "1 request," in outcome.notes


def test_json_holds_the_models_own_logprobs():
    [found] = generate("-", "--json", stdin="the cat\r\n".encode("utf-16")).rows
    assert found["context_ids"] == TOKENIZER.encode("the cat\n")
    assert (found["token_ids"], found["finish_reason"]) == (greedy("the cat\n"), "length")
    expected = reference_logprobs(
        tiny_checkpoint("llama"), found["context_ids"], found["token_ids"]
    )
    assert found["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_seed_repeats_samples_that_differ_from_each_other():
    flags = ("--json", "--temperature", 1, "--top-k", 50, "--top-p", 0.9, "-n", 3, "--seed", 0)
    samples = generate("the cat", *flags).rows
    assert samples == generate("the cat", *flags).rows
    assert len({tuple(sample["token_ids"]) for sample in samples}) == 3


def test_many_samples_are_drawn_in_batches_that_differ(monkeypatch):
    def record(self, prompts, **options):
        sizes.append(options["n"])
        return draw(self, prompts, **options)

    sizes, draw = [], logitpack.Model.generate
    monkeypatch.setattr(logitpack.Model, "generate", record)
    monkeypatch.setattr(model_commands, "_BATCH_NUMBERS", 60)
    flags = ("--json", "--temperature", 1, "-n", 7, "--seed", 0)
    samples = generate("the cat", *flags).rows
    assert sizes == [3, 3, 1]
    assert len({tuple(sample["token_ids"]) for sample in samples}) == 7
    assert samples == generate("the cat", *flags).rows


@pytest.mark.parametrize("n", [0, 1_000_001, 1_000_000_000])
def test_an_absurd_number_of_samples_is_refused_before_the_model_loads(tmp_path, n):
    assert "-n takes 1 to 1,000,000 samples" in run("generate", tmp_path, "a", "-n", n).error


def test_it_ends_at_a_stop_string_or_token():
    ids = greedy("the cat ")
    text = TOKENIZER.decode(ids)
    stop = next(each for each in text[1:] if each.isascii())
    assert generate("the cat ", "--stop", "never", "--stop", stop).out == text.split(stop)[0] + "\n"
    [found] = generate("the cat ", "--json", "--eos-token-id", ids[0]).rows
    assert (found["token_ids"], found["finish_reason"]) == (ids[:1], "stop")


def test_chat_uses_the_template():
    [found] = generate("hello", "--chat", "--json").rows
    assert TOKENIZER.decode(found["context_ids"]) == "user: hello\nassistant:"


def test_impossible_requests_get_one_line():
    assert "max_new_tokens" in generate("the cat", "--max-new-tokens", 500).error
    assert "must be UTF-8" in generate("-", stdin=b"caf\xe9").error


@pytest.mark.filterwarnings("ignore:.*lost the start")
@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_only_the_end_of_a_huge_prompt_is_tokenised(monkeypatch, flags):
    def counting(self, texts, real=Tokenizer._encode_batch):
        sizes.extend(map(len, texts))
        return real(self, texts)

    sizes = []
    monkeypatch.setattr(Tokenizer, "_encode_batch", counting)
    outcome = generate("the cat " * 400_000, "--json", *flags)
    assert "never cut" in outcome.error if flags else outcome.rows[0]["truncated"]
    assert 1000 < sum(sizes) < 20_000
