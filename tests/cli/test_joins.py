"""What goes between a context and what follows it."""

import math

import pytest

from tests.jobs.support import as_jsonl, run, save
from tests.support.models import reference_logprobs, tiny_checkpoint, tiny_tokenizer

encode = tiny_tokenizer().encode
SPACED = {"context": "the cat", "continuation": " sat"}


@pytest.fixture
def score(tmp_path):
    def score(rows, *flags, command="score", family="llama"):
        return run(command, tiny_checkpoint(family), save(tmp_path / "in.jsonl", rows), *flags)

    return score


def reference(context, continuation):
    logprobs = reference_logprobs(tiny_checkpoint("llama"), encode(context), encode(continuation))
    return pytest.approx(logprobs.sum(), abs=1e-3)


@pytest.mark.parametrize(
    "row",
    [
        {"context": "Amanda", "continuation": "was"},
        {"context": "Answer:", "choices": [" yes", "no"]},
        {"context": "**Answer:**", "continuation": "yes"},
        {"context": 'He said "hi"', "continuation": "and left"},
        {"context": "The price is", "continuation": "$5"},
        {"context": "2 + 2 =", "continuation": "4"},
        {"context": "It was", "continuation": "1990"},
        {"context": "그는", "continuation": "갔다"},
        {"context": "वह जाता", "continuation": "है"},
    ],
)
def test_glued_words_are_refused_before_anything_is_written(score, tmp_path, row):
    output = tmp_path / "out.jsonl"
    error = score([SPACED, row], "-o", output, "--skip-invalid", "--batch-rows", 1).error
    assert "line 2" in error
    assert "--join" in error
    assert not output.exists()


def test_so_they_are_in_a_pipe_and_by_the_other_commands(score, tmp_path):
    rows, model = [SPACED | {"continuation": "sat"}], tiny_checkpoint("llama")
    assert "--join" in run("score", model, "-", stdin=as_jsonl(rows).encode()).error
    assert "--join" in score(rows, command="perplexity").error
    assert "--join" in run("compare", model, model, tmp_path / "in.jsonl").error


def test_other_joins_need_no_flag(score):
    pairs = [("他去了", "商店"), ("the cat", ", then"), ("f(", "x)"), ("a\n", "b"), ("", "the")]
    assert len(score([{"context": a, "continuation": b} for a, b in pairs]).rows) == 5
    assert score([SPACED | {"continuation": "sat"}], family="t5").error is None


def test_a_join_gives_the_scores_of_the_clean_file(score):
    rows = [SPACED | {"continuation": "sat"}, SPACED, {"context": "the cat ", "choices": ["sat"]}]
    for row in score(rows, "--join", " ").rows:
        assert row["score"]["logprob"] == reference("the cat", " sat")
    [row] = score(rows[:1], "--join", "\nIt: ").rows
    assert row["score"]["logprob"] == reference("the cat\nIt:", " sat")
    outcome = score([{"context": "hello w", "continuation": "x"}] * 3, "--join", "")
    assert outcome.rows[0]["score"]["logprob"] == reference("hello w", "x")
    assert "warning" not in outcome.notes


def test_a_join_is_applied_or_refused_whatever_the_context(score):
    ids = {"context": encode("the cat"), "continuation": "sat"}
    assert score([ids], "--join", " ").rows[0]["score"]["logprob"] == reference("the cat", " sat")
    for context in (ids["context"], [{"role": "user", "content": "a"}]):
        for flags in ([], ["--labels", "x,y"]):
            error = score([ids | {"context": context}], "--join", " Is: ", *flags).error
            assert "cannot be added to a chat or to ids" in error
    flags = "--join", " Is:"
    [labelled] = score([{"prompt": "a"}], "--labels", "x,y", *flags, family="t5").rows
    [plain] = score([{"context": "a Is:", "choices": ["x", "y"]}], family="t5").rows
    assert labelled["score"]["choices"] == plain["score"]["choices"]


def test_labels_are_spaced_alike_and_give_their_mass(score):
    labels = ["-1", "0", "+1"]
    [row] = score([{"prompt": "Score:"}], f"--labels={','.join(labels)}").rows
    found = row["score"]
    assert [each["logprob"] for each in found["choices"]] == [
        reference("Score:", f" {label}") for label in labels
    ]
    shares = [math.exp(each["logprob"]) for each in found["choices"]]
    assert found["label_mass"] == pytest.approx(sum(shares))
    assert list(found["probabilities"].values()) == pytest.approx([s / sum(shares) for s in shares])
    assert found["label"] == labels[found["best"]] == labels[shares.index(max(shares))]


def test_a_prompt_that_is_too_long_for_its_labels_is_a_bad_row(score):
    rows = [{"prompt": "a"}, {"prompt": "x" * 200}, {"prompt": "b"}]
    scores = [row["score"] for row in score(rows, "--labels", "x,y", "--skip-invalid").rows]
    assert ["label" in each for each in scores] == [True, False, True]
    assert "never cut" in scores[1]["error"]
    assert "best" in score(rows[:1], "--labels", "x,y", "--table").out
