"""What the host's chip, its cores and its libnrt decide."""

import json
import logging
import os
import re
from unittest import mock

import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.backends import choice, sizing
from logitpack.backends.devices.neuron_host import libnrt_warning
from logitpack.backends.hardware import CHIPS
from logitpack.cli import build_app
from logitpack.integrations.transformers_neuronx import LlamaForSampling, artifacts
from logitpack.loading import plan
from logitpack_compiler.store import Manifest, Store
from tests.backends.neuron import parity
from tests.standins.instance import on_standins
from tests.support.models import tiny_checkpoint
from tests.support.shapes import GEMMA_3_12B, LLAMA_2_13B, config_folder

SMALL = {"dtype": "float32", "max_length": 16, "buckets": [16]}
SMALL_FLAGS = ["--dtype=float32", "--max-length=16", "--buckets=16"]
PAIRS = [([5, 9, 7], [6, 8])]


def shallow():
    return tiny_checkpoint("llama", num_hidden_layers=1)


def compile_model(folder, *flags):
    arguments = list(map(str, ["compile", folder, *flags]))
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False).stdout


def targets_compiled_for(calls):
    flags = (
        flag for line in calls.read_text().splitlines() for flag in json.loads(line)["arguments"]
    )
    return {flag for flag in flags if flag.startswith("--target")}


def claims():
    return os.listdir(os.environ["STANDIN_LOCKS"])


def test_the_table_has_the_figures_that_aws_publishes():
    assert {target: chip.degrees for target, chip in CHIPS.items()} == {
        "inf2": (1, 2, 4, 8, 12, 24),
        "trn1": (1, 2, 8, 32),
    }
    for chip in CHIPS.values():
        assert {instance.cores for instance in chip.instances.values()} <= set(chip.degrees)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [LLAMA_2_13B, GEMMA_3_12B], ids=["Llama-2-13B", "Gemma-3-12B"])
@on_standins()
def test_the_default_degree_is_the_least_that_is_safe_on_the_visible_cores(shape, tmp_path):
    folder = config_folder(tmp_path, **shape)
    # The families are numbered as in nrt.h.
    for family, cores, options, target, degree, warns in [
        (4, 0, {"backend": "neuron"}, "inf2", 4, False),
        (4, 12, {}, "inf2", 4, False),
        (7, 2, {}, "inf2", 2, True),
        (4, 12, {"dp_degree": 6}, "inf2", 2, True),
        (2, 2, {}, "trn1", 2, True),
        (3, 32, {}, "trn1", 8, False),
    ]:
        os.environ.update(STANDIN_FAMILY=str(family), STANDIN_CORES=str(cores))
        config = plan(folder, **options)
        assert (config.chip.target, config.layout.tp_degree) == (target, degree)
        assert bool(sizing.memory_warning(config)) == warns
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0-5"
    assert plan(folder).layout.tp_degree == 2
    with pytest.raises(logitpack.InputError, match="Trainium1 cannot run tp_degree=4"):
        plan(folder, tp_degree=4)


@on_standins()
def test_a_family_that_is_not_described_is_refused_by_name(tmp_path):
    os.environ["STANDIN_CC_CALLS"] = str(tmp_path / "calls")
    for number, name in {1: "inf1", 5: "trn2", 9: "trn2u", 14: "trn3", 99: r"\(99\)"}.items():
        os.environ["STANDIN_FAMILY"] = str(number)
        for backend in ("auto", "neuron", "torch-neuronx"):
            with pytest.raises(logitpack.Error, match=f"{name}, .*inf2 or trn1.*--backend torch"):
                logitpack.load(shallow(), backend=backend, **SMALL)
    assert not claims()
    assert not (tmp_path / "calls").exists()
    assert logitpack.load(shallow(), backend="torch", **SMALL).score(PAIRS)[0].logprob < 0


@on_standins(family="trn1", STANDIN_FAMILY_NEEDS_INIT=1)
def test_a_family_that_is_told_only_after_the_start_stops_the_load_before_a_compile(tmp_path):
    os.environ["STANDIN_CC_CALLS"] = str(tmp_path / "calls")
    with pytest.raises(logitpack.Error, match=r"has Trainium1.*for Inferentia2.*--target=trn1"):
        logitpack.load(shallow(), dp_degree=1, cache_dir=tmp_path / "cache", **SMALL)
    assert not (tmp_path / "calls").exists()


@on_standins(family="trn1", STANDIN_FAMILY_NEEDS_INIT=1, NEURON_CC_FLAGS="--target=trn1")
def test_a_given_target_names_the_chip_until_libnrt_does():
    parity.check_scores(logitpack.load(shallow(), dp_degree=1, **SMALL), shallow(), PAIRS)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "neuron", "dp_degree": 1},
        pytest.param({"backend": "neuron", "dp_degree": 2}, marks=pytest.mark.slow),
        pytest.param({"backend": "torch-neuronx"}, marks=pytest.mark.slow),
    ],
)
@on_standins(STANDIN_MINOR_VERSION=34, STANDIN_FAMILY_NEEDS_INIT=1, LOGITPACK_CHECK_BINARIES=0)
def test_each_load_warns_once_of_an_old_libnrt(options):
    def warnings_of_a_load():
        with mock.patch.object(logging.getLogger("logitpack"), "warning") as warn:
            logitpack.load(shallow(), **options, **SMALL).close()
        return [call.args[0] for call in warn.call_args_list if "libnrt" in call.args[0]]

    text = libnrt_warning()
    assert all(part in text for part in ("2.34.10", "2.35", "upgrade aws-neuronx-runtime-lib"))
    assert warnings_of_a_load() == warnings_of_a_load() == [text]
    os.environ["STANDIN_MINOR_VERSION"] = "35"
    assert libnrt_warning() is None


@on_standins(family="trn1n")
def test_trn1_builds_its_own_binaries_and_takes_none_of_inf2(tmp_path):
    options = SMALL | {"tp_degree": 2, "cache_dir": tmp_path / "cache"}
    flags = [*SMALL_FLAGS, "--tp-degree=2", "--cache-dir", tmp_path / "cache"]
    compile_model(shallow(), "--target=inf2", *flags)
    os.environ.update(LOGITPACK_NO_COMPILE="1", STANDIN_CC_CALLS=str(tmp_path / "calls"))
    with pytest.raises(logitpack.Error, match="holds this model for inf2 at tp_degree 2"):
        logitpack.load(shallow(), **options)
    del os.environ["LOGITPACK_NO_COMPILE"]
    parity.check_scores(logitpack.load(shallow(), **options), shallow(), PAIRS)
    assert targets_compiled_for(tmp_path / "calls") == {"--target=trn1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "given", "compiled_for"),
    [("trn1", "", "trn1"), ("inf2", "--target=trn1", "trn1")],
)
@on_standins(family="trn3")
def test_any_host_compiles_for_trn1_and_a_given_target_wins(target, given, compiled_for, tmp_path):
    os.environ.update(NEURON_CC_FLAGS=given, STANDIN_CC_CALLS=str(tmp_path / "calls"))
    compile_model(shallow(), "--target", target, *SMALL_FLAGS, "--cache-dir", tmp_path / "cache")
    assert targets_compiled_for(tmp_path / "calls") == {f"--target={compiled_for}"}
    os.environ.update(STANDIN_FAMILY="2", LOGITPACK_NO_COMPILE="1")
    model = logitpack.load(shallow(), dp_degree=2, cache_dir=tmp_path / "cache", **SMALL)
    with model:
        parity.check_scores(model, shallow(), PAIRS)


@on_standins(family="trn1")
def test_a_given_target_for_another_chip_gets_a_warning_or_a_refusal():
    with mock.patch.object(logging.getLogger("logitpack"), "warning") as warn:
        for flags in ("--target=trn1n", "--target=trn2 --target trn1", "--target inf2"):
            os.environ["NEURON_CC_FLAGS"] = flags
            choice.check_target(CHIPS["trn1"])
    [call] = warn.call_args_list
    assert "--target=inf2, but the model is for Trainium1" in call.args[0]

    os.environ["NEURON_CC_FLAGS"] = "--target trn2"
    for backend in ("neuron", "torch-neuronx"):
        with pytest.raises(logitpack.Error, match=r"--target=trn2, .* will compile for trn1"):
            logitpack.load(shallow(), backend=backend, **SMALL)
    with pytest.raises(logitpack.Error, match="--target=trn2"):
        compile_model(shallow(), "--target=trn1")
    with pytest.raises(logitpack.Error, match="--target=trn2"):
        LlamaForSampling.from_pretrained(shallow(), n_positions=16).cpu_compile()
    assert not claims()


@pytest.mark.slow
@on_standins(family="trn1")
def test_traces_are_for_the_hosts_chip(tmp_path):
    model = logitpack.load(shallow(), backend="torch-neuronx", cache_dir=tmp_path, **SMALL)
    parity.check_scores(model, shallow(), PAIRS)
    assert {manifest.flags[0] for manifest in Manifest.read_all(Store(tmp_path))} == {
        "--target=trn1"
    }


@pytest.mark.slow
@on_standins(cores=0)
def test_a_saved_folder_is_for_one_chip(tmp_path):
    def model():
        return LlamaForSampling.from_pretrained(
            shallow(), n_positions=16, context_length_estimate=16
        )

    compiling = model()
    compiling.cpu_compile(target="trn1")
    compiling.save(tmp_path)
    os.environ.update(STANDIN_CORES="2", LOGITPACK_NO_COMPILE="1")
    with pytest.raises(logitpack.InputError, match="with target trn1, not inf2"):
        model().load(tmp_path)
    os.environ["STANDIN_FAMILY"] = "2"
    running = model()
    running.load(tmp_path)
    running.to_neuron()
    parity.check_scores(running.runtime, shallow(), PAIRS)

    record = json.loads((tmp_path / "logitpack.json").read_text())
    (tmp_path / "logitpack.json").write_text(json.dumps(record | {"tp_degree": 8}))
    with pytest.raises(logitpack.InputError, match="saved with tp_degree 8, and this process"):
        model().load(tmp_path)
    del record["target"]  # Release 0.1.0 wrote none.
    (tmp_path / "logitpack.json").write_text(json.dumps(record))
    with pytest.raises(logitpack.InputError, match="with target inf2, not trn1"):
        model().load(tmp_path)


@pytest.mark.slow
@on_standins(cores=0)
def test_compile_says_what_to_pass_where_the_degree_depends_on_the_host(tmp_path):
    folder = config_folder(tmp_path, **LLAMA_2_13B)

    def printed(*flags):
        with mock.patch("logitpack.cli.device_commands._emit"):  # Lowering would take a minute.
            text = compile_model(folder, "--target=inf2", "--emit-hlo", tmp_path, *flags)
        return " ".join(text.split())

    assert re.search("need tp_degree=4 .* compile with tp_degree=2 ", printed())
    with (
        mock.patch.object(artifacts, "build"),
        mock.patch.object(logging.getLogger("logitpack"), "warning") as warn,
    ):
        LlamaForSampling.from_pretrained(folder, amp="bf16").cpu_compile()
    assert re.search("need tp_degree=4 .* compile with tp_degree=2 ", warn.call_args.args[0])
    assert "default tp_degree" not in printed("--tp-degree=2")
    os.environ["STANDIN_CORES"] = "2"
    assert re.search("need tp_degree=2 .* compile with tp_degree=4 ", printed())
