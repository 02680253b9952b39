"""`surprisal`, `compare` and CSV output."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.jobs.support import run, save
from tests.support.models import (
    BOS,
    reference_distributions,
    reference_logprobs,
    tiny_checkpoint,
    tiny_tokenizer,
)

encode = tiny_tokenizer().encode


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_regions_make_a_tidy_table():
    save(Path("in.csv"), "item,a,b,c\n007,the cat,,sat\n")
    model = tiny_checkpoint("llama")
    rows = table(run("surprisal", model, "in.csv", "--region-columns", "a,b,c", "--bits").out)
    assert list(rows[0]) == ["item", "a", "b", "c", "position", "word", "surprisal", "num_tokens"]
    found = [(row["item"], row["position"], row["word"]) for row in rows]
    assert found == [("007", "1", "the cat"), ("007", "2", ""), ("007", "3", "sat")]
    bits, cut = (
        reference_logprobs(model, [BOS], encode("the cat sat")) / -np.log(2),
        len(encode("the cat")),
    )
    expected = [bits[:cut].sum(), 0, bits[cut:].sum()]
    assert [float(row["surprisal"]) for row in rows] == pytest.approx(expected, abs=1e-3)


def test_no_cell_is_a_formula_and_the_exact_text_comes_back():
    texts = ["=1+1", "+x", "-x", "@x", "\tx", "\rx", " =x", "'=x", "'tis", "-3.5", 'a;"b"\n']
    arguments = (
        "score",
        tiny_checkpoint("llama"),
        save(Path("in.jsonl"), [{"text": t} for t in texts]),
    )
    for _ in range(2):
        assert run(*arguments, "-o", "out.csv", "--resume").error is None
        cells = [row["text"] for row in table(Path("out.csv").read_bytes().decode())]
        assert cells == [f"'{text}" for text in texts[:8]] + texts[8:]
    assert [re.sub(r"^'(?='*(?:[\t\r\n]| *[-=+@]))", "", cell) for cell in cells] == texts
    Path("out.csv").write_text("edited")
    assert "has changed" in run(*arguments, "-o", "out.csv", "--resume").error


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_the_totals_of_a_comparison_are_those_of_transformers(output):
    texts = ["the cat sat on the mat", "<b>the dog</b> ran in the rain"]
    models = tiny_checkpoint("llama"), tiny_checkpoint("llama", seed=1)
    arguments = ("compare", *models, save(Path("in.jsonl"), [{"text": t} for t in texts]), "--json")
    found = json.loads(run(*arguments, "-o", output, "--html", "page.html").out)
    base, other = (
        np.concatenate([reference_distributions(m, [BOS], encode(t)) for t in texts])
        for m in models
    )
    ids = [token for text in texts for token in encode(text)]
    kl, same = (np.exp(base) * (base - other)).sum(1), base.argmax(1) == other.argmax(1)
    change = (base - other)[range(len(ids)), ids]
    expected = {
        "mean_kl": kl.mean(),
        "same_top": same.mean(),
        "perplexity_ratio": np.exp(change.mean()),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert found["kl_percentiles"]["p90"] == pytest.approx(np.percentile(kl, 90), rel=1e-3)
    page = Path("page.html").read_text()
    assert (page.count("<mark>"), page.count("<b>")) == (len(ids), 0)
    assert json.loads(run(*arguments, "-o", output, "--resume").out) == found


def test_flipped_answers_are_those_that_score_shows():
    save(
        Path("in.jsonl"),
        [{"context": f"the {n}", "choices": [" cat", " dog", " mat"]} for n in range(9)],
    )
    models = tiny_checkpoint("llama"), tiny_checkpoint("llama", seed=1)
    base, other = (
        [row["score"]["best"] for row in run("score", m, "in.jsonl").rows] for m in models
    )
    flips = json.loads(run("compare", *models, "in.jsonl", "--json").out)["flips"]
    assert [flip["row"] for flip in flips] == [n + 1 for n in range(9) if base[n] != other[n]] != []


def test_different_vocabularies_are_refused_without_weights():
    model = tiny_checkpoint("llama")
    Path("other").mkdir()
    config = json.loads((Path(model) / "config.json").read_text()) | {"vocab_size": 999}
    Path("other/config.json").write_text(json.dumps(config))
    assert "vocabularies differ" in run("compare", model, "other", save(Path("in.txt"), "a")).error
