import datetime
import decimal
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logitpack.jobs.writing import jsonl, parquet
from logitpack.jobs.writing.jsonl import encode_rows
from tests.jobs.support import PAIRS, run, save
from tests.support.models import tiny_checkpoint


@pytest.fixture
def score(tmp_path):
    def score(source, name, *flags):
        outcome = run("score", tiny_checkpoint("gpt2"), source, "-o", tmp_path / name, *flags)
        assert outcome.error is None
        return tmp_path / name

    return score


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def test_lines_are_strict_json_whatever_a_row_holds():
    row = {"a": [float("nan"), 1.5], "b": "x\u2028y\x85\ud83d", "c": b"\xff", "d": 10**30}
    [line] = encode_rows([row]).decode().splitlines()
    assert json.loads(line) == row | {"a": [None, 1.5], "c": "/w=="}


def test_every_output_format_holds_the_same_rows(score, tmp_path):
    rows = [*PAIRS, {"context": "a", "choices": [" b", " c"]}, {"text": ""}, {"text": None}]
    source = save(tmp_path / "in.jsonl", rows)
    flags = ("--skip-invalid", "--top-logprobs", 2, "--entropy", "--batch-rows", 3, "--join", "")
    lines = score(source, "out.jsonl", *flags).read_bytes()
    assert gzip.decompress(score(source, "out.jsonl.gz", *flags).read_bytes()) == lines
    table = pq.read_table(score(source, "out.parquet", *flags))
    assert without_nulls(table.to_pylist()) == without_nulls([*map(json.loads, lines.splitlines())])
    assert not (tmp_path / "out.parquet.partial").exists()


def test_parquet_columns_keep_their_types(score, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", "b"]).dictionary_encode(),
            "when": pa.array([1, None], pa.timestamp("ns", "UTC")),
            "days": [[datetime.date(2020, 1, 2)], []],
            "price": [decimal.Decimal("1.10"), None],
            "blob": [b"\xff", b""],
            "ratio": pa.array([float("inf"), 0.5], pa.float32()),
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    written = pq.read_table(score(tmp_path / "in.parquet", "out.parquet"))
    assert written.drop_columns("score").equals(pq.read_table(tmp_path / "in.parquet"))
    first = json.loads(score(tmp_path / "in.parquet", "out.jsonl").read_text().splitlines()[0])
    assert first["when"] == "1970-01-01 00:00:00.000000001Z"
    assert (first["days"], first["price"], first["ratio"]) == (["2020-01-02"], "1.10", None)


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_parquet_types_cover_the_whole_file(score, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", chunk_bytes)
    rows = [
        {"text": "a", "number": 1, "meta": {"x": 1}, "mixed": 7, "huge": 2**60 + 1, "empty": {}},
        {"text": "b", "number": 0.5, "meta": {"y": "z"}, "mixed": "7", "huge": 0.5, "late": True},
    ]
    with pytest.warns(UserWarning, match="as JSON text"):
        written = pq.read_table(score(save(tmp_path / "in.jsonl", rows), "out.parquet"))
    assert written.drop_columns("score").to_pydict() == {
        "text": ["a", "b"],
        "number": [1.0, 0.5],
        "meta": [{"x": 1, "y": None}, {"x": None, "y": "z"}],
        "mixed": ["7", '"7"'],
        "huge": [str(2**60 + 1), "0.5"],
        "empty": ["{}", None],
        "late": [None, True],
    }


def test_no_rows_make_an_empty_table(score, tmp_path):
    table = pq.read_table(score(save(tmp_path / "in.jsonl", ""), "out.parquet"))
    assert (table.num_rows, table.column_names) == (0, ["score"])


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_true_among_numbers_is_not_stored_as_a_number(score, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", chunk_bytes)
    columns = {
        "plain": [1.5, True],
        "list": [[1.5, True], []],
        "lists": [[1.5], [False]],
        "object": [{"a": 1.5}, {"a": True}],
        "deep": [{"a": [{"b": 1}, {"b": 0.5}]}, {"a": [{"b": True}]}],
    }
    rows = [{"text": "a"} | {name: columns[name][row] for name in columns} for row in (0, 1)]
    with pytest.warns(UserWarning, match="as JSON text"):
        written = pq.read_table(score(save(tmp_path / "in.jsonl", rows), "out.parquet"))
    for name, values in columns.items():
        assert written[name].to_pylist() == list(map(json.dumps, values))


def test_a_long_row_is_written_in_pieces_that_make_the_same_line(score, tmp_path, monkeypatch):
    rows = [{"text": "the café 東京" * 9, "a": {}}, {"context": "a", "choices": [" b c", " d"]}]
    source, flags = save(tmp_path / "in.jsonl", rows), ("--top-logprobs", 3, "--entropy")
    whole = score(source, "whole.jsonl", *flags).read_bytes()
    monkeypatch.setattr(jsonl, "_PIECE", 7)
    assert score(source, "pieces.jsonl", *flags).read_bytes() == whole
