"""Chats in files, with the columns beside them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs.support import as_csv, run, save
from tests.support.chats import TOOLS, assistant, call, system, template, user
from tests.support.models import tiny_checkpoint, tiny_tokenizer

CHAT = [user("Time?"), assistant("", call("now", {"tz": "UTC"}))]
OPTIONS = {"enable_thinking": False}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer, folder = tiny_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    tokenizer.chat_template = template("qwen3")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def score(tmp_path, tokenizer):
    def score(rows, *flags, name="in.jsonl", command="score"):
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
        else:
            save(tmp_path / name, rows)
        model = tiny_checkpoint("llama", max_position_embeddings=1024)
        return run(command, model, tmp_path / name, "--tokenizer", tokenizer, *flags)

    return score


def test_a_rows_system_tools_and_options_are_in_its_chat(score):
    beside = {"system": "Be brief.", "tools": TOOLS, "chat_template_kwargs": OPTIONS}
    inside = beside | {"messages": [system("Be brief."), *CHAT], "system": None}
    rows = [
        {"messages": CHAT} | beside,
        inside,
        {"context": CHAT[:1], "continuation": CHAT[1:]} | beside,
    ]
    rows += [{"messages": CHAT} | beside | {name: None} for name in beside]
    first, *others = (row["score"]["logprob"] for row in score(rows).rows)
    assert [each == pytest.approx(first, abs=1e-3) for each in others] == [1, 1, 0, 0, 0]

    cells = {"Messages": json.dumps(CHAT), "System": "Be brief.", "TOOLS": repr(TOOLS)}
    flag = "--chat-template-kwargs", json.dumps(OPTIONS)
    [row] = score(as_csv([cells]), *flag, name="in.csv").rows
    assert row["score"]["logprob"] == pytest.approx(first, abs=1e-3)
    [row] = score(rows[:1], "--chat-template-kwargs", '{"enable_thinking": true}').rows
    assert row["score"]["logprob"] == pytest.approx(first, abs=1e-3)


def test_parquet_gives_what_json_lines_do_or_names_its_nulls(score):
    def rows(spell):
        calls = [call("f", spell({"x": 1})), call("g", spell({"y": 2}))]
        return [{"messages": [user("Go."), assistant("", each)]} for each in calls]

    expected = [row["score"] for row in score(rows(dict)).rows]
    assert [row["score"] for row in score(rows(json.dumps), name="a.parquet").rows] == expected
    error = score(rows(dict), name="b.parquet").error
    assert "row 1: the arguments of 'f' have null for 'y'" in error


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"messages": [user("a"), {"role": "Assistant", "content": "b"}]}, [], "unknown role"),
        ({"messages": CHAT, "system_prompt": "a"}, [], "rename that column to 'system'"),
        ({"messages": CHAT, "tools": "now"}, [], "valid JSON"),
        ({"prompt": "a", "system": "Be brief."}, ["--labels", "x,y"], "'system' would be ignored"),
        ({"messages": CHAT}, ["--chat-template-kwargs", "{a: 1}"], "valid JSON"),
    ],
)
def test_what_would_be_ignored_is_refused(score, row, flags, message):
    assert message in score([row], *flags).error
