"""Compile caches and `save()` folders that a release wrote are still listed, verified and used.

Any graph may have changed since, so each test works out from the HLO what should be reused.
The folder 0.1.0 was written by commit 1b5de80, and 77e7ba6 by the commit of that name.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.cli import build_app
from logitpack.integrations.transformers_neuronx import LlamaForSampling
from logitpack.loading import plan
from logitpack_compiler import compiler
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import HloModule
from logitpack_compiler.lowering import lower
from logitpack_compiler.neuronx_cc import NeuronxCc
from logitpack_compiler.store import Identity, Manifest, Store, difference, read_entry
from logitpack_compiler.upkeep import binaries_of
from tests.backends.neuron import parity
from tests.compiler.graphs import layer
from tests.released.record import CACHED_WITH, SAVED_WITH, SIZES
from tests.standins.instance import environment, on_standins
from tests.standins.neuronx_cc import HEADER_BYTES
from tests.support.models import tiny_checkpoint

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/saved"))
EARLIER_RELEASES = ["0.1.0", "77e7ba6"]  # Their source differs from today's.
PAIRS = parity.branching_pairs(SIZES["vocab_size"], 16)


def checkpoint(**changes):
    return tiny_checkpoint("llama", None, **SIZES | changes)


def drop_in(name=None, **options):
    options = {"backend": "neuron"} | SAVED_WITH | options
    return LlamaForSampling.from_pretrained(name or checkpoint(), **options)


def copy_of(name, tmp_path, release="0.1.0"):
    return shutil.copytree(HERE / release / name, tmp_path / name)


def compiler_of(release):
    """The version of the stand-in that built the release's binaries."""
    [manifest] = Manifest.read_all(Store(HERE / release / "saved"))
    return manifest.compiler_version


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_hlo(name, release="0.1.0"):
    """The stand-in compiler's NEFF is a header followed by the HLO."""
    store = Store(HERE / release / name)
    skipped = HEADER_BYTES if name == "saved" else 0
    [manifest] = (each for each in Manifest.read_all(store) if each.target != "torch-neuronx")
    return {read_entry(path)[skipped:] for path in binaries_of(manifest, store)}


def cache_command(command, folder):
    result = CliRunner().invoke(build_app(), ["cache", command, "--cache-dir", str(folder)])
    assert result.exit_code == 0, result.output
    return result.stdout


@contextmanager
def watching(change=lambda program: program):
    """Gives the set of HLO that is lowered meanwhile, and the list of notes that are logged."""
    lowered, notes, handler = set(), [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: notes.append(record.getMessage())

    def noting(graph):
        program = change(lower(graph))
        lowered.add(program.code)
        return program

    logging.getLogger("logitpack.compiler").addHandler(handler)
    try:
        with mock.patch.object(compiler, "lower", noting):
            yield lowered, notes
    finally:
        logging.getLogger("logitpack.compiler").removeHandler(handler)


@contextmanager
def read_only(folder):
    """File modes would not stop a test that runs as root."""

    def guarded(function, writes=lambda *arguments, **keywords: True):
        def call(path, *arguments, **keywords):
            if str(path).startswith(str(folder)) and writes(*arguments, **keywords):
                raise OSError(30, "Read-only file system")
            return function(path, *arguments, **keywords)

        return call

    opening = guarded(Path.open, lambda mode="r", *_, **__: "r" not in mode)
    functions = {name: guarded(getattr(os, name)) for name in ("open", "replace", "utime")}
    with mock.patch.multiple(os, **functions), mock.patch.object(Path, "open", opening):
        yield


def with_other_hlo_for_the_layers(program):
    """Graphs that take few tensors, such as the head's, keep their HLO."""
    module = HloModule.FromString(program.code)
    module.name = "changed"
    return replace(program, code=module.SerializeToString()) if len(program.inputs) > 5 else program


def load_saved(folder, **options):
    model = drop_in(**options)
    model.load(folder)
    model.to_neuron()
    return model.runtime


def load_cached(folder, backend="xla"):
    return logitpack.load(checkpoint(), backend=backend, cache_dir=folder, **CACHED_WITH)


def check_opening(load, folder, release, change=lambda program: program):
    """Returns how many binaries were rebuilt."""
    before = contents(folder)
    with watching(change) as (lowered, notes), load(folder) as model:
        parity.check_scores(model, checkpoint(), PAIRS)
        rebuilt = len(lowered - stored_hlo(folder.name, release))
        assert lowered
        assert model.stats.compilations == rebuilt
    counts = f"{len(lowered) - rebuilt} of the binaries needed now can be reused, and {rebuilt} "
    upgrade_notes = [note for note in notes if "another release" in note]
    assert [counts in note for note in upgrade_notes] == ([True] if rebuilt else [])
    assert before.items() <= contents(folder).items()
    assert "all sound" in cache_command("verify", folder)
    return rebuilt


@pytest.mark.parametrize("release", RELEASES)
def test_they_are_listed_and_verified_and_pruning_keeps_them(release, tmp_path):
    cache, saved = copy_of("cache", tmp_path, release), copy_of("saved", tmp_path, release)
    before = contents(tmp_path)
    rows = [row.split() for row in cache_command("list", cache).splitlines()[1:-1]]
    label = ["tiny-llama", "(float32,", "tp_degree", "1,", "max_length", "16)"]
    assert [row[:7] for row in rows] == [[*label, "torch-neuronx"], [*label, "xla"]]
    assert " inf2 " in cache_command("list", saved)
    for folder, manifests in [(cache, 2), (saved, 1)]:
        counts = f"{len(list(folder.rglob('*.bin')))} binaries and {manifests} manifests"
        assert f"{counts}, all sound" in cache_command("verify", folder)
        assert "removed 0 entries" in cache_command("prune", folder)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("name", "tool"), [("cache", compiler.PlainHlo), ("saved", NeuronxCc)])
def test_unchanged_hlo_is_found_in_a_read_only_copy_with_no_compiler(
    name, tool, release, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("NEURON_CC_FLAGS", raising=False)
    folder, program = copy_of(name, tmp_path, release), lower(layer())
    before = contents(folder)
    for hlo in stored_hlo(name, release):
        as_released = mock.patch.object(compiler, "lower", return_value=replace(program, code=hlo))
        with read_only(folder), watching() as (_, notes), as_released:
            building = CompileCache(tool(), folder, "a later release", must_store=True)
            [found] = building.programs([layer()])
        assert found.code.endswith(hlo)
        assert building.compilations == 0
        is_old = tool is NeuronxCc and release == "0.1.0"  # It used neuronx-cc 2.27.
        assert ["has faults" in note for note in notes] == ([True] if is_old else [])
    assert contents(folder) == before


def test_with_no_compiler_the_error_says_that_the_release_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("NEURON_CC_FLAGS", raising=False)
    identity = plan(checkpoint(), backend="neuron", tp_degree=2, **CACHED_WITH).identity
    with pytest.raises(CompileError, match=r"another release .* 1 must be rebuilt.*not on PATH"):
        CompileCache(NeuronxCc(), copy_of("saved", tmp_path), identity).programs([layer()])


@pytest.mark.parametrize("release", EARLIER_RELEASES)
def test_changed_hlo_is_rebuilt_once_and_the_rest_is_reused(release, tmp_path, monkeypatch):
    folder = copy_of("cache", tmp_path, release)
    assert check_opening(load_cached, folder, release, with_other_hlo_for_the_layers) > 0
    monkeypatch.setenv("LOGITPACK_NO_COMPILE", "1")
    with watching() as (lowered, notes), load_cached(folder):
        assert (lowered, notes) == (set(), [])


@pytest.mark.parametrize("release", EARLIER_RELEASES)
@on_standins()
def test_a_read_only_saved_folder_is_rebuilt_once_in_the_ordinary_cache(release, tmp_path):
    folder = copy_of("saved", tmp_path, release)
    os.environ["STANDIN_CC_VERSION"] = compiler_of(release)
    os.environ["LOGITPACK_CHECK_BINARIES"] = "0"  # The scores are compared with transformers.
    os.environ["LOGITPACK_CACHE_DIR"] = str(tmp_path / "ordinary")
    with read_only(folder):
        assert check_opening(load_saved, folder, release, with_other_hlo_for_the_layers) > 0
        os.environ["LOGITPACK_NO_COMPILE"] = "1"
        with load_saved(folder) as model:
            parity.check_scores(model, checkpoint(), PAIRS)
    assert len(contents(folder)) == len(contents(HERE / release / "saved"))


@on_standins(STANDIN_CC_VERSION=compiler_of("0.1.0"))
def test_traces_are_rebuilt_with_a_note_and_kept(tmp_path):
    """That release did not record what its traces compute, so none is known to be unchanged."""
    folder = copy_of("cache", tmp_path)
    before = contents(folder)
    with watching() as (_, notes), load_cached(folder, "torch-neuronx") as model:
        parity.check_scores(model, checkpoint(), PAIRS)
        [note] = [note for note in notes if "another release" in note]
        assert f"can be reused, and {model.stats.compilations} must be rebuilt" in note
    assert before.items() <= contents(folder).items()
    assert "all sound" in cache_command("verify", folder)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"intermediate_size": 72}, {}, "another model, with .*70, not 72"),
        ({"num_hidden_layers": 2}, {}, "another model, with 1 layers, not 2"),
        ({"rms_norm_eps": 1e-5}, {}, "another model, with .*1e-06, not 1e-05"),
        ({}, {"amp": "bf16"}, "with dtype float32, not bfloat16"),
        ({}, {"tp_degree": 1}, "with tp_degree 2, not 1"),
        ({}, {"n_positions": 32}, "with max_length 16, not 32"),
        ({}, {"backend": "xla"}, "with backend neuron, not xla"),
    ],
)
def test_a_real_mismatch_is_refused(changes, options, message, tmp_path):
    with pytest.raises(logitpack.InputError, match=message):
        drop_in(checkpoint(**changes), **options).load(copy_of("saved", tmp_path))


@on_standins(STANDIN_CC_VERSION=compiler_of("0.1.0"))
def test_a_saved_folder_outlives_its_first_manifest(tmp_path):
    os.environ["LOGITPACK_CHECK_BINARIES"] = "0"
    folder = copy_of("saved", tmp_path)
    [first] = Store(folder).manifests.iterdir()
    first.write_bytes(first.read_bytes()[:-1])
    with watching() as (lowered, _), load_saved(folder) as model:
        assert model.stats.compilations == len(lowered - stored_hlo("saved"))
    with pytest.raises(logitpack.InputError, match="another model"):
        drop_in(checkpoint(intermediate_size=72)).load(folder)


def test_every_family_is_recognised_and_told_from_the_others(tmp_path):
    """If this fails, a field of the architecture has changed its meaning: see contributing.md."""
    released, current = {}, {}
    for name, entry in json.loads((HERE / "0.1.0" / "identities.json").read_text()).items():
        (tmp_path / "config.json").write_text(json.dumps(entry["config"]))
        released[name] = Identity.parse(entry["identity"]).model
        current[name] = Identity.parse(plan(tmp_path, backend="xla").identity).model
    assert {name: difference(released[name], current[name]) for name in released} == dict.fromkeys(
        released
    )
    families = [name for name in released if "-" not in name]
    for name in families:
        alike = [other for other in families if not difference(released[other], current[name])]
        assert alike == [name]


# Imports logitpack from the folder in argv[1], though an editable install has a finder of its own.
_AS_A_LATER_RELEASE = """
import os, sys
from importlib.machinery import PathFinder

class Copy:
    def find_spec(name, path=None, target=None):
        if name.split(".")[0] == "logitpack":
            return PathFinder.find_spec(name, [os.path.join(sys.argv[1], *name.split(".")[:-1])])

sys.meta_path.insert(0, Copy)
sys.path.insert(0, sys.argv[1])
from tests.released.test_compiled import open_as_a_later_release
open_as_a_later_release(*sys.argv[1:])
"""


def open_as_a_later_release(source, work):
    from logitpack import layers

    assert layers.__file__.startswith(source)
    assert version("logitpack") == "99.0"
    work = Path(work)
    check_opening(load_saved, copy_of("saved", work), "0.1.0")
    check_opening(load_cached, copy_of("cache", work), "0.1.0")

    os.environ["LOGITPACK_NO_COMPILE"] = "1"
    with watching() as (lowered, notes), load_saved(work / "today", backend="xla") as model:
        parity.check_scores(model, checkpoint(), PAIRS)
    assert lowered, "the change to layers/ went unnoticed"
    assert notes == []
    assert len(list(Manifest.read_all(Store(work / "today")))) == 2


@pytest.mark.slow
def test_they_open_after_a_comment_in_layers_and_a_new_version_number(tmp_path):
    """So does a folder saved just before the change, all of whose binaries are reused."""
    drop_in(backend="xla").save(tmp_path / "today")
    source = tmp_path / "source"
    shutil.copytree(Path(logitpack.__file__).parent, source / "logitpack")
    with (source / "logitpack" / "layers" / "__init__.py").open("a") as file:
        file.write("# A comment.\n")
    (source / "logitpack-99.0.dist-info").mkdir()
    (source / "logitpack-99.0.dist-info" / "METADATA").write_text(
        "Name: logitpack\nVersion: 99.0\n"
    )
    command = [sys.executable, "-c", _AS_A_LATER_RELEASE, source, tmp_path]
    run = subprocess.run(
        command,
        env=environment(STANDIN_CC_VERSION=compiler_of("0.1.0")),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
