"""A compiler that crashes or emits wrong binaries gives right scores or a clear error."""

import json
import logging
import os
from unittest import mock

import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.backends.compiled import binaries
from logitpack.cli import build_app
from logitpack_compiler.store import Store
from tests.backends.neuron import parity
from tests.standins.instance import on_standins
from tests.support.configs import VOCAB
from tests.support.models import tiny_checkpoint

PAIRS = parity.branching_pairs(VOCAB, 48)
SMALL = {"backend": "neuron", "dtype": "float32", "max_length": 48, "buckets": [16], "tp_degree": 2}


class Watch:
    """Counts the compiler's runs and the comparisons with the CPU, and collects the warnings."""

    def __init__(self, folder, fault, when=""):
        self.cache, self._calls, self.notes = folder / "cache", folder / "calls", []
        self._calls.touch()
        os.environ.update(STANDIN_CC_CALLS=str(self._calls), LOGITPACK_COMPILE_JOBS="1")
        os.environ.update(STANDIN_CC_FAULT=fault, STANDIN_CC_WHEN=when)
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.notes.append(record.getMessage())
        logging.getLogger("logitpack").addHandler(handler)
        self._comparisons = binaries.compare = mock.Mock(wraps=binaries.compare)

    def load(self, checkpoint, **options):
        return logitpack.load(checkpoint, cache_dir=self.cache, **SMALL | options)

    def compiles(self):
        return [json.loads(line)["arguments"] for line in self._calls.read_text().splitlines()]

    def work(self):
        return len(self.compiles()), self._comparisons.call_count

    def retries(self):
        return [note.rpartition("trying again with ")[2] for note in self.notes if "again" in note]

    def check_two_starts(self, checkpoint, **options):
        """Both give right scores, and the second neither compiles, checks nor warns."""
        with self.load(checkpoint, **options) as model:
            parity.check_scores(model, checkpoint, PAIRS)
        before = self.work(), len(self.notes)
        with self.load(checkpoint, **options) as model:
            parity.check_scores(model, checkpoint, PAIRS)
        assert (self.work(), len(self.notes)) == before


@on_standins()
def test_a_crash_on_more_than_one_layer(tmp_path):
    watch, checkpoint = Watch(tmp_path, "fail", "layers>1"), tiny_checkpoint("llama")
    with pytest.raises(logitpack.Error, match=r"NCC_INLA001.*failed too.*leave out layers_per"):
        watch.load(checkpoint, layers_per_graph=2)
    assert not any("layer" in retry for retry in watch.retries())

    watch.notes.clear()
    watch.check_two_starts(checkpoint)
    assert watch.retries() == ["1 layer to a binary"]

    os.environ["STANDIN_MINOR_VERSION"] = "36"  # A new runtime checks the same binaries again.
    compiles, comparisons = watch.work()
    watch.load(checkpoint).close()
    assert watch.work()[0] == compiles
    assert watch.work()[1] > comparisons


@pytest.mark.slow
@on_standins()
def test_a_cache_built_around_a_lack_of_memory_runs_without_a_compiler(tmp_path):
    watch = Watch(tmp_path, "killed", "layers>2")
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=8)
    flags = ["--target=inf2", "--dtype=float32", "--max-length=48", "--buckets=16", "--tp-degree=2"]
    command = ["compile", str(checkpoint), *flags, f"--cache-dir={watch.cache}"]
    CliRunner().invoke(build_app(), command, catch_exceptions=False)
    assert watch.retries() == ["2 layers to a binary"]

    os.environ.update(PATH="", LOGITPACK_CACHE_DIR=str(tmp_path / "default"))
    read_only = lambda store: OSError() if store.root == watch.cache else None  # noqa: E731
    with mock.patch.object(Store, "write_error", read_only):
        watch.check_two_starts(checkpoint)
    assert not Store(watch.cache).records.exists()


@pytest.mark.parametrize(
    "defect",
    [
        "stale_cache",
        *(
            pytest.param(d, marks=pytest.mark.slow)
            for d in ("wrong_mask", "wrong_sum", "lost_write")
        ),
    ],
)
@on_standins()
def test_a_wrong_binary_is_rebuilt(defect, tmp_path):
    watch = Watch(tmp_path, defect, "--optlevel=1")
    watch.check_two_starts(tiny_checkpoint("llama", num_hidden_layers=1))
    assert set(watch.retries()) == {"--optlevel=2"}
    assert all("disagrees with the CPU" in note for note in watch.notes if "again" in note)


@on_standins()
def test_sampling_works_where_the_compiler_refuses_to_sort(tmp_path):
    watch = Watch(tmp_path, "fail", "sort")
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    sampling = {"temperature": 1.0, "top_k": 100, "seed": 0, "max_new_tokens": 1}
    prompts = [context for context, _ in PAIRS]
    with watch.load(checkpoint) as model, logitpack.load(checkpoint, backend="torch") as cpu:
        found, expected = (each.generate(prompts, **sampling) for each in (model, cpu))
    assert [out.token_ids.tolist() for out in found] == [out.token_ids.tolist() for out in expected]
    assert watch.retries() == ["no sorting"]


@on_standins(NEURON_CC_FLAGS="-O1")
def test_one_wrong_bucket_gives_an_error_and_the_others_still_score(tmp_path):
    watch = Watch(tmp_path, "wrong_mask", "size=41")
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    with watch.load(checkpoint, buckets=[(16, 16), (16, 41)], max_length=42) as model:
        for _ in range(2):
            with pytest.raises(logitpack.Error, match=r"prefill\.16x41 disagrees with the CPU"):
                model.score([(PAIRS[-1][0][:38], [5])])
            parity.check_scores(model, checkpoint, PAIRS[:3])
    assert not any("--optlevel=2" in arguments for arguments in watch.compiles())
