"""Telling a table from prose, and a header from a title."""

import pytest

from logitpack import InputError
from logitpack.jobs.rows import Columns
from tests.jobs.support import PAIRS, as_csv


@pytest.mark.parametrize("name", ["nameless", "a.txt"])
@pytest.mark.parametrize(
    "prose",
    [
        "A chapter\nText\nIt begins here.\n",
        "Text\nIt begins here.\nIt ends here.\n",
        "text\n\nOne paragraph.\n\nAnother.\n",
        "Notes\n\ntext\nmore\n",
        "Choices\nWe make them daily.\n",
        "reads images, text, and audio",
        "The model\nreads images, text, and audio\nand writes text.\n",
        "reads images, text, and audio\nquickly, well, and cheaply\n",
        "It takes\nimages,text,audio\nand nothing else.\nTry it.\n",
        "Results:\n\n| id | text |\n|---|---|\n| 1 | a |\n",
        "A row has\ncontext, continuation\nand an id.\n",
        "Menu\nFile\tText\tHelp\nClick one.\n",
    ],
)
def test_prose_that_holds_a_columns_name_is_a_document(read, name, prose):
    assert [example.targets for example in read(name, prose)] == [(prose,)]


@pytest.mark.parametrize(
    "table",
    ["text\na, b\nc\n", 'id,Text\n1,"a, b"\n2,c\n', "My export\n\nid;text\n1;a, b\n2;c\n"],
)
def test_a_piped_table_is_still_a_table(read, table):
    assert [example.targets for example in read("nameless", table)] == [("a, b",), ("c",)]


def test_a_heading_that_could_be_a_header_is_pointed_out(read, caplog):
    with caplog.at_level("INFO", "logitpack"):
        assert len(read("nameless", "Text\na\nb\n")) == 1
    assert "line 1 could be a header; pass --format csv" in caplog.text
    assert len(read("nameless", "Text\na\nb\n", format="csv")) == 2


@pytest.mark.parametrize("table", ["context, continuation\na, b\n", "id, text\n1, a\n"])
def test_a_piped_table_with_spaces_is_not_taken_for_prose(read, table):
    with pytest.raises(InputError, match="space after each separator"):
        read("nameless", table)


@pytest.mark.parametrize("title", ["Text,,", "Text", ",text,", "Text,3 March,", "Choices,,\n,,"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("piped", ";"), ("a.txt", "\t")])
def test_a_title_is_not_taken_for_the_header(read, title, name, delimiter):
    table = title.replace(",", delimiter) + "\n" + as_csv(PAIRS, delimiter=delimiter)
    assert [example.fields for example in read(name, table.encode("utf-16"))] == PAIRS


def test_a_title_above_a_table_of_texts(read):
    assert [each.fields for each in read("a.csv", "Text,\nid,text\n1,a\n")] == [
        {"id": "1", "text": "a"}
    ]


def test_a_legend_above_a_table_of_texts(read):
    assert [each.fields["id"] for each in read("a.csv", "Type,Text\n\nid,text\n1,a\n")] == ["1"]


def test_a_cell_that_holds_a_columns_name_is_not_taken_for_the_header(read):
    examples = read("a.csv", ",text\n0,a\n1,text\n2,b\n")
    assert [example.targets for example in examples] == [("a",), ("text",), ("b",)]


@pytest.mark.parametrize("title", ["Text", "Text,,"])
def test_what_may_be_a_title_above_unknown_columns_is_refused(read, title):
    table = f"{title}\nid,prompt,answer\n1,a,b\n"
    with pytest.raises(InputError, match=r"line 1: 'Text' may be .* --text-column.* --delimiter"):
        read("a.csv", table)
    assert [each.targets for each in read("a.csv", table, Columns(text="answer"))] == [("b",)]


@pytest.mark.parametrize(
    ("table", "delimiter", "texts"),
    [
        ("text\na|b\nc|d\n", None, ["a|b", "c|d"]),
        ("Text\na|b\nc|d\n", ",", ["a|b", "c|d"]),
        ("Text,\na,1\nc,2\n", ",", ["a", "c"]),
    ],
)
def test_an_exact_name_or_a_delimiter_settles_that_it_is_the_header(read, table, delimiter, texts):
    assert [each.targets[0] for each in read("a.csv", table, delimiter=delimiter)] == texts


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_piped_table_of_unknown_columns_is_not_scored_as_a_document(read, delimiter):
    table = "id,body\n1,a b\n2,c\n".replace(",", delimiter)
    with pytest.raises(InputError, match=r"found 'id', 'body'.*--text-column.*--format text"):
        read("nameless", table)
    assert [each.targets[0] for each in read("nameless", table, Columns(text="body"))] == [
        "a b",
        "c",
    ]
    assert [each.targets for each in read("nameless", table, format="text")] == [(table,)]


@pytest.mark.parametrize("table", ["text\na\n", "id,text\n1,a\n"])
def test_a_code_fence_around_a_table_is_not_a_row(read, table):
    assert [example.targets for example in read("a.csv", f"```csv\n{table}```\n")] == [("a",)]


def test_commas_in_a_table_of_one_column_are_text(read):
    table = 'text\r\nHallo, Welt\r\n1,5 Liter,\r\n"a; ""b"",\nc"\r\nsag,"ja\r\n'
    texts = ["Hallo, Welt", "1,5 Liter,", 'a; "b",\nc', 'sag,"ja']
    assert [example.fields["text"] for example in read("a.csv", table)] == texts
    assert "this row 2" in read("a.csv", "text\nHallo, Welt\n", delimiter=",")[0].fault


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_header_cell_may_hold_a_line_break(read, line_end):
    table = f'context,"row\nnumber",continuation{line_end}a,1,b{line_end}'
    [example] = read("a.csv", table)
    assert example.fields == {"context": "a", "row\nnumber": "1", "continuation": "b"}
    assert example.place == "line 3"
    [example] = read("a.csv", table, Columns(text="row number"))
    assert example.targets == ("1",)
