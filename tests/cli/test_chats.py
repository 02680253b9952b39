"""Chats in files, with the columns beside them."""

import json

import numpy as np
import pandas as pd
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


ASKED, REPLY = user("Add.\n1 and 2"), assistant("3")
TURNS = [system("Be brief."), user("Hi."), assistant("Hello."), ASKED, REPLY]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[each["role"]], "value": each["content"]} for each in TURNS]
PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in TURNS]
ALPACA = {"instruction": "Add.", "input": "1 and 2", "output": "3"}
USE_OF_TOOLS = [*CHAT, {"role": "tool", "content": "noon"}, assistant("Noon.")]
SHAREGPT_TOOLS = [
    {"from": "Human", "value": "Time?"},
    {"from": "function_call", "value": json.dumps({"name": "now", "arguments": {"tz": "UTC"}})},
    {"from": "observation", "value": "noon"},
    {"from": "gpt", "value": "Noon."},
]
# Each layout, and the plain row that it stands for.
LAYOUTS = [
    ({"conversations": SHAREGPT}, {"messages": TURNS}),
    ({"conversations": SHAREGPT_TOOLS}, {"messages": USE_OF_TOOLS}),
    ({"messages": PARTS}, {"messages": TURNS}),
    ({"text": TURNS}, {"messages": TURNS}),
    (ALPACA, {"messages": [ASKED, REPLY]}),
    (ALPACA | {"system": "Be brief.", "history": [["Hi.", "Hello."]]}, {"messages": TURNS}),
    (ALPACA | {"input": ""}, {"messages": [user("Add."), REPLY]}),
    ({"prompt": "the cat", "completion": " sat"}, {"context": "the cat", "continuation": " sat"}),
    ({"prompt": TURNS[:4], "completion": [REPLY]}, {"context": TURNS[:4], "continuation": [REPLY]}),
    ({"context": [ASKED], "continuation": [REPLY]}, {"messages": [ASKED, REPLY]}),
    (
        {"prompt": TURNS[:3] + CHAT[:1], "completion": USE_OF_TOOLS[1:]},
        {"messages": [*TURNS[:2], TURNS[2] | {"weight": 0}, *USE_OF_TOOLS]},
    ),
]


def test_each_layout_in_each_container_scores_as_the_plain_row(score, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    for index, (row, _) in enumerate(LAYOUTS):
        cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()}
        save(folder / f"{index}.jsonl", [row])
        save(folder / f"{index}.csv", as_csv([cells], delimiter=";").encode("utf-8-sig"))
        pq.write_table(pa.Table.from_pylist([row]), folder / f"{index}.parquet")
        pd.DataFrame([cells]).to_excel(folder / f"{index}.xlsx", index=False, startrow=2)
    found = [row["score"]["logprob"] for row in score([plain for _, plain in LAYOUTS], folder).rows]
    plain, others = found[: len(LAYOUTS)], found[len(LAYOUTS) :]
    assert others == pytest.approx([each for each in plain for _ in range(4)], abs=1e-3)


def test_text_in_json_stays_text_though_it_spells_a_chat(score):
    [row] = score([{"text": json.dumps(TURNS)}]).rows
    assert row["score"]["num_bytes"] == len(json.dumps(TURNS))
    cut_short = as_csv([{"text": json.dumps(TURNS)[:-9]}])
    assert "is not valid JSON" in score(cut_short, name="in.csv").error


def test_chats_as_datasets_spells_them_and_sharegpts_pairs(score):
    spelled = as_csv([{"messages": str(np.array([{"id": 1} | each for each in TURNS]))}])
    assert (
        score(spelled, name="in.csv").rows[0]["score"]
        == score([{"messages": TURNS}]).rows[0]["score"]
    )
    pair = {"conversations": SHAREGPT[:4], "chosen": SHAREGPT[4], "rejected": SHAREGPT[2]}
    plain = {"prompt": TURNS[:4], "chosen": [TURNS[4]], "rejected": [TURNS[2]]}
    assert score([pair]).rows[0]["score"] == score([plain]).rows[0]["score"]
