"""The totals of `logitpack compare`: their values, which tokens they cover, and their errors."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from logitpack.cli.display import labelled_differences
from logitpack.jobs.totals import Differences, RowBootstrap
from tests.jobs.support import run, save
from tests.support.models import BOS, reference_distributions, tiny_checkpoint, tiny_tokenizer

encode = tiny_tokenizer().encode
TRUE_TOKEN_FIGURES = [
    *("base_perplexity", "other_perplexity", "perplexity_change", "perplexity_ratio"),
    *("mean_delta_p", "rms_delta_p"),
]
QUESTIONS = [
    {"context": "the cat", "choices": [" sat", " bark then"]},
    {"prompt": "the dog", "chosen": " ran", "rejected": " sat on the rain"},
]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(folder, rows, *flags):
    models = tiny_checkpoint("llama"), tiny_checkpoint("llama", seed=1)
    outcome = run("compare", *models, save(folder / "in.jsonl", rows), *flags)
    assert outcome.error is None
    return outcome.out


def bootstrap_error(statistic, *sums):
    """scipy's standard error for a statistic of the totals of each row's `sums`."""
    return stats.bootstrap(
        sums,
        lambda *drawn, axis: statistic(*(each.sum(axis) for each in drawn)),
        paired=True,
        method="percentile",
        n_resamples=3000,
        batch=200,
        random_state=0,
    ).standard_error


def saved_row(kl, same_top, base, other):
    """A row of text as an output file holds it."""
    ids = [0] * len(kl)
    text = {"context_ids": [], "token_ids": ids, "base_top_ids": ids, "token_kl": kl}
    text |= {"other_top_ids": ~same_top, "base_logprobs": base, "other_logprobs": other}
    return {"texts": [text]}


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_perplexity_covers_only_real_text(tmp_path, output):
    real = [{"text": "the cat sat on the mat"}, {"context": "the dog", "continuation": " ran in"}]
    flags = "--json", "-o", tmp_path / output
    found = json.loads(compare(tmp_path, QUESTIONS + real, *flags))
    pairs = [([BOS], encode("the cat sat on the mat")), (encode("the dog"), encode(" ran in"))]
    base, other = (
        np.concatenate(
            [reference_distributions(name, *pair)[range(len(pair[1])), pair[1]] for pair in pairs]
        )
        for name in (tiny_checkpoint("llama"), tiny_checkpoint("llama", seed=1))
    )
    delta_p = np.exp(other) - np.exp(base)
    expected = {
        "base_perplexity": np.exp(-base.mean()),
        "other_perplexity": np.exp(-other.mean()),
        "mean_delta_p": delta_p.mean(),
        "rms_delta_p": np.sqrt(np.mean(delta_p**2)),
        "num_true_tokens": len(base),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert found["delta_p_percentiles"]["median"] == pytest.approx(np.median(delta_p), rel=1e-3)
    assert found["num_tokens"] > found["num_true_tokens"]
    assert json.loads(compare(tmp_path, QUESTIONS + real, *flags, "--resume")) == found


def test_questions_alone_have_no_perplexity(tmp_path):
    found = json.loads(compare(tmp_path, QUESTIONS, "--json"))
    assert {found[name + end] for name in TRUE_TOKEN_FIGURES for end in ("", "_stderr")} == {None}
    assert set(found["delta_p_percentiles"].values()) == {None}
    assert found["mean_kl"] > found["mean_kl_stderr"] > 0
    assert [value for _, value, _ in labelled_differences(found)].count("n/a") == len(
        TRUE_TOKEN_FIGURES
    )


def test_one_row_has_no_standard_error(tmp_path):
    text = {"text": "the cat sat on the mat"}
    shown = compare(tmp_path, [text, {"text": ""}])
    assert "+/-" not in shown
    assert "split the text into rows" in shown
    found = json.loads(compare(tmp_path, [text, *QUESTIONS], "--json"))
    assert found["base_perplexity_stderr"] is None
    assert found["mean_kl_stderr"] > 0


@pytest.mark.parametrize("rows", [3, 8, 200])
def test_standard_errors_are_those_of_scipy_over_rows(rows):
    """The tokens of a row are alike, so errors over tokens would be several times too small."""
    random, totals, sums = np.random.default_rng(rows), Differences(), []
    for _ in range(rows):
        count, (level, harm) = random.integers(5, 100), random.uniform(0.1, 1, 2)
        kl, base = harm * random.uniform(size=count), -level * random.uniform(1, 3, count)
        same_top, other = random.uniform(size=count) > harm, base - kl
        totals.add(saved_row(kl, same_top, base, other))
        delta_p = np.exp(other) - np.exp(base)
        sums.append([count, *map(sum, (kl, same_top, -base, -other, delta_p, delta_p**2))])
    count, kl, same_top, base, other, delta_p, squares = np.array(sums).T
    expected = {
        "mean_kl": bootstrap_error(np.divide, kl, count),
        "same_top": bootstrap_error(np.divide, same_top, count),
        "base_perplexity": bootstrap_error(lambda b, n: np.exp(b / n), base, count),
        "other_perplexity": bootstrap_error(lambda o, n: np.exp(o / n), other, count),
        "perplexity_change": bootstrap_error(
            lambda b, o, n: np.exp(o / n) - np.exp(b / n), base, other, count
        ),
        "perplexity_ratio": bootstrap_error(lambda d, n: np.exp(d / n), other - base, count),
        "mean_delta_p": bootstrap_error(np.divide, delta_p, count),
        "rms_delta_p": bootstrap_error(lambda s, n: np.sqrt(s / n), squares, count),
    }
    found = totals.figures()
    # Each side is a random estimate, with a deviation of about 1.3%.
    assert {name: found[f"{name}_stderr"] for name in expected} == pytest.approx(expected, rel=0.06)
    assert totals.figures() == found


def test_many_sorted_rows_take_no_more_memory_and_keep_their_standard_error():
    random, sample = np.random.default_rng(0), RowBootstrap(1)
    counts, levels = random.integers(1, 9, 12_000), np.sort(random.exponential(size=12_000))
    size = len(pickle.dumps(sample))
    for count, level in zip(counts, levels, strict=True):
        sample.add_row(np.full((1, count), level))
    assert len(pickle.dumps(sample)) < size + 100
    assert sample.means() == pytest.approx([np.average(levels, weights=counts)])
    expected = bootstrap_error(np.divide, counts * levels, counts)
    assert sample.resampled_means().std() == pytest.approx(expected, rel=0.06)


def test_an_impossible_token_spoils_only_its_own_figures():
    totals, kl, same_top = Differences(), np.array([0.5]), np.array([True])
    totals.add(saved_row(kl, same_top, [-1.0], [None]))
    totals.add(saved_row(kl, same_top, [-3.0], [-2.0]))
    shown = {label: value for label, value, _ in labelled_differences(totals.figures())}
    assert shown["other perplexity"] == "inf"
    assert shown["base perplexity"].startswith(f"{np.exp(2):.5g} +/- ")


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
