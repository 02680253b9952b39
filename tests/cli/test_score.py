import gzip
import math

import pytest

from logitpack.jobs.rows import Columns, Row
from logitpack.jobs.tasks.scoring import Scoring
from logitpack.text.tokenizer import Tokenizer
from tests.jobs.support import PAIRS, as_csv, as_jsonl, many_rows, run, save
from tests.support.models import BOS, reference_logprobs, tiny_checkpoint, tiny_tokenizer

encode = tiny_tokenizer().encode
AS_GIVEN = "--join", ""  # Some of the pairs have no space between their words.


@pytest.fixture
def score(tmp_path):
    def score(content, *flags, name="in.jsonl", model=None):
        return run(
            "score", model or tiny_checkpoint("llama"), save(tmp_path / name, content), *flags
        )

    return score


def reference(context, continuation):
    context_ids = encode(context) or [BOS]
    return reference_logprobs(tiny_checkpoint("llama"), context_ids, encode(continuation))


def test_each_row_gains_the_reference_score(score):
    for row, given in zip(score(PAIRS, *AS_GIVEN).rows, PAIRS, strict=True):
        expected = reference(given["context"], given["continuation"])
        assert row == given | {
            "score": {
                "logprob": pytest.approx(expected.sum(), abs=1e-3),
                "num_tokens": len(expected),
                "num_bytes": len(given["continuation"].encode()),
                "perplexity": pytest.approx(math.exp(-expected.mean()), rel=1e-3),
                "is_greedy": False,
                "truncated": False,
            }
        }


def test_a_table_and_a_pipe_give_the_same_output(score):
    expected = score(PAIRS, *AS_GIVEN).rows
    assert (
        score(as_csv(PAIRS, delimiter=";").encode("utf-16"), *AS_GIVEN, name="in.csv").rows
        == expected
    )
    for piped in (gzip.compress(as_jsonl(PAIRS).encode()), as_csv(PAIRS).encode()):
        assert run("score", tiny_checkpoint("llama"), "-", *AS_GIVEN, stdin=piped).rows == expected


def test_kinds_of_row_mix_and_keep_their_order(score):
    choices = [" on", " the mat and the dog ran in the rain", " x"]
    rows = [{"text": "the cat"}, {"context": "sat", "choices": choices}, {"text": ""}]
    text, question, empty = (row["score"] for row in score(rows).rows)
    assert text["logprob"] == pytest.approx(reference("", "the cat").sum(), abs=1e-3)
    assert (empty["logprob"], empty["num_tokens"], empty["perplexity"]) == (0, 0, None)

    expected = [reference("sat", choice).sum() for choice in choices]
    per_byte = [logprob / len(choice) for logprob, choice in zip(expected, choices, strict=True)]
    assert [each["logprob"] for each in question["choices"]] == pytest.approx(expected, abs=1e-3)
    assert question["best"] == expected.index(max(expected))
    assert question["best_per_byte"] == per_byte.index(max(per_byte)) != question["best"]
    assert question["logprob"] == question["choices"][question["best"]]["logprob"]


def test_empty_choice_cells_are_left_out_and_indices_still_name_columns(score):
    flags = [each for name in "ABC" for each in ("--choices-column", name)]
    table = "context,A,B,C\nsat, x y z, on,\nsat, x y z,, on\nsat,,,\n"
    rows = score(table, *flags, "--skip-invalid", name="in.csv").rows
    short, gapped, empty = (row["score"] for row in rows)
    on = pytest.approx(reference("sat", " on").sum(), abs=1e-3)
    assert (short["best"], len(short["choices"]), short["logprob"]) == (1, 2, on)
    assert (gapped["best"], gapped["choices"][1], gapped["choices"][2]["logprob"]) == (2, None, on)
    assert gapped["best_per_byte"] == 2 * short["best_per_byte"]
    assert empty == {"error": "line 4: every choice is empty"}


def test_choices_without_a_context_are_scored_from_the_start(score):
    [row] = score([{"choices": ["the cat", "cat the"]}]).rows
    expected = [reference("", choice).sum() for choice in row["choices"]]
    found = [each["logprob"] for each in row["score"]["choices"]]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("flag", ["--text-column", "--context-column", "--continuation-column"])
def test_a_repeated_column_flag_is_refused(score, flag):
    rows = [{"context": "a", "continuation": " b", "one": " the", "two": " the cat"}]
    outcome = score(rows, flag, "one", flag, "two")
    assert f"{flag} takes one column, and was given 'one', 'two'; run once" in outcome.error
    assert score(rows, flag, "two", flag, "two").rows == score(rows, flag, "two").rows


def test_a_flag_settles_what_doubtful_quotes_mean(tmp_path):
    path = tmp_path / "rows.tsv"
    path.write_text('id\ttext\n1\t"the\n2\tcat"\n')
    command = "score", tiny_checkpoint("llama"), path
    assert "quotes join lines" in run(*command).error
    assert [row["text"] for row in run(*command, "--no-quotes").rows] == ['"the', 'cat"']
    assert [row["text"] for row in run(*command, "--quotes").rows] == ["the\n2\tcat"]


def test_batches_are_sized_by_their_output():
    examples = [Columns().parse(Row("", {"text": "x" * 1000}))] * 800
    assert len(list(Scoring().batches(examples))) == 1
    sizes = [len(batch) for batch in Scoring(top_logprobs=20).batches(examples)]
    assert sum(sizes) == 800
    assert max(sizes) * 1000 * 40 <= Scoring.batch_size


def test_a_row_with_too_large_an_output_is_refused_before_the_model_loads(score, tmp_path):
    outcome = score([{"text": "x" * 20_000}], "--top-logprobs", 50_000, model=tmp_path)
    assert "line 1: --top-logprobs times" in outcome.error


def test_per_token_arrays(score):
    flags = ("--top-logprobs", 3, "--entropy", "--output-key", "llama")
    found = score(PAIRS[:1], *flags).rows[0]["llama"]
    assert (found["token_ids"], found["tokens"]) == (encode(" the mat"), ["Ġthe", "Ġmat"])
    expected = reference("the cat sat on", " the mat")
    assert found["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert [len(each) for each in found["top_ids"] + found["top_logprobs"]] == [3] * 4
    assert len(found["token_entropies"]) == 2


def test_ids_need_no_tokenizer(score):
    model = tiny_checkpoint("llama", tokenizer=None)
    found = score([{"context": [5, 6], "continuation": [0]}], "--tokens", model=model).rows[0]
    expected = reference_logprobs(model, [5, 6], [0])
    assert found["score"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert found["score"]["num_bytes"] is None


def test_the_summary_counts_shared_tokens_once(score):
    rows = [{"context": [5, 6, 7], "continuation": [each, 9]} for each in (10, 11)]
    notes = score(rows).notes
    assert "2 requests, 8 tokens asked, 5 computed;" in notes
    assert "tokens/s" in notes
    assert "torch back end" in notes


def test_truncation_is_reported_once_for_the_job(score, recwarn):
    rows = [{"context": "x" * 200, "continuation": " cat"}] * 3
    outcome = score(rows, "--batch-rows", 1)
    assert all(row["score"]["truncated"] for row in outcome.rows)
    assert outcome.notes.count("3 requests lost the start") == 1
    assert not [each for each in recwarn if each.category is UserWarning]


def test_a_bad_row_is_found_before_the_model_loads(score, tmp_path):
    outcome = score(as_jsonl(PAIRS) + "{oops\n", model=tmp_path)
    assert "in.jsonl: line 6: not valid JSON" in outcome.error
    assert outcome.out == ""


def test_bad_rows_are_reported_in_their_places(score):
    rows = many_rows(40)
    expected = [row["score"]["logprob"] for row in score(rows).rows]
    bad = {
        0: {"context": "a", "continuation": " x" * 200},
        7: {"context": "a", "choices": [[5], [999]]},
        8: {"text": [-1]},
        20: {"context": "a", "continuation": ""},
        39: {"context": [999], "continuation": "a"},
    }
    rows = [bad.get(index, row) for index, row in enumerate(rows)]
    outcome = score(rows, "--skip-invalid")
    assert "skipped 5 rows; line 1: " in outcome.notes
    for index, row in enumerate(outcome.rows):
        found = row.pop("score")
        assert row == rows[index]
        if index in bad:
            assert found["error"].startswith(f"line {index + 1}: ")
        else:
            assert found["logprob"] == pytest.approx(expected[index], abs=1e-4)


def test_a_huge_row_is_refused_or_cut_without_being_tokenised(score, monkeypatch):
    def counting(self, texts, real=Tokenizer._encode_batch):
        sizes.extend(map(len, texts))
        return real(self, texts)

    sizes, text = [], " the cat sat" * 250_000
    monkeypatch.setattr(Tokenizer, "_encode_batch", counting)
    for row in ({"continuation": text}, {"choices": [" a", text]}):
        error = score([{"context": "a", **row}]).error
        assert "line 1: " in error
        assert "max_length" in error
    (row,) = score([{"context": text, "continuation": " a"}]).rows
    assert row["score"]["truncated"]
    assert 1000 < sum(sizes) < 50_000


def test_a_clash_of_keys_is_refused_even_when_skipping(score):
    error = score([{"text": "a", "score": 5}], "--skip-invalid").error
    assert "line 1: the row already has 'score'" in error


def test_the_table_shows_text_as_it_is(score):
    rows = [{"context": "[bold]a\n", "choices": [" b\x1b[2J", " the"]}]
    header, _, first, second = score(rows, "--table").out.splitlines()
    assert header.split() == [
        "context",
        "scored",
        "text",
        "logprob",
        "tokens",
        "perplexity",
        "notes",
    ]
    assert first.split()[:2] == ["[bold]a\\n", "b\\x1b[2J"]
    assert second.split()[-1] == "best"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "out.zip"], "outputs are .jsonl"),
        (["-o", "no/such/out.jsonl"], "does not exist"),
        (["--resume"], "name it with -o"),
        (["--table", "--tokens"], "leave out"),
        (["--text-column", "body"], "expected the columns 'body'"),
        (["-o", "/dev/full"], "No space left on device"),
    ],
)
def test_mistaken_flags_get_one_line(score, flags, message):
    error = score(PAIRS, *AS_GIVEN, *flags).error
    assert message in error
    assert "\n" not in error


@pytest.mark.parametrize(
    "text", ["It cost 1,000 dollars.\nHe paid 2,000 for it.\n", "Alice:\tHello\nBob:\tHi\n"]
)
def test_piped_prose_with_regular_separators_is_a_document(text):
    [row] = run("score", tiny_checkpoint("llama"), "-", stdin=text.encode()).rows
    assert row["text"] == text


def test_a_named_column_says_that_a_txt_file_is_a_table(score):
    rows = score("id,body\n1,the cat\n", "--text-column", "body", name="in.txt").rows
    assert [row["body"] for row in rows] == ["the cat"]
