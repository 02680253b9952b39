import datetime
import io

import openpyxl
import pandas as pd
import pytest

from logitpack import InputError
from logitpack.jobs import tables
from tests.jobs.support import PAIRS

TABLE = [list(PAIRS[0]), *(list(row.values()) for row in PAIRS)]


def workbook(formats=(), hidden=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    for cell, format in formats:
        sheet[cell].number_format = format
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    "title", [[], [["Text"]], [["text", "the sentence"]], [["Export", "3 March"], [], [None]]]
)
def test_a_title_blank_rows_and_other_sheets_change_nothing(read, title):
    rows = [*title, *TABLE[:3], [], *TABLE[3:], [None, " "]]
    content = workbook(hidden=["old"], notes=[["Read me"]], old=TABLE, data=rows)
    found = [(each.context, *each.targets) for each in read("a.xlsx", content)]
    assert found == [(row["context"], row["continuation"]) for row in PAIRS]


def test_of_two_sheets_with_rows_one_must_be_named(read):
    content = workbook(train=TABLE, test=TABLE[:2])
    with pytest.raises(InputError, match=r"\['train', 'test'\] all hold rows.*--sheet"):
        read("a.xlsx", content)
    assert len(read("a.xlsx", content, sheet="test")) == 1
    with pytest.raises(InputError, match="has no sheet 'dev'"):
        read("a.xlsx", content, sheet="dev")


def test_a_cell_is_scored_only_if_its_spelling_is_known(read):
    cells = [1990, 2.5, True, "a_x000D_\nb", 0.5, datetime.date(2020, 1, 2), "=1+1", "#N/A"]
    content = workbook([("A6", "0%")], data=[["text"], *([cell] for cell in cells)])
    examples = read("a.xlsx", content)
    assert [each.targets for each in examples[:4]] == [("1990",), ("2.5",), ("TRUE",), ("a\r\nb",)]
    assert [each.fields["text"] for each in examples[:3]] == cells[:3]
    assert all(each.fault.endswith("as text") for each in examples[4:])
    assert examples[4].complaint.startswith("row 6: 'text' holds 0.5")


def test_what_pandas_merges_is_in_each_row_and_its_formulas_are_refused(read):
    rows = {"context": ["a", "a", "b", "b"], "continuation": [" c", " d", " c", "=="], "n": 1}
    file = io.BytesIO()
    pd.DataFrame(rows).set_index(["context", "continuation"]).to_excel(file, engine="xlsxwriter")
    *sound, formula = read("a.xlsx", file.getvalue())
    assert [(each.context, *each.targets) for each in sound] == [
        ("a", " c"),
        ("a", " d"),
        ("b", " c"),
    ]
    assert "is a formula" in formula.fault


def test_joined_or_huge_workbooks_are_refused(read, monkeypatch):
    with pytest.raises(InputError, match="several workbooks joined"):
        read("a.xlsx", workbook(data=TABLE) * 2)
    monkeypatch.setattr(tables, "_MAX_WORKBOOK_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to over 1 MiB"):
        read("a.xlsx", workbook(data=[["text"], *([f"{n}" * 15_000] for n in range(10, 60))]))
