import os
import shutil
from pathlib import Path

import pytest
import torch

from logitpack_compiler import compiler
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError
from logitpack_compiler.lowering import lower
from logitpack_compiler.neuronx_cc import NeuronxCc
from logitpack_compiler.store import Manifest, Store
from tests.compiler.graphs import layer
from tests.standins.neuronx_cc import HEADER_BYTES, VERSION

pytestmark = pytest.mark.usefixtures("compiler_calls")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def compilations(cache, graphs=None, target="inf2", identity="model"):
    """Opens the cache anew, and checks that each program is that of its graph."""
    tool = compiler.PlainHlo() if target == "xla" else NeuronxCc(target)
    opened, graphs = CompileCache(tool, cache, identity), graphs or [layer()]
    for graph, program in zip(graphs, opened.programs(graphs), strict=True):
        expected = lower(graph)
        assert program.code[0 if target == "xla" else HEADER_BYTES :] == expected.code
        assert (program.inputs, program.outputs) == (expected.inputs, expected.outputs)
    return opened.compilations


def forbid_exports(monkeypatch):
    monkeypatch.setattr(compiler, "lower", lambda graph: pytest.fail("exported"))


@pytest.mark.parametrize("target", ["inf2", "xla"])
def test_equal_graphs_share_a_binary_and_a_warm_start_exports_nothing(cache, target, monkeypatch):
    graphs = [layer("first"), layer("second"), layer("longer", rows=8)]
    assert compilations(cache, graphs[:2], target) == 1
    assert compilations(cache, graphs[2:], target) == 1
    assert compilations(cache, graphs, target, identity="same graphs") == 0
    forbid_exports(monkeypatch)
    monkeypatch.setenv("LOGITPACK_NO_COMPILE", "1")
    assert compilations(cache, graphs, target) == 0


def test_whatever_changes_the_binary_misses(cache, monkeypatch):
    assert compilations(cache) == 1
    assert [compilations(cache, target=target) for target in ("xla", "trn1")] == [1, 1]
    assert compilations(cache, [layer(dtype=torch.bfloat16)]) == 1
    assert compilations(cache, [layer(rows=3)]) == 1
    assert compilations(cache, [layer(scale=2)], identity="other") == 1
    for variable, value in [("NEURON_CC_FLAGS", "-O2"), ("STANDIN_CC_VERSION", "2.28.0")]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert compilations(cache) == 1
    assert compilations(cache) == 0
    monkeypatch.setattr(compiler, "_lowering_digest", lambda: "a new release")
    assert compilations(cache, [layer(scale=3)]) == 1


def test_a_change_to_any_source_file_changes_the_lowering_digest(tmp_path, monkeypatch):
    source = Path(compiler.__file__).parent
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(compiler, "__file__", str(copy / "compiler.py"))
    digests = [compiler._lowering_digest.__wrapped__()]
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text() + "# A comment.\n")
        digests.append(compiler._lowering_digest.__wrapped__())
    assert len(set(digests)) == len(digests) > 1


def test_the_manifest_lists_binaries_bindings_and_weight_layouts(cache):
    compilations(cache)
    [path] = Store(cache).manifests.iterdir()
    manifest = Manifest.read(path)
    assert (manifest.target, manifest.compiler_version) == ("inf2", VERSION)
    record = manifest.graphs["layer"]
    assert Store(cache).get(record["binary"])
    weight = {"name": "layer.up", "shape": [4, 4], "dtype": "float32", "is_weight": True}
    assert record["inputs"][1] == weight
    assert record["outputs"] == record["inputs"][:1]


@pytest.mark.parametrize(("folder", "recompiles"), [("binaries", 1), ("manifests", 0)])
def test_damage_is_a_miss_and_is_repaired(cache, folder, recompiles):
    compilations(cache, target="xla")
    [path] = getattr(Store(cache), folder).iterdir()
    whole = path.read_bytes()
    newer = whole.replace(b'"format": 1', b'"format": 2', 1)
    for damaged in (whole[: len(whole) // 2], b"", whole[:-1] + b"?", newer):
        path.write_bytes(damaged)
        assert compilations(cache, target="xla") == recompiles
        assert path.read_bytes() == whole


def test_one_entry_cannot_pass_for_another(cache):
    graphs = [layer("short"), layer("long", rows=8)]
    compilations(cache, graphs, "xla")
    shutil.copyfile(*Store(cache).binaries.iterdir())
    assert compilations(cache, graphs, "xla") == 1


def test_the_switch_makes_a_compile_an_error(cache, monkeypatch, compiler_calls):
    monkeypatch.setenv("LOGITPACK_NO_COMPILE", "1")
    for target in ("inf2", "xla"):
        with pytest.raises(CompileError, match=r"no usable binary of layer.*LOGITPACK_NO_COMPILE"):
            compilations(cache, target=target)
    assert compiler_calls() == []


def test_a_copied_read_only_cache_needs_no_compiler(cache, tmp_path, monkeypatch):
    compilations(cache)
    copy = shutil.copytree(cache, tmp_path / "copy")
    shutil.rmtree(cache)
    monkeypatch.setenv("PATH", "")
    forbid_exports(monkeypatch)

    def refuse(*arguments, **keywords):  # File modes would not stop a test that runs as root.
        raise PermissionError(30, "Read-only file system")

    with monkeypatch.context() as patch:
        for function in ("mkdir", "utime", "replace", "open"):
            patch.setattr(os, function, refuse)
        opened = CompileCache(NeuronxCc(), copy, "model")
        [program] = opened.programs([layer()])
    assert program.code[HEADER_BYTES:] == lower(layer()).code
    assert opened.compilations == 0

    with pytest.raises(CompileError, match=r"binary of other, and neuronx-cc is not on PATH"):
        opened.programs([layer("other")])
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O3")
    with pytest.raises(CompileError, match=r"it lists a build by neuronx-cc 2\.28.*--optlevel=1"):
        compilations(copy)


def test_a_cache_that_cannot_be_written_warns_once_and_still_builds(cache, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "logitpack_compiler.store._log.warning", lambda *note: warnings.append(note)
    )
    cache.write_text("a file, where a folder should be")
    assert compilations(cache, [layer("short"), layer("long", rows=8)], "xla") == 2
    assert len(warnings) == 1


def test_the_cache_folder_is_the_argument_else_the_variable_else_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("LOGITPACK_CACHE_DIR", "/from/variable")
    assert (Store("/given").root, Store().root) == (Path("/given"), Path("/from/variable"))
    monkeypatch.delenv("LOGITPACK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store().root.name == "logitpack"
