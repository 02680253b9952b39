import bz2
import gzip
import json
import lzma
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from logitpack import InputError
from logitpack.jobs import arrow
from logitpack.jobs.read import HEAD_SIZE, Dialect, OpenFile, decode, read_json, unpack
from logitpack.jobs.rows import MAX_ROW_SIZE, Columns
from tests.jobs.support import PAIRS, as_csv, as_jsonl

CSV, JSONL = as_csv(PAIRS), as_jsonl(PAIRS)
TSV = as_csv(PAIRS, delimiter="\t")
HALVES = JSONL.encode()[:99], JSONL.encode()[99:]
HEADER = "context,continuation\n"


def as_parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def as_arrow(rows, new=pa.ipc.new_stream):
    sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(rows)
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, max_chunksize=2)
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
    "big-endian.csv": "\ufeff".encode("utf-16-be") + CSV.encode("utf-16-be"),
    "clean.tsv": TSV,
    "excel.txt": TSV.encode("utf-16"),
    "clean.parquet": as_parquet(PAIRS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.CSV.GZ": gzip.compress(CSV.encode()),
    "packed.parquet.gz": gzip.compress(as_parquet(PAIRS)),
    "frames.jsonl.zst": b"".join(zstandard.compress(half) for half in HALVES),
    "skippable.jsonl.zst": b"P*M\x18\x01\0\0\0x" + zstandard.compress(JSONL.encode()),
    "streams.jsonl.xz": b"".join(lzma.compress(half) + b"\0" * 4 for half in HALVES),
    "streams.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "members.json.gz": b"".join(map(gzip.compress, HALVES)),
    "padded.jsonl.gz": gzip.compress(gzip.compress(JSONL.encode())) + b"\0" * 9,
    "arrays.json": json.dumps(PAIRS[:2]) + json.dumps(PAIRS[2:]),
    "file.arrow": as_arrow(PAIRS, pa.ipc.new_file),
    "streams.arrow": as_arrow(PAIRS[:2]) + as_arrow(PAIRS[2:]),
    "nameless-arrow": zstandard.compress(as_arrow(PAIRS)),
    "nameless-json": JSONL,
    "nameless-table": CSV,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(read, name):
    examples = read(name, FORMS[name])
    assert [example.fields for example in examples] == PAIRS
    assert [(example.context, *example.targets) for example in examples] == [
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
        assert [example.fields for example in read(name, content)] == rows


def test_line_breaks_converted_inside_cells_are_converted_back(read):
    with pytest.warns(UserWarning, match="line breaks in cells"):
        examples = read("rows.csv", CSV.replace("\n", "\r\n"))
    assert [example.fields for example in examples] == PAIRS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["Достопримечательности Петербурга", "สวัสดีครับ", "यह एक अच्छा दिन है"]
)
def test_unmarked_utf16_needs_its_encoding(read, text, encoding):
    with pytest.raises(InputError, match="pass its --encoding"):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding=encoding)[0].targets == (text,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["x$-7", "ÀÉÎÕÜàéîõü", "\x1b[31mred\x1b[0m", "да", "ok 🙂", "a"])
def test_short_and_odd_texts_are_not_taken_for_another_encoding(read, text, encoding):
    assert read("a.txt", text.encode(encoding))[0].targets == (text,)


@pytest.mark.parametrize("shift", range(3))
def test_a_character_cut_by_the_end_of_the_sample_does_not_rule_out_utf8(read, shift):
    text = "a stray \0" + "x" * shift + "東京は日本の首都です。" * (HEAD_SIZE // 30)
    assert read("a.txt", text)[0].targets == (text,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_one_damaged_character_costs_one_line(read, encoding):
    data = "the cat\na\ud83d b\nthe dog\n".encode(encoding, "surrogatepass")
    examples = read("a.txt", data, lines=True)
    assert [example.targets for example in examples] == [("the cat",), (), ("the dog",)]


def test_control_characters_as_separators_are_not_taken_for_utf16(read):
    examples = read("hive.csv", "n\x01text\n" + "1\x01a\n" * 9, delimiter="\x01")
    assert [each.targets for each in examples] == [("a",)] * 9


def test_rows_that_quotes_may_have_joined_are_refused(read):
    table = 'context\tcontinuation\n"Hello\t there\nhe is 6"\t tall\n'
    with pytest.raises(InputError, match=r"line 2: .*--no-quotes.* --quotes"):
        read("a.tsv", table)
    [joined] = read("a.tsv", table, quotes=True)
    assert joined.context == "Hello\t there\nhe is 6"
    assert [each.context for each in read("a.tsv", table, quotes=False)] == ['"Hello', 'he is 6"']


def test_flags_for_a_table_are_not_ignored(read):
    [example] = read("a.txt", "id;text\n1;hi\n", delimiter=";")
    assert example.targets == ("hi",)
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
    [example] = read("rows.csv", "CONTEXT ,Continuation\na, b\n")
    assert (example.context, example.targets) == ("a", (" b",))


def test_plain_text_is_one_document_or_one_a_line(read):
    text = " one \r\n\r\ntwo\r\n"
    assert [example.targets for example in read("a.txt", text)] == [(" one \n\ntwo\n",)]
    lines = read("a.txt", text, lines=True)
    assert [(each.place, *each.targets) for each in lines] == [
        ("line 1", " one "),
        ("line 3", "two"),
    ]


@pytest.mark.parametrize("cell", ['"["" a"", "" b""]"', "\"[' a', ' b']\""])
def test_choices_in_a_cell(read, cell):
    [example] = read("rows.csv", f"context,choices\nq,{cell}\n")
    assert (example.kind, example.targets) == ("choices", (" a", " b"))


def test_choices_in_columns_of_their_own(read):
    columns = Columns(context="question", choices=("A", "B"))
    [example] = read("rows.csv", "question,A,B\nq, a, b\n", columns)
    assert (example.context, example.targets) == ("q", (" a", " b"))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "id,good,bad\n1,a,b\n", Columns(choices=("good", "bad"))),
        ("a.jsonl", '{"id": 1, "choices": ["a", "b"]}', Columns()),
    ],
)
def test_choices_need_no_context(read, caplog, name, content, columns):
    with caplog.at_level("INFO", "logitpack"):
        [example] = read(name, content, columns)
    assert (example.kind, example.context, example.targets) == ("choices", "", ("a", "b"))
    assert "choices with no context" in caplog.text


@pytest.mark.parametrize("choices", [("A", "B"), ("options",)])
def test_named_choices_beside_a_question_are_not_scored_without_it(read, choices):
    table = "Question,A,B,options\nq, a, b,\"[' a', ' b']\"\n"
    with pytest.raises(InputError, match=r"line 2: .*--context-column 'Question'.* rename"):
        read("rows.csv", table, Columns(choices=choices))
    [example] = read("rows.csv", table, Columns(context="Question", choices=choices))
    assert (example.context, example.targets) == ("q", (" a", " b"))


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
    assert all(example.fault is None for example in sound)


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
        ("a.xlsx", b"PK\x03\x04...", "the workbook is damaged"),
        ("a.jsonl.zst", FORMS["frames.jsonl.zst"][:-3], "zstd data is cut short"),
        ("a.jsonl.bz2", FORMS["streams.jsonl.bz2"][:-3], "bz2 data is cut short"),
        ("a.jsonl.xz", FORMS["streams.jsonl.xz"][:-9], "xz data is cut short"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode()) + gzip.compress(b"{}"), "or damaged"),
        ("a.arrow", as_arrow(PAIRS)[:-30], "Arrow file is damaged or cut short"),
        ("a.arrow", as_arrow([{"text": "abcdefgh", "n": -1}])[:-8], "damaged or cut short"),
        ("a.arrow", b"", "damaged or cut short"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.parquet", as_parquet(PAIRS) * 3, "several Parquet files joined"),
        ("a.parquet", as_parquet(PAIRS[:1]) + as_parquet(PAIRS * 9), "files joined"),
        ("a.arrow", as_arrow(PAIRS, pa.ipc.new_file) * 2, "several Arrow files joined"),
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


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_row_of_gigabytes_is_refused_long_before_its_end(read, name, monkeypatch):
    """The data is damaged after 10 MB, and the limits are a hundredth of the real ones."""
    for module in ("read", "tables"):
        monkeypatch.setattr(f"logitpack.jobs.{module}.MAX_ROW_SIZE", MAX_ROW_SIZE // 100)
    monkeypatch.setattr("logitpack.jobs.read.MAX_SKIPPED_SIZE", MAX_ROW_SIZE // 5)
    start = {"a.jsonl": b'{"text": "', "a.json": b'[{"text": "'}.get(name, b"text\n")
    with pytest.raises(InputError, match="over the limit"):
        read(
            f"{name}.zst",
            zstandard.compress(start + b"a" * MAX_ROW_SIZE) + b"junk",
            format="text" if name == "a.txt" else None,
        )


@pytest.mark.parametrize("cell", ["a" * 5000, [0] * 5000])
@pytest.mark.parametrize("saved", [as_parquet, as_arrow])
def test_a_huge_row_of_arrow_never_becomes_python_objects(read, monkeypatch, saved, cell):
    monkeypatch.setattr(arrow, "MAX_SKIPPED_SIZE", 4000)
    monkeypatch.delattr(arrow, "to_fields")
    with pytest.raises(InputError, match="too large to skip"):
        read("nameless", saved([{"text": cell}]))


def test_arrays_are_read_as_the_json_module_reads_them_wherever_the_buffer_ends(read, monkeypatch):
    generator = random.Random(0)
    values = [float("inf"), 10**30, -1.5e-7, None, True, "\ud83d", 'a"]\\', [[], {}], "é" * 99]
    for size in range(1, 40):
        monkeypatch.setattr("logitpack.jobs.read.HEAD_SIZE", size + 4)
        rows = [{"text": "a", "value": generator.choice(values)} for _ in range(20)]
        examples = read("a.json", json.dumps(rows, indent=generator.choice([None, 1])))
        assert [example.fields for example in examples] == rows


def test_only_a_table_with_results_is_taken_for_an_output(read):
    [example] = read("a.csv", "text,num_tokens,job.error\n'-- said he,4,\n")
    assert example.targets == ("'-- said he",)


def test_an_empty_cell_of_text_does_not_hide_a_rows_other_columns(read):
    examples = read("a.csv", "text,prompt,completion\na,,\n,b, c\n")
    assert [(each.context, *each.targets) for each in examples] == [("", "a"), ("b", " c")]


def test_a_slow_pipe_gives_each_row_that_has_come():
    ours, theirs = os.pipe()
    row = as_jsonl([{"text": "a" * 1000}]).encode()
    with open(ours, "rb", 0) as pipe, open(theirs, "wb") as writer, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (writer.write(row * 70), writer.flush()))
        head, text = decode(unpack(pipe)[1], "utf-8")
        rows = read_json(OpenFile("jsonl", text, head, Columns(), Dialect(), print))
        assert len(list(islice(rows, 70))) == 70
