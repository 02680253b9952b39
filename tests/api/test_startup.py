"""What a first score imports, and that the quick way to a tokenizer gives transformers' own."""

import gc
import json
import shutil
import subprocess
import sys
import threading
import weakref

import pytest
import transformers

import logitpack
from logitpack import loading
from logitpack.backends import choice
from logitpack.checkpoints.origin import tokenizer_rules
from logitpack.checkpoints.tokenizer import load_tokenizer
from logitpack.engine.client import EngineClient
from logitpack.imports import collector_paused
from tests.support.models import tiny_checkpoint

HEAVY = {
    "accelerate",
    "fastapi",
    "jax",
    "logitpack.backends.compiled.backend",
    "logitpack_compiler.hlo",
    "pandas",
    "pyarrow",
    "sympy",
    "torch._dynamo",
    "transformers.activations",
    "transformers.modeling_utils",
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.skipif(transformers.__version__ < "5", reason="its own imports are heavier")
def test_a_first_score_imports_no_heavy_module(folder):
    script = (
        "import sys, logitpack\n"
        "logitpack.load(sys.argv[1], device='cpu').score([('the cat', ' sat')])\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, folder], text=True).split()
    assert "tokenizers" in modules
    assert not HEAVY.intersection(modules)


@pytest.mark.parametrize(
    "in_config", [{}, {"tokenizer_class": "GPT2Tokenizer"}, {"model_name": "qwen2"}]
)
@pytest.mark.parametrize(
    "named",
    [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"],
)
def test_a_llama_gets_the_tokenizer_that_transformers_gives(folder, named, in_config):
    change(folder / "tokenizer_config.json", tokenizer_class=named)
    change(folder / "config.json", **in_config)
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert type(ours) is type(theirs)
    assert tokenizer_rules(ours) == tokenizer_rules(theirs)
    assert ours.special_tokens_map == theirs.special_tokens_map


def test_the_weights_load_while_the_tokenizer_does(folder, monkeypatch):
    has_weights = threading.Event()
    prepare, saved_tokenizer = EngineClient.prepare, loading.saved_tokenizer

    def noted(client, decode):
        prepare(client, decode)
        has_weights.set()

    def late(*arguments):
        assert has_weights.wait(20)
        return saved_tokenizer(*arguments)

    monkeypatch.setattr(EngineClient, "prepare", noted)
    monkeypatch.setattr(loading, "saved_tokenizer", late)
    assert logitpack.load(folder, backend="torch").tokenizer.eos_token == "</s>"


def test_a_damaged_tokenizer_frees_the_weights(folder, monkeypatch):
    closed = []
    monkeypatch.setattr(EngineClient, "close", lambda client: closed.append(client))
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(logitpack.InputError, match="failed to load"):
        logitpack.load(folder, backend="torch")
    assert len(closed) == 1


def test_a_damaged_tokenizer_shows_before_anything_compiles(folder, monkeypatch):
    monkeypatch.setattr(choice, "start", lambda *_: pytest.fail("the back end started"))
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(logitpack.InputError, match="failed to load"):
        logitpack.load(folder, backend="xla")


def test_the_garbage_collector_is_left_as_it_was_found():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_pause_leaves_young_garbage_to_be_collected():
    class Cycle:
        pass

    with collector_paused():
        cycle = Cycle()
        cycle.itself, reference = cycle, weakref.ref(cycle)
        del cycle
    gc.collect(1)
    assert reference() is None
