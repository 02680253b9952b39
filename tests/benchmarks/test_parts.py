import json
import time

import numpy as np
import pytest

from benchmarks import check_cost
from benchmarks.arithmetic import Tree
from benchmarks.parts import first_score, startup
from benchmarks.parts.estimate import engine_config_of, estimate_of, packed_and_padded, requests_of
from benchmarks.parts.scheduler import sequences_of
from benchmarks.workloads.generated import SHAPES
from benchmarks.workloads.window import Window
from logitpack import Error
from logitpack.tools.estimate import Estimator
from tests.support.models import tiny_checkpoint, tiny_encoder
from tests.support.shapes import MINILM_L6


def test_a_full_pack_wastes_only_its_masked_attention():
    engine_config = engine_config_of(
        tiny_checkpoint("llama"), tp_degree=1, max_length=16, buckets=[16]
    )
    ids, shape = np.arange(16, dtype=np.int32), engine_config.architecture
    estimate = estimate_of(Estimator(engine_config), "one", [Window(ids, 0)])
    masked = 16 * (16 + 16) - sum(range(1, 17))
    waste = len(shape.layers) * 4 * shape.heads * shape.head_dim * masked
    assert estimate.executed_flops == estimate.necessary_flops + waste
    assert (estimate.forwards, estimate.tokens_padded) == (1, 0)


@pytest.mark.slow
def test_the_default_buckets_are_nine_tenths_useful_on_llama_3_8b():
    estimator = Estimator(engine_config_of(None, layers_per_graph=1))
    for name in SHAPES:
        requests = requests_of(name, 100_000)
        estimate = estimate_of(estimator, name, requests)
        assert estimate.tokens_distinct >= 100_000
        assert 0.9 <= estimate.useful_share < 1
    rows = [Window(ids, 204) for ids in np.arange(410, dtype=np.int32).reshape(2, 205)]
    assert estimate_of(estimator, "two rows", rows).forwards == 1


def test_passages_are_nine_tenths_useful_on_minilm(tmp_path):
    """The narrower the model, the more of its work is attention, and so the lower its share."""
    (tmp_path / "config.json").write_text(json.dumps(MINILM_L6))
    random = np.random.default_rng(0)
    lengths = random.gamma(2, 65, 600).astype(int).clip(3, 512)  # WikiText's average about 130.
    inputs = [random.integers(1, 30000, length, np.int32) for length in lengths]
    estimator = Estimator(engine_config_of(tmp_path, layers_per_graph=1))
    packed, padded = packed_and_padded(estimator, inputs, mean=True, replicas=2)
    assert packed.tokens_distinct == lengths.sum()
    assert 0.9 <= packed.useful_share < 1
    assert (padded.tokens_distinct, padded.tokens_padded) == (600 * 512, 0)
    assert padded.useful_share < lengths.mean() / 512


@pytest.mark.slow
def test_the_padding_of_passages_is_counted_for_each_job(bench, tmp_path):
    (tmp_path / "passages.txt").write_text("# pets\nthe cat sat on the mat\nthe dog ran\n")
    model = tiny_encoder("bert", "ForSequenceClassification", max_position_embeddings=512)
    report, text = bench(
        "padding", tmp_path / "passages.txt", "--embedder", model, "--reranker", model
    )
    embed, rerank = (job["packed"] for job in report["jobs"])
    assert embed["tokens_asked"] < rerank["tokens_asked"] < 512
    assert "mean.512.launch0" in embed["runs"].keys() - rerank["runs"].keys()
    assert [job["padded"]["tokens_distinct"] for job in report["jobs"]] == [1024, 1024]
    assert text.startswith("ESTIMATE, not measured: 2 passages")


def test_the_estimate_says_that_it_is_one(bench):
    model = "--model", tiny_checkpoint("llama"), "--tp-degree", 2, "--buckets", 64
    report, text = bench("estimate", "like_winogrande", "--tokens", 500, *model)
    (found,) = report["workloads"]
    assert found["tokens_distinct"] + found["tokens_padded"] == 64 * found["forwards"]
    assert f"{found['seconds']['total']:.2f} to {found['slow_seconds']['total']:.2f}" in text
    assert text.startswith("ESTIMATE, not measured")


def test_copies_of_the_schedulers_block_share_nothing(monkeypatch):
    monkeypatch.setattr("benchmarks.parts.scheduler._BLOCK_TOKENS", 2000)
    trees = [
        Tree.of(list(map(Window, *sequences_of("like_hellaswag", size)))) for size in (2000, 20_000)
    ]
    assert len(trees[1].positions) / len(trees[0].positions) == pytest.approx(10, rel=0.05)


@pytest.mark.slow
def test_the_scheduler_plans_the_tokens_asked(bench):
    report, _ = bench("scheduler", "--tokens", "10_000,100_000", "--repeats", 2)
    assert [plan["tokens"] for plan in report["plans"]] == pytest.approx([1e4, 1e5], rel=0.02)


def test_host_work_runs_the_whole_call(bench, rows_file):
    rows = [{"context": "the cat", "choices": [" sat on", " ran"]}, {"text": "the dog ran"}]
    model = tiny_checkpoint("llama")
    report, _ = bench("host", rows_file("rows.jsonl", rows), "--model", model, "--repeats", 1)
    counts = [(each["tokens_asked"], each["forwards"]) for each in report["workloads"]]
    assert counts == [(3 + 2, 1), (3, 1)]
    assert all(0 < each["device_busy"] < 1 for each in report["workloads"])


def test_a_decode_step_brings_under_100_kb_to_the_host(bench):
    report, _ = bench("sampling", "--repeats", 2)
    sizes = {step["setting"]: step["bytes_to_host"] for step in report["steps"]}
    assert sizes["greedy"] < 32 * 128 * 8 < sizes["top_k=50"] == sizes["top_p=0.9"] < 100_000


def test_start_up_is_timed_beside_hf_only_if_they_agree(bench, monkeypatch):
    """New interpreters take too long here, so the script's own functions answer in this one."""

    def in_this_process(name, model, options):
        answer = getattr(first_score, f"with_{name}")(model, options)
        return answer | {"logprob": answer["logprob"] + error * (name == "hf"), "at": time.time()}

    monkeypatch.setattr(startup, "_first_score", in_this_process)
    monkeypatch.setattr(startup, "_python", lambda *arguments: "")
    model, error = str(tiny_checkpoint("llama")), 0
    report, _ = bench("startup", "--model", model, "--repeats", 1)
    assert list(report["seconds"]) == [
        "import torch",
        "logitpack --help",
        "logitpack score",
        "first score, logitpack",
        "first score and exit, logitpack",
        "first score, hf",
        "first score and exit, hf",
    ]
    seconds = {name: each["median"] for name, each in report["seconds"].items()}
    ratio = seconds["first score, logitpack"] / seconds["import torch"]
    assert report["over_import_torch"]["first score, logitpack"] == [ratio]
    error = 0.1
    with pytest.raises(Error, match="no times"):
        startup.measure(model, {}, 1, with_hf=True)


def test_the_check_costs_no_more_for_more_ranges_of_layers():
    def first_forward(layers):
        checkpoint = tiny_checkpoint("llama", num_hidden_layers=layers)
        options = {"tp_degree": 1, "max_length": 16, "buckets": [16], "layers_per_graph": 1}
        return next(check_cost.measure(engine_config_of(checkpoint, **options)))

    three, five = first_forward(3), first_forward(5)
    assert three.flops > 0
    assert (three.comparisons, three.flops) == (five.comparisons, five.flops)
