"""`plan`, `compile`, `selftest` and `tune` on encoders, classifiers and CLIP."""

import json
import os
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.backends import buckets
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.devices.neuron import NeuronDevice
from logitpack.backends.interface import BULK_TOKENS
from logitpack.cli import build_app
from logitpack.loading import plan
from logitpack.tools import tune
from logitpack.tools.plan import make_plan
from tests.api.test_clip import clip, features, pictures
from tests.cli.test_selftest import FIRST, selftest, timed, verdicts
from tests.standins.instance import on_standins
from tests.support.models import tiny_encoder
from tests.support.pooled import classifier
from tests.support.shapes import ROBERTA_BASE

HEADS = ["Model", "ForSequenceClassification", "ForMaskedLM"]
MASKED = ["top1", "top20", "top128", "logits"]


def run(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout


def bert(head="Model"):
    return tiny_encoder("bert", head, num_hidden_layers=1)


def one_extra_bucket():
    """It is 256:128."""
    return mock.patch.object(buckets, "ENCODER_PACK", 256)


def failures(report):
    return [name for name, verdict in verdicts(report).items() if verdict == "FAILED"]


def test_the_plan_for_roberta_base_has_no_decoding_and_spans_what_aws_measured(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ROBERTA_BASE))
    report = make_plan(str(tmp_path), "inf2.xlarge", 3.6)
    assert (report["tp_degree"], report["dp_degree"], report["max_length"]) == (1, 2, 512)
    assert report["core_bytes"]["weights"] == pytest.approx(2 * 124e6, rel=0.01)
    assert report["core_bytes"]["KV cache"] == 0
    estimate = report["estimate"]
    assert (estimate["decode"], estimate["input_tokens"]) == ([], 128)
    assert list(estimate["tokens_per_second"]) == ["encoded"]
    slow, fast = estimate["tokens_per_second_range"]["encoded"]
    assert slow < 374_000 < fast
    reference = estimate["reference"]["encoded"]["tokens_per_second_range"]
    assert reference == pytest.approx([slow, fast], abs=1000)
    assert estimate["dollars_per_million_tokens"] == {"encoded": pytest.approx(1000 / fast)}

    with mock.patch("logitpack.tools.plan.make_plan", return_value=report):
        text = run("plan", tmp_path)
    assert "Tokens encoded a second" in text
    assert "374,000" in text
    assert "ecode" not in text


@pytest.mark.slow
def test_the_plan_for_clip_counts_its_image_tower():
    reference, folder = clip()
    report = make_plan(folder, None, None, tp_degree=2, dtype="float32")
    tower = plan(folder, backend="neuron", tp_degree=2, dtype="float32").image_tower
    uses = tower.memory_per_core()
    assert report["core_bytes"]["image tower"] == sum(uses.values())
    assert uses["weights"] > 2 * reference.vision_model.encoder.layers[0].mlp.fc1.weight.nbytes
    assert "image_tower.prefill.1010x101.layers0-1" in report["binaries"]["at_load"]
    slow, fast = report["estimate"]["images_per_second_range"]
    assert 0 < slow < fast < 10 / 300e-6  # A pack of ten images takes three launches.
    assert "Images a second" in run("plan", folder)


def compile_and_use(head, target, cache):
    folder, options = bert(head), {"cache_dir": cache, "dtype": "float32", "tp_degree": 2}
    flags = ["--cache-dir", cache, "--dtype=float32", "--tp-degree=2"]
    assert "prefill.256x128" in run("compile", folder, "--target", target, *flags)
    long_job = np.random.default_rng(0).integers(5, 200, (BULK_TOKENS // 64, 64)).tolist()
    with logitpack.load(folder, backend="xla" if target == "xla" else "neuron", **options) as model:
        for inputs in (long_job[:1], long_job):
            model.embed(inputs)
            model.embed(inputs, pooling="cls")
        if head == "ForSequenceClassification":
            model.classify([("the cat", "sat on the mat")])
        if head == "ForMaskedLM":
            model.logits(long_job[:1])
        model.warm_up()
        assert model.stats.compilations == 0


@pytest.mark.parametrize(
    "head", [HEADS[1], *(pytest.param(head, marks=pytest.mark.slow) for head in HEADS[::2])]
)
def test_a_compiled_encoder_compiles_nothing_more(head, tmp_path):
    with one_extra_bucket():
        compile_and_use(head, "xla", tmp_path)


@pytest.mark.slow
@on_standins()
def test_nor_does_it_on_neuron(tmp_path):
    with one_extra_bucket():
        compile_and_use("ForMaskedLM", "inf2", tmp_path)


def test_a_compiled_clip_compiles_nothing_for_text_or_images(tmp_path):
    (reference, folder), items = clip(), [*pictures(1), "the cat"]
    flags = ["--target=xla", "--buckets=16", "--cache-dir", tmp_path]
    run("compile", folder, *flags, "--emit-hlo", tmp_path / "hlo")
    assert (tmp_path / "hlo/image_tower/prefill.1010x101.layers0-1.hlo.pb").exists()
    with logitpack.load(folder, backend="xla", buckets=[16], cache_dir=tmp_path) as model:
        expected = [features(reference, each) for each in items]
        np.testing.assert_allclose(model.embed(items), expected, atol=1e-4)
        assert model.stats.compilations == 0


def test_warm_up_prepares_the_image_tower():
    with logitpack.load(clip()[1]) as model:
        tower = model._frontend.image_tower.client.engine
        with mock.patch.object(tower, "prepare", wraps=tower.prepare) as prepare:
            model.warm_up(generate=True)
    prepare.assert_called_once_with(False, True)


@pytest.mark.parametrize("command", [["compile", "--target=xla"], ["tune", "--backend=xla"]])
def test_an_encoder_has_no_generation_to_prepare(command):
    with pytest.raises(logitpack.InputError, match=r"encoder.*leave out --generate"):
        run(*command, bert("ForMaskedLM"), "--generate")


@pytest.mark.parametrize("head", HEADS)
def test_selftest_checks_the_heads_that_an_encoder_has(head):
    status, report = selftest(bert(head), "--device=cpu", "--dtype=bfloat16", "--buckets=96")
    heads = ["mean", *MASKED] if head == "ForMaskedLM" else ["mean"]
    checks = ["plan", "load", *timed("bucket 96:96", *(f"{name}.96" for name in heads))]
    assert verdicts(report) == dict.fromkeys(checks, "ok") | {"tiny graph": "skipped"}
    assert status == 0


def test_selftest_passes_models_that_do_not_score():
    status, report = selftest(classifier()[1], "--device=cpu", "--buckets=16")
    assert (status, list(report["checks"])[3:]) == (0, timed("bucket 16:96"))
    status, report = selftest(clip()[1], "--device=cpu", "--buckets=16")
    assert (status, list(report["checks"])[3:]) == (0, timed("bucket 16:24", "images"))


@pytest.mark.slow
def test_selftest_finds_wrong_states_in_either_tower(monkeypatch):
    def spoilt(backend, *arguments, right=CompiledBackend.hidden_states):
        return 1.02 * right(backend, *arguments)

    arguments = clip()[1], "--backend=xla", "--buckets=16"
    assert selftest(*arguments)[0] == 0
    monkeypatch.setattr(CompiledBackend, "hidden_states", spoilt)
    assert failures(selftest(*arguments)[1]) == ["bucket 16:24", "images"]


def test_selftest_runs_each_bucket_and_names_a_wrong_head(monkeypatch):
    forwards = []

    def forward(backend, batch, right=CompiledBackend.forward):
        if "XLA" in backend.description:  # The estimates run forwards too.
            forwards.append(tuple(batch.bucket))
        right(backend, batch)

    def means(backend, firsts, lasts, right=CompiledBackend.mean_states):
        return right(backend, firsts, lasts - (forwards[-1] == (256, 128)))

    monkeypatch.setattr(CompiledBackend, "forward", forward)
    monkeypatch.setattr(CompiledBackend, "mean_states", means)
    with one_extra_bucket():
        status, report = selftest(bert(), "--backend=xla")
    checks = [*FIRST, *timed("bucket 512:512", "bucket 256:128", "mean.512")]
    assert verdicts(report) == dict.fromkeys(checks, "ok") | {"mean.256": "FAILED"}
    assert status == 1
    # A check is one forward, and so is each of the six runs of a timing.
    assert forwards == [(512, 512)] * 7 + [(256, 128)] * 7 + [(512, 512)] * 7 + [(256, 128)]
    assert all(0 < each["plan_ms"][0] < each["plan_ms"][1] for each in report["times"])


@pytest.mark.slow
@on_standins()
def test_on_neuron_selftest_names_an_extra_bucket_that_a_job_would_do_without(tmp_path):
    os.environ["LOGITPACK_CACHE_DIR"] = str(tmp_path)

    def run(device, graph, run=NeuronDevice.run):
        run(device, graph)
        written = [port.name for port in device._programs[graph].outputs]
        if graph.startswith("prefill.256") and "hidden" in written:
            device.write("hidden", [device.read("hidden", 0).roll(1, 0)] * 2)

    with one_extra_bucket(), mock.patch.object(NeuronDevice, "run", run):
        status, report = selftest(bert("ForMaskedLM"), "--tp-degree=2")
    heads = (f"{name}.512" for name in ["mean", *MASKED])
    checks = ["chip", *FIRST, *timed("bucket 512:512", *heads)]
    assert verdicts(report) == dict.fromkeys(checks, "ok") | {"bucket 256:128": "FAILED"}
    assert "disagrees with the CPU" in report["checks"]["bucket 256:128"]["detail"]
    assert status == 1


@pytest.mark.slow
@on_standins()
def test_on_neuron_clip_is_compiled_ahead_and_passes_selftest(tmp_path):
    os.environ["LOGITPACK_CACHE_DIR"] = str(tmp_path)
    folder, flags = clip()[1], ["--tp-degree=2", "--buckets=16"]
    run("compile", folder, "--target=inf2", *flags)
    with logitpack.load(folder, tp_degree=2, buckets=[16]) as model:
        model.warm_up()
        model.embed([*pictures(1), "the cat"])
        assert (model.backend, model.stats.compilations) == ("neuron", 0)
    status, report = selftest(folder, *flags)
    assert (status, verdicts(report)["images"]) == (0, "ok")


def test_tune_varies_the_packs_of_an_encoders_long_jobs(tmp_path, monkeypatch):
    def pack(name, **options):
        (size,) = {bucket.tokens for bucket in plan(name, **options).layout.extra_buckets}
        return size

    monkeypatch.setattr(tune, "_measure", lambda name, options, _: pack(name, **options))
    report = run("tune", bert(), "--backend=xla", "--cache-dir", tmp_path)
    assert "packs of 1024 tokens: 1,024 tokens/s, no faster" in report
    assert "later loads: packs of 4096 tokens for encoding." in report
    assert pack(bert(), backend="xla", cache_dir=tmp_path) == 4096


def test_tune_can_time_models_that_do_not_score():
    with logitpack.load(bert()) as model:
        assert tune._encode(model) == pytest.approx(model.stats.tokens_computed, rel=0.01)
        assert model.stats.tokens_computed >= BULK_TOKENS
    with logitpack.load(classifier()[1]) as model:
        assert tune._score(model) == pytest.approx(model.stats.tokens_computed, rel=0.01)


@pytest.mark.slow
def test_tune_runs_an_encoders_extra_buckets_on_xla(tmp_path, monkeypatch):
    sizes = set()

    def forward(backend, batch, right=CompiledBackend.forward):
        sizes.add(batch.bucket.tokens)
        right(backend, batch)

    monkeypatch.setattr(CompiledBackend, "forward", forward)
    assert run("tune", bert(), "--backend=xla", "--cache-dir", tmp_path).count("tokens/s") == 3
    assert sizes >= {1024, 2048, 4096}
