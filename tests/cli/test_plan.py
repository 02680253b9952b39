"""`logitpack plan`, and the refusals of models that do not fit."""

import json
import re

import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.backends import sizing
from logitpack.backends.compiled.graphs import Graphs
from logitpack.cli import build_app
from logitpack.loading import plan
from logitpack.options import SamplingParams
from logitpack.tools.estimate import Estimator, launches_of
from logitpack.tools.plan import make_plan
from logitpack_compiler.lowering import lower
from tests.families.published import PUBLISHED
from tests.support.configs import FAMILIES
from tests.support.models import tiny_checkpoint
from tests.support.shapes import GEMMA_3_12B, LLAMA_2_13B, LLAMA_3_8B, LLAMA_3_70B, config_folder

LONG = {"max_position_embeddings": 131072}


def run(*arguments):
    return CliRunner().invoke(build_app(), ["plan", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
def test_llama_3_8b_on_one_chip_with_no_sdk(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = run(config_folder(tmp_path), "--instance", "inf2.xlarge", "--price", 0.72, "--json")
    report = json.loads(result.stdout)
    assert (report["fits"], report["tp_degree"], report["dp_degree"]) == (True, 2, 1)
    assert (report["largest_max_length"], report["warning"]) == (8192, None)
    assert report["core_bytes"]["weights"] == pytest.approx(8.03e9, rel=0.01)
    assert report["host_bytes"]["to_run"] < report["host_bytes"]["available"]
    assert len(report["binaries"]["at_load"]) == 4

    estimate = report["estimate"]
    one, many = estimate["decode"]
    assert (one["sequences"], many["sequences"]) == (1, 32)
    # AWS's NxD Inference was measured to take these times, in ms.
    measured = {
        "prefill": (estimate["prefill"], 399),
        "decode_one": (one, 63),
        "decode": (many, 71),
    }
    for work, (times, ms) in measured.items():
        fast, slow = (1000 * seconds for seconds in times["seconds_range"])
        assert fast < ms < slow
        assert times["seconds_range"] == [times["seconds"]["total"], times["slow_seconds"]["total"]]
        assert estimate["reference"][work] == {
            "measured_ms": ms,
            "estimated_ms": pytest.approx(fast, abs=1),
            "range_ms": pytest.approx([fast, slow], abs=1),
        }
    # The layers have 7 billion weights, and a step reads those and the head's half billion.
    tensor = estimate["prefill"]["seconds"]["tensor"]
    assert tensor == pytest.approx(2 * 7e9 * 1024 / 190e12, rel=0.1)
    assert one["seconds"]["memory"] == pytest.approx(15e9 / (2 * 272e9), rel=0.05)
    assert one["slow_seconds"]["memory"] == pytest.approx(15e9 / (2 * 130e9), rel=0.05)

    for kind in ("scored", "generated"):
        slow, fast = estimate["tokens_per_second_range"][kind]
        assert slow < fast == estimate["tokens_per_second"][kind]
        dollars = estimate["dollars_per_million_tokens_range"][kind]
        assert dollars == pytest.approx([0.72 / 3600 / rate * 1e6 for rate in (fast, slow)])
        assert estimate["dollars_per_million_tokens"][kind] == dollars[0]


def test_a_score_of_any_length_needs_at_most_six_binaries(tmp_path):
    config = plan(config_folder(tmp_path), backend="neuron")
    graphs = Graphs(config.model(), config.layout)
    needed = graphs.first_needed(decode=False)
    for bucket in config.layout.buckets:
        needed += graphs.forward("prefill", bucket, None)
    assert len(set(map(graphs.binary_key, needed))) == 6


def test_the_report_says_that_speed_is_an_estimate():
    checkpoint = tiny_checkpoint("t5", num_layers=1, num_decoder_layers=1)
    flags = ["--price=6", "--buckets=16", "--quantization=int8"]
    result = run(checkpoint, "--instance", "inf2.24xlarge", *flags)
    assert "int8 saves memory but may be slower" in result.stdout
    assert re.search(r"Prefill of .* fast .*\n +slow ", result.stdout)
    assert re.search(r"Copies \(dp_degree\) +12\n", result.stdout)
    assert all(text in result.stdout for text in ("ESTIMATE, not measured", "399", "Dollars"))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_planned_with_the_binaries_that_it_builds(family):
    options = {"tp_degree": 2, "buckets": [16], "layers_per_graph": 1}
    report = make_plan(str(tiny_checkpoint(family)), None, None, **options)
    config = plan(tiny_checkpoint(family), backend="neuron", **options)
    graphs = Graphs(config.model(), config.layout).first_needed(decode=False)
    assert len(report["binaries"]["at_load"]) == len({lower(graph).code for graph in graphs})
    assert report["estimate"]["tokens_per_second"]["generated"] > 0


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_told_the_smallest_instance(tmp_path):
    folder = config_folder(tmp_path, **LLAMA_3_70B)
    result = run(folder, "--instance", "inf2.xlarge")
    assert (result.exit_code, "--instance inf2.24xlarge" in result.stdout) == (1, True)
    report = make_plan(str(config_folder(tmp_path)), "inf2.8xlarge", None, tp_degree=8)
    assert (report["fits"], report["smallest_instance"]) == (False, "inf2.24xlarge")
    assert "--tp-degree 2" in report["reason"]


@pytest.mark.parametrize(
    ("instance", "options", "expected"),
    [
        (None, {}, ("inf2.24xlarge", "inf2.xlarge", 4, 3, False)),
        ("inf2.xlarge", {}, ("inf2.xlarge", "inf2.xlarge", 2, 1, True)),
        ("inf2.24xlarge", {"dp_degree": 6}, ("inf2.24xlarge", "inf2.24xlarge", 2, 6, True)),
        ("trn1n.32xlarge", {}, ("trn1n.32xlarge", "trn1.2xlarge", 8, 4, False)),
        (None, {"tp_degree": 32}, ("trn1.32xlarge", "trn1.32xlarge", 32, 1, False)),
    ],
)
def test_the_plan_takes_the_least_safe_degree_of_the_instance(
    instance, options, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("logitpack.tools.plan._estimate", lambda *arguments: None)  # It is slow.
    report = make_plan(str(config_folder(tmp_path, **LLAMA_2_13B)), instance, None, **options)
    keys = ("instance", "smallest_instance", "tp_degree", "dp_degree")
    assert (*map(report.get, keys), bool(report["warning"])) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--instance", "inf2.large"], "one of inf2.xlarge, "),
        (["--price", "nan"], "--price must be"),
        (["--tp-degree", "3"], "cannot run .*--tp-degree 2"),
        (["--instance", "trn1.32xlarge", "--tp-degree", "4"], "Trainium1 cannot run .* 2, 8, 32"),
        (["--dp-degree", "0"], "dp_degree must be"),
    ],
)
def test_bad_options_are_refused(flags, message, tmp_path):
    with pytest.raises(logitpack.InputError, match=message):
        run(config_folder(tmp_path), *flags)


@pytest.mark.slow
def test_each_value_that_a_refusal_gives_works(tmp_path):
    folder = config_folder(tmp_path, **LLAMA_2_13B | LONG)
    options = {"backend": "neuron", "tp_degree": 4, "dtype": "float32", "max_length": 8000}
    with pytest.raises(logitpack.InputError) as refusal:
        plan(folder, **options)
    remedies = dict(re.findall(r"\(--([\w-]+) (\w+)\)", str(refusal.value)))
    assert remedies.keys() >= {"tp-degree", "max-length", "dtype"}
    assert "int8 saves memory but may be slower" in str(refusal.value)
    for flag, value in remedies.items():
        change = {flag.replace("-", "_"): int(value) if value.isdecimal() else value}
        plan(folder, **options | change)
    with pytest.raises(logitpack.InputError):
        plan(folder, **options | {"max_length": int(remedies["max-length"]) + 1})


def test_a_model_that_barely_fits_loads_with_a_warning(tmp_path):
    folder, options = config_folder(tmp_path, **LONG), {"backend": "neuron", "tp_degree": 2}
    with pytest.raises(logitpack.InputError) as refusal:
        plan(folder, max_length=131_072, **options)
    longest = int(re.search(r"--max-length (\d+)", str(refusal.value))[1])
    config = plan(folder, max_length=longest, **options)
    assert 14.99 * 2**30 < sum(config.memory_per_core().values()) <= 15 * 2**30
    assert "if the device runs out of memory, use" in sizing.memory_warning(config)


@pytest.mark.parametrize("length", [8192, 45000])
def test_the_kv_cache_takes_the_memory_that_is_safely_free(length, tmp_path):
    config = plan(config_folder(tmp_path, **LONG), backend="neuron", max_length=length)
    assert 13.49 * 2**30 < sum(config.memory_per_core().values()) <= 13.5 * 2**30


def test_llama_3_8b_decodes_32_prompts_of_2000_tokens_at_once(tmp_path):
    estimator = Estimator(plan(config_folder(tmp_path), backend="neuron"))
    sampling = SamplingParams(max_new_tokens=200)
    requests = [estimator.request([n] * 2000, sampling=sampling) for n in range(32)]
    assert any(step.outputs == 32 for step in estimator.steps(requests))


def test_a_small_model_or_a_given_prefix_cache_leaves_room_for_a_second_model(tmp_path):
    def gib(**options):
        config = plan(config_folder(tmp_path), backend="neuron", **options)
        return sum(config.memory_per_core().values()) / 2**30

    assert 7 < gib(tp_degree=4) <= 7.5
    assert gib(tp_degree=2, prefix_cache=8192) < 9
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["Qwen3.5-0.8B"]))
    sizes = (plan(tmp_path, backend="neuron", prefix_cache=n).layout.local.rows for n in (0, 8192))
    assert max(sizes) < 8192


@pytest.mark.parametrize(
    ("config", "quantization", "least"),
    [
        (LLAMA_3_8B | LONG, None, 81_920),
        (PUBLISHED["Qwen3.5-9B"], None, 131_072),
        (GEMMA_3_12B, "int8", 65_536),
    ],
)
def test_long_contexts_fit_one_chip_with_no_warning(config, quantization, least, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"tp_degree": 2, "quantization": quantization, "max_length": least}
    assert sizing.memory_warning(plan(tmp_path, backend="neuron", **options)) is None


def test_longest_is_given_for_a_length_that_does_not_fit(tmp_path):
    folder = config_folder(tmp_path, **LONG)
    report = make_plan(str(folder), "inf2.xlarge", None, max_length=131_072)
    assert not report["fits"]
    assert plan(folder, backend="neuron", tp_degree=2, max_length=report["longest"])
    with pytest.raises(logitpack.InputError):
        plan(folder, backend="neuron", tp_degree=2, max_length=report["longest"] + 1)
    assert make_plan(str(folder), "inf2.xlarge", None, tp_degree=1)["longest"] == 0


def test_a_prompt_runs_the_same_graphs_whatever_max_length_is(tmp_path):
    def launches(length):
        folder = config_folder(tmp_path, num_hidden_layers=1, **LONG)
        estimator = Estimator(plan(folder, backend="neuron", max_length=length))
        return launches_of(estimator.steps([estimator.request([0] * 8000, [0])]))

    assert launches(8192) == launches(32768)


def test_gemma_3_27b_takes_13_launches_for_a_pack(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["gemma-3-27b"]))
    config = plan(tmp_path, backend="neuron")
    graphs = Graphs(config.model(), config.layout)
    forward = graphs.forward("prefill", config.layout.buckets[0], None)
    assert (len(forward), len(set(map(graphs.binary_key, forward)))) == (13, 4)


@pytest.mark.parametrize("backend", ["neuron", "xla", "torch"])
def test_a_larger_prefix_cache_also_keeps_more_windows(backend, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["gemma-3-1b"]))
    assert plan(tmp_path, backend=backend, prefix_cache=100_000).layout.local.rows > 50_000
