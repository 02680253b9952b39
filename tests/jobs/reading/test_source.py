import gzip
import json
import random
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logitpack import InputError
from logitpack.jobs.reading.streams import HEAD_SIZE
from logitpack.jobs.rows import MAX_ROW_SIZE, Columns
from tests.jobs.support import PAIRS, as_csv, as_jsonl

CSV, JSONL = as_csv(PAIRS), as_jsonl(PAIRS)
TSV = as_csv(PAIRS, delimiter="\t")
HEADER = "context,continuation\n"


def as_parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


FORMS = {
    "clean.jsonl": JSONL,
    "marked.jsonl": JSONL.encode("utf-8-sig"),
    "windows.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "spaced.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "lines.json": JSONL,
    "array.json": json.dumps(PAIRS),
    "indented.json": json.dumps(PAIRS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in PAIRS),
    "clean.csv": CSV,
    "excel.csv": as_csv(PAIRS, lineterminator="\r\n").encode("utf-8-sig"),
    "semicolons.csv": as_csv(PAIRS, delimiter=";"),
    "hinted.csv": "sep=;\n" + as_csv(PAIRS, delimiter=";"),
    "titled.csv": "Export of 3 March,,\n\n" + CSV + ",,\n\n",
    "unmarked.csv": CSV.encode("utf-16-be"),
    "clean.tsv": TSV,
    "excel.txt": TSV.encode("utf-16"),
    "clean.parquet": as_parquet(PAIRS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.CSV.GZ": gzip.compress(CSV.encode()),
    "packed.parquet.gz": gzip.compress(as_parquet(PAIRS)),
    "nameless-json": JSONL,
    "nameless-table": CSV,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(read, name):
    requests = read(name, FORMS[name])
    assert [request.fields for request in requests] == PAIRS
    assert [(request.context, *request.targets) for request in requests] == [
        (row["context"], row["continuation"]) for row in PAIRS
    ]


def test_random_cells_survive_each_writer(read):
    generator = random.Random(0)
    alphabet = [*"ab ,;\t\"'\\\n|é東\u2028", "007", "NA", "{", "]"]

    def cell():
        return "".join(generator.choices(alphabet, k=generator.randint(1, 300)))

    rows = [{"context": cell(), "continuation": cell()} for _ in range(500)]
    frame = pd.DataFrame(rows)
    for name, content in {
        "a.csv": frame.to_csv(index=False),
        "b.csv": frame.to_csv(index=False, sep=";", lineterminator="\r\n"),
        "c.json": frame.to_json(orient="records", indent=1),
        "d.jsonl": frame.to_json(orient="records", lines=True, force_ascii=False),
    }.items():
        assert [request.fields for request in read(name, content)] == rows


def test_line_breaks_converted_inside_cells_are_converted_back(read):
    with pytest.warns(UserWarning, match="line breaks in cells"):
        requests = read("rows.csv", CSV.replace("\n", "\r\n"))
    assert [request.fields for request in requests] == PAIRS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["Достопримечательности Петербурга", "สวัสดีครับ", "यह एक अच्छा दिन है"]
)
def test_unmarked_utf16_with_few_spaces_is_not_taken_for_utf8(read, text, encoding):
    [request] = read("a.txt", text.encode(encoding))
    assert request.targets == (text,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["x$-7", "ÀÉÎÕÜàéîõü", "\x1b[31mred\x1b[0m", "да", "ok 🙂", "a"])
def test_short_and_odd_texts_are_not_taken_for_another_encoding(read, text, encoding):
    assert read("a.txt", text.encode(encoding))[0].targets == (text,)


@pytest.mark.parametrize("shift", range(3))
def test_a_character_cut_by_the_end_of_the_sample_does_not_rule_out_utf8(read, shift):
    text = "a stray \0" + "x" * shift + "東京は日本の首都です。" * (HEAD_SIZE // 30)
    assert read("a.txt", text)[0].targets == (text,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_one_damaged_character_costs_one_line(read, encoding):
    data = "the cat\na\ud83d b\nthe dog\n".encode(encoding, "surrogatepass")
    requests = read("a.txt", data, lines=True)
    assert [request.targets for request in requests] == [("the cat",), (), ("the dog",)]


def test_control_characters_as_separators_are_not_taken_for_utf16(read):
    requests = read("hive.csv", "n\x01text\n" + "1\x01a\n" * 9, delimiter="\x01")
    assert [each.targets for each in requests] == [("a",)] * 9


def test_rows_that_quotes_may_have_joined_are_refused(read):
    table = 'context\tcontinuation\n"Hello\t there\nhe is 6"\t tall\n'
    with pytest.raises(InputError, match=r"line 2: .*--no-quotes.* --quotes"):
        read("a.tsv", table)
    [joined] = read("a.tsv", table, quotes=True)
    assert joined.context == "Hello\t there\nhe is 6"
    assert [each.context for each in read("a.tsv", table, quotes=False)] == ['"Hello', 'he is 6"']


def test_flags_for_a_table_are_not_ignored(read):
    [request] = read("a.txt", "id;text\n1;hi\n", delimiter=";")
    assert request.targets == ("hi",)
    with pytest.raises(InputError, match="expected the columns 'bdy', but found 'id', 'body'"):
        read("nameless", "id,body\n1,hi\n", Columns(text="bdy"))


@pytest.mark.parametrize(
    ("content", "format", "rows"),
    [(JSONL, "json", PAIRS), (CSV, "csv", PAIRS), ("text\na\n", "csv", [{"text": "a"}])],
    ids=["json", "csv", "one column"],
)
def test_rows_under_the_name_of_a_document_are_refused(read, content, format, rows):
    with pytest.raises(InputError, match=f"--format {format} to score each row, or --format text"):
        read("a.txt", content)
    assert [each.fields for each in read("a.txt", content, format=format)] == rows
    assert [each.targets for each in read("a.txt", content, format="text")] == [(content,)]


def test_markdown_that_shows_a_table_is_a_document(read):
    text = "| context | continuation |\n|---|---|\n| a | b |\n"
    assert [each.targets for each in read("a.md", text)] == [(text,)]


def test_header_case_and_padding_do_not_matter(read):
    [request] = read("rows.csv", "CONTEXT ,Continuation\na, b\n")
    assert (request.context, request.targets) == ("a", (" b",))


def test_plain_text_is_one_document_or_one_a_line(read):
    text = " one \r\n\r\ntwo\r\n"
    assert [request.targets for request in read("a.txt", text)] == [(" one \n\ntwo\n",)]
    lines = read("a.txt", text, lines=True)
    assert [(each.place, *each.targets) for each in lines] == [
        ("line 1", " one "),
        ("line 3", "two"),
    ]


@pytest.mark.parametrize("cell", ['"["" a"", "" b""]"', "\"[' a', ' b']\""])
def test_choices_in_a_cell(read, cell):
    [request] = read("rows.csv", f"context,choices\nq,{cell}\n")
    assert (request.kind, request.targets) == ("choices", (" a", " b"))


def test_choices_in_columns_of_their_own(read):
    columns = Columns(context="question", choices=("A", "B"))
    [request] = read("rows.csv", "question,A,B\nq, a, b\n", columns)
    assert (request.context, request.targets) == ("q", (" a", " b"))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "id,good,bad\n1,a,b\n", Columns(choices=("good", "bad"))),
        ("a.jsonl", '{"id": 1, "choices": ["a", "b"]}', Columns()),
    ],
)
def test_choices_need_no_context(read, caplog, name, content, columns):
    with caplog.at_level("INFO", "logitpack"):
        [request] = read(name, content, columns)
    assert (request.kind, request.context, request.targets) == ("choices", "", ("a", "b"))
    assert "choices with no context" in caplog.text


@pytest.mark.parametrize("choices", [("A", "B"), ("options",)])
def test_named_choices_beside_a_question_are_not_scored_without_it(read, choices):
    table = "Question,A,B,options\nq, a, b,\"[' a', ' b']\"\n"
    with pytest.raises(InputError, match=r"line 2: .*--context-column 'Question'.* rename"):
        read("rows.csv", table, Columns(choices=choices))
    [request] = read("rows.csv", table, Columns(context="Question", choices=choices))
    assert (request.context, request.targets) == ("q", (" a", " b"))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b",}\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"question": "a", "choices": ["b"]}', "line 1: .*--context-column"),
        ("a.jsonl", '{"text": 7}\n', "line 1: 'text' must hold text"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1: the key 'text' is given twice"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: 'text' holds half a character"),
        ("a.jsonl", '{"prompt": "a"}\n', "line 1: expected the columns .* found 'prompt'"),
        ("a.jsonl", '{"context": "a", "text": "b"}\n', "line 1: the row has a context and 'text'"),
        ("a.jsonl", '{"context": "a", "choices": []}\n', "line 1: 'choices' must hold a list"),
        ("a.csv", HEADER + '"a\nb",c\nd,e,f\n', "line 4: the header has 2 cells and this row 3"),
        ("a.csv", HEADER + "a,b\n```\n", "line 3: '```' is one cell"),
        ("a.csv", HEADER + "a,\n", "line 2: 'continuation' is empty"),
        ("a.csv", HEADER + "a,b\n" + HEADER, "line 3: the row repeats the header"),
        ("a.csv", HEADER + '"a" b,c\n', "line 2: a quote is out of place"),
        ("a.csv", (HEADER + "a,b\na,café\n").encode("cp1252"), "line 3: .*--encoding"),
        ("a.csv", "context,choices\nq,['a' 'b']\n", "line 2: 'choices' must hold a list"),
    ],
)
def test_a_bad_row_is_named_and_spares_the_others(read, name, content, complaint):
    *sound, bad = read(name, content)
    assert re.match(complaint, bad.complaint)
    assert all(request.fault is None for request in sound)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\na,b\n", "line 1: expected .* found 'prompt', 'answer'"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are called 'text'"),
        ("a.csv", "context, continuation\na, b\n", "line 1: .*space after each separator"),
        ("a.csv", HEADER + 'a,b\n"a,b\nc,d\n', "line 3: a quote is left open"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .*the end of the file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cut short"),
        ("a.parquet", as_parquet(PAIRS)[:-9], "damaged or cut short"),
        ("a.txt", "the cat".encode("utf-32-le"), "full of zero bytes"),
        ("a.xlsx", b"PK\x03\x04...", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_file_in_doubt_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_rows_over_the_limit_are_refused(read):
    long = json.dumps({"text": "a" * (2 * MAX_ROW_SIZE + 9)})
    large, next_one = read("a.jsonl", long + '\n{"text": "b"}\n')
    assert large.complaint == "line 1: the row is over the limit of 10,000,000 characters"
    assert (next_one.place, next_one.targets) == ("line 2", ("b",))
    for name, content in {
        "a.json": f"[{long}]",
        "a.txt": long[1:],
        "a.csv": f"text\n{long}",
    }.items():
        with pytest.raises(InputError, match="over the limit"):
            read(name, content)
