import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from logitpack import Model
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.devices.neuron import NeuronDevice, visible_cores
from logitpack.cli import build_app
from logitpack.loading import load, plan
from logitpack.tools.selftest.buckets import Timer, positions_in
from logitpack_compiler import upkeep
from logitpack_compiler.store import Store, read_entry
from tests.standins.instance import on_standins
from tests.support.models import tiny_checkpoint

SMALL = ["--dtype=float32", "--tp-degree=2", "--max-length=48", "--buckets=8:16,16"]
FIRST = ["plan", "tiny graph", "all-reduce", "load"]
HEADS = ["top_logprobs 20", "top_logprobs 128", "sampling", "whole logits"]


def selftest(*arguments):
    """The exit status and the report, whose checks are keyed by their names."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        result = CliRunner().invoke(
            build_app(), ["selftest", *map(str, arguments)], catch_exceptions=False
        )
        print(result.stdout)
        report = json.loads(Path(result.stdout.split()[-1]).read_text())
    checks = {check["name"]: check for check in report["checks"]}
    assert all(f"{name:21} {each['verdict']}: " in result.stdout for name, each in checks.items())
    assert report["result"] == ("failed" if result.exit_code else "passed")
    return result.exit_code, report | {"checks": checks}


def verdicts(report):
    return {name: check["verdict"] for name, check in report["checks"].items()}


def timed(*buckets):
    return [name for each in buckets for name in (each, f"time of {each.removeprefix('bucket ')}")]


@pytest.mark.skipif(visible_cores() > 0, reason="this host has NeuronCores")
@pytest.mark.parametrize("flags", [[], ["--backend=neuron"], ["--backend=torch-neuronx"]])
def test_without_a_chip_it_fails_and_says_what_is_missing(flags):
    status, report = selftest(*flags)
    assert (status, verdicts(report)) == (1, {"chip": "FAILED"})
    detail = report["checks"]["chip"]["detail"]
    assert "install aws-neuronx-runtime-lib" in detail
    assert "--backend xla or --backend torch" in detail
    assert (report["versions"]["libnrt"], report["chip"]["family"]) == (None, None)


@on_standins(cores=0)
def test_the_sdk_without_a_chip_fails_too():
    status, report = selftest()
    assert (status, verdicts(report)) == (1, {"chip": "FAILED"})
    assert "neuron-ls" in report["checks"]["chip"]["detail"]


@on_standins(family="trn2")
def test_a_chip_that_is_not_described_fails():
    status, report = selftest()
    assert (status, verdicts(report)) == (1, {"chip": "FAILED"})
    assert "family is trn2" in report["checks"]["chip"]["detail"]


@on_standins(cores=0)
def test_the_back_end_that_needs_an_old_compiler_is_not_told_to_upgrade_it():
    os.environ["STANDIN_CC_VERSION"] = "2.26.6360.0"
    _, report = selftest("--backend=torch-neuronx")
    assert "has faults that can give wrong results" in report["checks"]["chip"]["detail"]
    assert "upgrade" not in report["checks"]["chip"]["detail"]


@pytest.mark.slow
def test_the_built_in_model_passes_on_xla():
    status, report = selftest("--backend=xla")
    buckets = timed("bucket 128:256", "bucket 256:512", "decoding 8", "decoding 32")
    assert (status, verdicts(report)) == (0, dict.fromkeys([*FIRST, *buckets, *HEADS], "ok"))


@pytest.mark.slow
@on_standins()
def test_on_neuron_it_names_the_one_bucket_that_is_wrong(tmp_path):
    os.environ["LOGITPACK_CACHE_DIR"] = str(tmp_path)

    def written(device, graph):
        return [port.name for port in device._programs[graph].outputs]

    def run(device, graph, run=NeuronDevice.run):
        run(device, graph)
        if graph.startswith("decode.32") and "hidden" in written(device, graph):
            device.write("hidden", [device.read("hidden", 0).roll(1, 0)] * 2)

    with mock.patch.object(NeuronDevice, "run", run):
        status, report = selftest(tiny_checkpoint("llama"), *SMALL)
    checks = ["chip", *FIRST, *timed("bucket 8:16", "bucket 16:48"), *HEADS]
    decoding = dict.fromkeys(["decoding 32", "sampling"], "FAILED")
    assert verdicts(report) == dict.fromkeys(checks, "ok") | decoding
    assert "disagrees with the CPU" in report["checks"]["decoding 32"]["detail"]
    assert any("disagrees with the CPU" in warning for warning in report["warnings"])
    assert status == 1

    assert report["versions"]["libnrt"] == "2.35.10.0"
    assert report["chip"] == {"family": "inf2", "cores": 2, "visible_cores": 2}
    assert report["settings"]["buckets"] == [[8, 16], [16, 48]]
    assert [each["bucket"] for each in report["times"]] == ["8:16", "16:48"]
    for each in report["times"]:
        # So small a model's time is that of its three launches, at 0.1 to 0.2 ms, and all-reduces.
        fast, slow = each["plan_ms"]
        assert 0.3 < fast < 0.6 < slow < 0.9
        assert each["measured_ms"] == sorted(each["runs_ms"])[1]

    codes = [read_entry(path) for path in upkeep.binaries(Store(None))]
    binaries = report["binaries"]
    assert {(each["sha256"], each["bytes"]) for each in binaries} == {
        (hashlib.sha256(code).hexdigest(), len(code)) for code in codes
    }
    assert [each["graph"] for each in binaries[:2]] == ["step", "sum"]
    assert all(each["figures"]["instructions"] > 0 for each in binaries)
    assert all(
        each["graph"].startswith("decode") for each in binaries if "1 layer" in each["build"]
    )
    assert {"the usual build", "1 layer to a binary"} < {each["build"] for each in binaries}


@on_standins()
def test_it_stops_at_the_first_layer_that_fails():
    status, report = selftest("--tp-degree=3")
    assert (status, verdicts(report)) == (1, {"chip": "ok", "plan": "FAILED"})

    os.environ["STANDIN_FAULT"] = "nrt_load:1:10"
    status, report = selftest()
    assert (status, verdicts(report)) == (1, {"chip": "ok", "plan": "ok", "tiny graph": "FAILED"})
    assert "runtime is older than the compiler" in report["checks"]["tiny graph"]["detail"]


def test_half_precision_passes_and_a_small_host_skips_the_comparison(monkeypatch):
    arguments = [tiny_checkpoint("t5"), "--backend=torch", "--dtype=bfloat16", "--buckets=16"]
    monkeypatch.setattr("logitpack.tools.selftest.reference._HALF_MEAN", 0)  # Then it asks the CPU.
    status, report = selftest(*arguments)
    assert (status, verdicts(report)["bucket 16:96"]) == (0, "ok")
    assert report["times"][0]["plan_ms"] is None

    monkeypatch.setattr("logitpack.tools.selftest.reference.free_memory", lambda: 1)
    status, report = selftest(*arguments)
    assert (status, verdicts(report)["bucket 16:96"]) == (0, "skipped")


@pytest.mark.slow
def test_a_small_host_still_compares_the_binaries(monkeypatch):
    monkeypatch.setattr("logitpack.tools.selftest.reference.free_memory", lambda: 1)
    arguments = [tiny_checkpoint("llama"), "--backend=xla", *SMALL[:3], "--buckets=16"]
    status, report = selftest(*arguments)
    assert (status, report["checks"]["bucket 16:48"]["detail"]) == (
        0,
        "its binaries agree with the CPU, compared a layer at a time",
    )


@pytest.mark.parametrize(
    ("spoil", "failures"),
    [
        (lambda ids, values: (ids[:, ::-1], values), HEADS[:2]),
        (lambda ids, values: (ids[:, ::-1], values[:, ::-1]), HEADS[:2]),
        (lambda ids, values: (ids, values), []),
    ],
)
def test_top_tokens_are_judged_by_their_ids_and_their_ranks(spoil, failures, monkeypatch):
    def score(model, pairs, score=Model.score, **options):
        scores = score(model, pairs, **options)
        for each in scores if options.get("top_logprobs") else ():
            each.top_ids[:], each.top_logprobs[:] = spoil(each.top_ids, each.top_logprobs)
        return scores

    monkeypatch.setattr(Model, "score", score)
    _, report = selftest(tiny_checkpoint("llama"), "--device=cpu", "--buckets=16")
    assert [name for name, verdict in verdicts(report).items() if verdict != "ok"] == [
        "tiny graph",  # The torch back end skips it.
        *failures,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_time_is_that_of_one_warm_forward_in_its_bucket(family, monkeypatch):
    """The clock counts forwards, in units that tell their buckets apart."""
    forwards = []

    def forward(backend, batch, forward=CompiledBackend.forward):
        forwards.append((batch.phase, *batch.bucket))
        forward(backend, batch)

    def clock():
        return sum(tokens + rows / 1000 for _, tokens, rows in forwards) / 1000

    monkeypatch.setattr(CompiledBackend, "forward", forward)
    monkeypatch.setattr("time.perf_counter", clock)
    options = {"backend": "xla", "max_length": 48, "buckets": [(8, 16), 16], "prefix_cache": 0}
    config = plan(tiny_checkpoint(family), **options)
    with load(tiny_checkpoint(family), **options) as model:
        timer, ids = Timer(model, config), list(range(3, 51))
        for bucket in config.layout.buckets:
            span, before = positions_in(bucket, config.layout), len(forwards)
            runs = timer.prefill("", [1], ids, span).runs_ms
            assert runs == [pytest.approx(bucket.tokens + bucket.cache_rows / 1000)] * 3
            assert forwards[before:].count(("prefill", *bucket)) >= 6
        for bucket in config.layout.decode_buckets:
            runs = timer.decode("", bucket.tokens).runs_ms
            assert np.allclose(runs, bucket.tokens + bucket.cache_rows / 1000)


def test_each_default_bucket_is_filled_and_reads_the_cache():
    layout = plan(tiny_checkpoint("llama", max_position_embeddings=8192), backend="neuron").layout
    spans = [positions_in(bucket, layout) for bucket in layout.buckets]
    assert spans == [range(512, 1024), range(1536, 2048), range(2560, 3072)]
