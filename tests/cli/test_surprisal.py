"""`logitpack surprisal` on texts, on regions, and on tables with a word on each row."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logitpack.jobs.tasks.surprisal import WordSurprisals
from tests.api.test_surprisal import minicons_words
from tests.jobs.support import as_csv, as_jsonl, run, save
from tests.support.models import BOS, reference_logprobs, tiny_checkpoint, tiny_tokenizer

TEXTS = {("1", "a"): "the cat, then, sat", ("1", "b"): "dogs bark", ("2", "a"): "in the rain"}
ROWS = [
    {"item": item, "part": part, "position": str(position), "word": word}
    for (item, part), text in TEXTS.items()
    for position, word in enumerate(text.split())
]
FLAGS = ("--word-column", "word", "--group-columns", "item,part")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def surprisal(content, *flags, name="in.jsonl"):
    return run("surprisal", tiny_checkpoint("llama"), save(Path(name), content), *flags)


def table(outcome):
    assert outcome.error is None
    return list(csv.DictReader(io.StringIO(outcome.out, newline="")))


def values(rows):
    return [float(row["surprisal"]) if row["surprisal"] else None for row in rows]


def minicons(*texts, bow_correction=False):
    name, tokenizer = tiny_checkpoint("llama"), tiny_tokenizer()
    return [x for text in texts for x in minicons_words(name, tokenizer, text, bow_correction)]


@pytest.mark.parametrize("corrected", [False, True])
def test_each_row_gains_the_surprisal_of_its_word(corrected):
    flags = ["--bow-correction"] if corrected else ["--batch-rows", "1"]
    rows = table(surprisal(as_csv(ROWS), *FLAGS, *flags, name="in.csv"))
    assert list(rows[0]) == [*ROWS[0], "surprisal", "num_tokens"]
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
    expected = minicons(*TEXTS.values(), bow_correction=corrected)
    assert values(rows) == pytest.approx(expected, abs=1e-3)


def test_without_groups_the_file_is_one_text():
    content = "Word\nthe\ncat\n,\nthen,\ntext\n"
    rows = table(surprisal(content, "--word-column", "word", "--bits", name="in.csv"))
    the, cat, comma, *others = np.array(values(rows)) * np.log(2)
    assert [the, cat + comma, *others] == pytest.approx(minicons("the cat, then, text"), abs=1e-3)


def test_whole_numbers_are_words_and_an_empty_cell_is_none():
    cells = [(1, "in"), (1.0, 1990), ("1", ""), (1, " rain ")]
    rows = table(surprisal([{"g": g, "w": w} for g, w in cells], *FLAGS[:1], "w", FLAGS[2], "g"))
    first, second, third = minicons("in 1990 rain")
    assert values(rows) == pytest.approx([first, second, 0, third], abs=1e-3)


def test_parquet_keeps_its_rows_and_types():
    pq.write_table(pa.table({"word": [7, 42], "rt": [0.5, None]}), "in.parquet")
    flags = "--word-column", "word", "-o", "out.parquet"
    assert run("surprisal", tiny_checkpoint("llama"), "in.parquet", *flags).error is None
    found = pq.read_table("out.parquet").to_pydict()
    assert (found["word"], found["rt"]) == ([7, 42], [0.5, None])
    assert values(found["surprisal"]) == pytest.approx(minicons("7 42"), abs=1e-3)


def changed(index, **cells):
    return [row | cells if at == index else row for at, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (changed(1, word=None), FLAGS, "line 2: 'word' is null"),
        (changed(1, word=3.5), FLAGS, "3.5, which does not say how the word was spelled"),
        (changed(1, word=True), FLAGS, "write it as text"),
        (changed(1, word="a\nb"), FLAGS, "--no-quotes"),
        (changed(1, item="", part=None), FLAGS, "line 2: the cells of --group-columns are empty"),
        (
            [*ROWS, ROWS[0]],
            (*FLAGS, "--skip-invalid"),
            "line 10: the group '1', 'a' already ended at line 4; sort",
        ),
        (ROWS, (*FLAGS[:3], "story"), "expected the columns 'word', 'story', but found 'item'"),
        (ROWS, (*FLAGS[:3], "item,Word"), "different column names"),
        (ROWS, FLAGS[2:], "pass --word-column too"),
        (ROWS, (*FLAGS, "--text-column", "word"), "only one of"),
        (ROWS, ("--skip-invalid",), "pass --word-column"),
        ([{"text": "the cat", "word": "cat"}], (), "--output-key, or if each row is a word, pass"),
        (changed(0, surprisal=1), FLAGS, "already has 'surprisal'"),
    ],
)
def test_refusals_name_the_remedy(rows, flags, message):
    assert message in surprisal(rows, *flags).error


@pytest.mark.parametrize("name", ["in.csv", "stories.tok"])
def test_a_table_of_words_is_not_taken_for_a_document(name):
    assert "pass --word-column" in surprisal(as_csv(ROWS, delimiter="\t"), name=name).error


def test_a_skipped_word_takes_the_rest_of_its_text_with_it():
    rows = table(surprisal(changed(1, word=None), *FLAGS, "--skip-invalid"))
    expected = [*minicons("the"), None, None, None, *minicons("dogs bark", "in the rain")]
    assert values(rows) == pytest.approx(expected, abs=1e-3)
    assert rows[3]["error"].startswith("line 4: line 2 was skipped")


def test_an_unreadable_row_may_have_begun_the_next_text():
    content = as_jsonl(ROWS[:4]) + "{broken\n" + as_jsonl(ROWS[5:])
    rows = table(surprisal(content, *FLAGS, "--skip-invalid"))
    expected = [*minicons("the cat, then, sat"), None, None, *minicons("in the rain")]
    assert values(rows) == pytest.approx(expected, abs=1e-3)


def test_the_limit_on_a_row_holds_for_each_text(monkeypatch):
    monkeypatch.setattr("logitpack.jobs.rows.MAX_ROW_SIZE", 20)
    assert len(table(surprisal(ROWS, *FLAGS))) == len(ROWS)
    assert "line 5: the text is over 20 characters" in surprisal(ROWS, *FLAGS[:2]).error


def test_a_job_stops_between_texts_and_resumes_there(monkeypatch):
    call, texts = WordSurprisals.call, []

    def fail_once(task, model, examples, on_result):
        texts.extend(" ".join(each.targets[0]) for each in examples)
        if len(texts) == 2:
            raise KeyboardInterrupt
        return call(task, model, examples, on_result)

    monkeypatch.setattr(WordSurprisals, "call", fail_once)
    flags = *FLAGS, "-o", "out.jsonl", "--resume", "--batch-rows", "1"
    assert surprisal(ROWS, *flags).error is not None
    earlier = len(texts)
    assert surprisal(ROWS, *flags).error is None
    assert texts[earlier:] == ["dogs bark", "in the rain"]
    rows = [json.loads(line)["surprisal"] for line in Path("out.jsonl").read_text().splitlines()]
    assert values(rows) == pytest.approx(minicons(*TEXTS.values()), abs=1e-3)
    as_regions = "--region-columns", "word,item,part", *flags[4:]
    assert "cannot resume" in surprisal(ROWS, *as_regions).error


def test_a_pipe_that_ended_inside_a_text_resumes_with_its_context():
    arguments = "surprisal", tiny_checkpoint("llama"), "-", *FLAGS, "-o", "out.csv", "--resume"
    for rows in (ROWS[:2], ROWS):
        assert run(*arguments, stdin=as_jsonl(rows).encode()).error is None
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert values(rows) == pytest.approx(minicons(*TEXTS.values()), abs=1e-3)


def test_the_csv_holds_each_text_once_and_every_line_names_its_row():
    long = "the cat sat on the mat " * 100
    given = [
        {"item": "7", "Text": long, "translation": long.upper()},
        {"item": "8", "Text": "", "translation": ""},
        {"item": "7", "Text": " dogs  bark", "translation": "short"},
    ]
    outcome = surprisal(given)
    rows = table(outcome)
    assert len(outcome.out) < 15 * len(as_jsonl(given))
    assert [(row["input_row"], row["item"], row["word"]) for row in rows] == [
        (str(number), row["item"], word)
        for number, row in enumerate(given, start=1)
        for word in row["Text"].split() or [""]
    ]
    firsts = [row for row in rows if row["position"] in ("1", "")]
    assert [{name: row[name] for name in given[0]} for row in firsts] == given
    later = {(row["Text"], row["translation"]) for row in rows if row not in firsts}
    assert later == {("", ""), ("", "short")}


def test_regions_make_a_tidy_table():
    save(Path("in.csv"), "item,a,b,c\n007,the cat,,sat\n")
    encode = tiny_tokenizer().encode
    model = tiny_checkpoint("llama")
    rows = table(run("surprisal", model, "in.csv", "--region-columns", "a,b,c", "--bits"))
    assert list(rows[0]) == ["item", "a", "b", "c", "position", "word", "surprisal", "num_tokens"]
    found = [(row["item"], row["position"], row["word"]) for row in rows]
    assert found == [("007", "1", "the cat"), ("007", "2", ""), ("007", "3", "sat")]
    bits = reference_logprobs(model, [BOS], encode("the cat sat")) / -np.log(2)
    cut = len(encode("the cat"))
    expected = [bits[:cut].sum(), 0, bits[cut:].sum()]
    assert [float(row["surprisal"]) for row in rows] == pytest.approx(expected, abs=1e-3)
