import json
import os
import re
import shutil

import pytest
import torch
from jax.extend.mlir import hlo_to_stablehlo
from typer.testing import CliRunner

import logitpack
from logitpack.backends.compiled.binaries import all_graphs
from logitpack.cli import build_app
from logitpack.loading import plan
from logitpack_compiler import costs
from logitpack_compiler.lowering import lower
from tests.standins import neuronx_cc
from tests.support.models import reference_logits, tiny_checkpoint

SMALL = {"max_length": 16, "buckets": [16]}
SMALL_FLAGS = ["--max-length", "16", "--buckets", "16"]


@pytest.fixture
def checkpoint():
    return tiny_checkpoint("llama", num_hidden_layers=1)


@pytest.fixture
def config_only(checkpoint, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(checkpoint / "config.json", tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def compile_model(config_only, tmp_path):
    def run(*flags, cache=tmp_path / "cache"):
        arguments = ["compile", config_only, "--cache-dir", cache, *SMALL_FLAGS, *flags]
        return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)

    return run


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    program = neuronx_cc.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    return program


def test_a_config_compiles_for_inf2_once_and_then_needs_no_compiler(compile_model, compiler):
    flags = ["--target", "inf2", "--tp-degree", "2"]
    first = compile_model(*flags).stdout
    assert "(bfloat16, tp_degree 2, max_length 16) for inf2" in first
    assert first.index("Memory per core") < first.index(" compiled, 0 already")
    compiler.unlink()
    again = compile_model(*flags).stdout
    assert ": 0 compiled" in again
    figures = r"(?m)^\S+ +[0-9a-f]{8} +[\d.]+ [KM]iB +25.0% +[\d,]+$"
    assert re.findall(figures, again) == re.findall(figures, first)
    assert f" in {len(re.findall(figures, again))} binaries" in again
    with pytest.raises(logitpack.Error, match=r"for inf2 at tp_degree 2.*is not on PATH"):
        compile_model(*flags, "--tp-degree", "4")


def test_each_option_that_changes_the_graphs_changes_their_identity(config_only):
    changes = [{}, {"dtype": "float32"}, {"tp_degree": 4}, {"max_length": 32}, {"buckets": [8]}]
    identities = {plan(config_only, backend="neuron", **SMALL | each).identity for each in changes}
    assert len(identities) == len(changes)


def test_any_weights_start_warm_until_a_config_value_changes_the_graphs(
    compile_model, checkpoint, config_only, tmp_path, monkeypatch
):
    compile_model("--target", "xla")
    monkeypatch.setenv("LOGITPACK_NO_COMPILE", "1")
    config = json.loads((config_only / "config.json").read_text())
    (config_only / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(logitpack.Error, match="LOGITPACK_NO_COMPILE"):
        compile_model("--target", "xla")

    monkeypatch.setattr("logitpack_compiler.compiler.lower", lambda graph: pytest.fail(graph.name))
    (config_only / "config.json").write_text(json.dumps(config | {"initializer_range": 0.5}))
    assert ": 0 compiled" in compile_model("--target", "xla").stdout
    for folder in (checkpoint, tiny_checkpoint("llama", num_hidden_layers=1, seed=1)):
        with logitpack.load(folder, backend="xla", cache_dir=tmp_path / "cache", **SMALL) as model:
            sequences = [list(range(3 + length, 3 + 2 * length)) for length in range(1, 17)]
            logits = model.logits(sequences)
            model.score([([5, 6], [7])], top_logprobs=3, entropy=True)
            assert model.stats.compilations == 0
        expected = reference_logits(folder, sequences[-1])
        torch.testing.assert_close(logits[-1], expected, atol=1e-4, rtol=0)


def test_emit_hlo_needs_no_compiler(compile_model, config_only, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = compile_model("--target", "inf2", "--generate", "--emit-hlo", tmp_path / "hlo")
    graphs = all_graphs(plan(config_only, backend="neuron", **SMALL), generate=True)
    files = list((tmp_path / "hlo").iterdir())
    assert {file.name for file in files} == {f"{graph.name}.hlo.pb" for graph in graphs}
    assert "GFLOP" in result.stdout
    for file in files:
        neuronx_cc.check_module(file.read_bytes())
        assert hlo_to_stablehlo(file.read_bytes())


def test_llama_70b_lowers_from_its_config_and_its_layers_share_a_binary(config_only):
    width, inner, tokens = 8192, 28672, 1024
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192}
    (config_only / "config.json").write_text(json.dumps(config | sizes | heads))

    options = {"tp_degree": 24, "layers_per_graph": 1, "buckets": [(tokens, 1024)]}
    engine_config = plan(config_only, backend="neuron", **options)
    layers = [
        each for each in all_graphs(engine_config) if each.name.startswith("prefill.1024x1024")
    ]
    first, last = lower(layers[0]), lower(layers[79])
    assert first.code == last.code
    neuronx_cc.check_module(first.code)
    # A rank holds 3 query heads of 128 entries, 1 key head, and 1,195 inner columns, padded.
    weights, attention = width * (2 * 4 * 128 + 3 * 1280), 2 * 3 * 128 * (tokens * 5 // 8 + 1024)
    cost = costs.count(first.code)
    assert cost.flops == 2 * tokens * (weights + attention)
    assert cost.bytes_all_reduced == 2 * tokens * width * 2


def test_hopeless_work_is_refused_before_compiling(compile_model, compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_CC_CALLS", str(tmp_path / "calls"))
    with pytest.raises(logitpack.Error, match=r"1, 2, 4"):
        compile_model("--target", "inf2", "--tp-degree", "3")
    with pytest.raises(logitpack.Error, match="choose another cache folder"):
        compile_model("--target", "inf2", cache=compiler / "under-a-file")
    assert not (tmp_path / "calls").exists()
