import threading
import time
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch
import transformers

import logitpack
from benchmarks.arithmetic import Tree
from benchmarks.commands import main
from benchmarks.contenders.ours import Ours as OursInARace
from benchmarks.contenders.remote import _run
from benchmarks.cpu import against_llama_cpp, llama_cpp
from benchmarks.cpu.gguf_files import gguf_file, step_bytes
from benchmarks.cpu.llama_cpp import LlamaCpp, Setting
from benchmarks.cpu.openvino import OpenVino
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.runner import Generation, Outcome, Runner, Scoring
from benchmarks.cpu.turns import busy_core, speed_up
from benchmarks.workloads.window import Window
from benchmarks.workloads.workload import Workload
from logitpack.families import describe
from tests.support.models import tiny_checkpoint, tiny_model
from tests.support.requests import assert_match_reference

converts = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers is too old")
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONVERTED = [
    ("llama", {"rope_parameters": LLAMA_3}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3", {"use_sliding_window": False}),
    ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    ("qwen3_5_text", {"linear_key_head_dim": 16, "linear_value_head_dim": 16}),
]


def test_no_job_shares_a_token():
    for windows in (
        Scoring.unshared("like_lambada", 25, 512).windows,
        [Window(ids, 0) for ids in Generation.unshared(32, 8, 4).prompts],
    ):
        assert len(Tree.of(windows).positions) == sum(len(each.ids) for each in windows)


def test_a_timed_run_finds_nothing_in_the_prefix_cache():
    checkpoint = str(tiny_checkpoint("llama"))
    runner, racer = Ours(checkpoint, {}), OursInARace(checkpoint, {}, False)
    for _ in range(2):
        runner.run(Scoring.unshared("like_lambada", 2, 8), None)
        runner.run(Generation.unshared(1, 8, 0), None)
        _run(racer, Workload("one", "loglikelihood", [("the cat sat on the", " mat")]), 1)
    assert runner._model.stats.tokens_cached == racer.stats().tokens_cached == 0


def test_decoding_again_reuses_the_prompts_and_repeats_every_step():
    runner, job = Ours(str(tiny_checkpoint("llama")), {}), Generation.unshared(32, 20, 3)
    first, before = runner.run(job, None), runner._model.stats.tokens_computed
    np.testing.assert_array_equal(runner.run(job, None).token_ids, first.token_ids)
    assert job.tokens < runner._model.stats.tokens_computed - before <= 32 * job.new_tokens


def test_a_turn_ends_only_when_its_threads_are_idle():
    def spin():
        while time.thread_time() < 0.05:
            pass

    runner, thread = Runner(), threading.Thread(target=spin)
    runner.run = lambda job, setting: thread.start()
    runner.take_turn(None, None)
    assert not thread.is_alive()


def test_the_busy_program_keeps_to_one_core_and_is_ended():
    before = set(psutil.Process().children())
    with busy_core():
        (program,) = set(psutil.Process().children()) - before
        assert len(program.cpu_affinity()) == 1
    assert not program.is_running()


def test_ratios_are_taken_within_a_round():
    found = speed_up([1, 10, 4], [2, 30, 4])
    assert (found["least"], found["median"], found["most"]) == (1, 2, 3)


@converts
@pytest.mark.parametrize(("family", "settings"), CONVERTED)
def test_a_converted_file_is_the_same_model(family, settings, tmp_path):
    checkpoint = tiny_checkpoint(family, **settings)
    with logitpack.load(gguf_file(str(checkpoint), "F32", tmp_path), backend="torch") as model:
        assert_match_reference(checkpoint, model.score([(list(range(3, 30)), [7, 8, 9])]))


def test_a_window_that_the_file_would_lose_is_refused(tmp_path):
    with pytest.raises(logitpack.InputError, match="give --model a GGUF file"):
        gguf_file(str(tiny_checkpoint("qwen2")), "F32", tmp_path)


@converts
def test_a_step_reads_the_head_and_the_chosen_experts(tmp_path):
    family, settings = CONVERTED[3]
    model = tiny_model(family, **settings)
    path = gguf_file(str(tiny_checkpoint(family, **settings)), "F32", tmp_path)
    architecture = describe(model.config.to_dict()).architecture
    whole = 4 * model.num_parameters(exclude_embeddings=True)
    experts = sum(each.nbytes for name, each in model.named_parameters() if "experts" in name)
    unchosen = experts * (1 - model.config.num_experts_per_tok / model.config.num_experts)
    assert step_bytes(path, architecture, 1) == pytest.approx(whole - unchosen)
    assert step_bytes(path, architecture, 1000) == whole


@pytest.mark.skipif(not find_spec("llama_cpp"), reason="llama.cpp is optional")
@pytest.mark.parametrize(("family", "settings"), CONVERTED)
def test_llama_cpp_runs_the_same_model(family, settings, tmp_path):
    checkpoint = str(tiny_checkpoint(family, **settings))
    ours, peer = Ours(checkpoint, {}), LlamaCpp(gguf_file(checkpoint, "F32", tmp_path), tmp_path)
    for job in (Generation.unshared(1, 20, 0), Generation.unshared(3, 20, 4)):
        expected = ours.run(job, None)
        for setting in peer.settings(job):
            peer.run(job, setting)
            found = peer.logprobs(job, setting, expected.token_ids)
            np.testing.assert_allclose(found, expected.logprobs, atol=1e-2)


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is optional")
def test_openvino_runs_the_same_model():
    checkpoint, job = str(tiny_checkpoint("llama")), Scoring.unshared("like_wikitext", 2, 32)
    expected, peer = Ours(checkpoint, {}).run(job, None), OpenVino(checkpoint)
    for setting in peer.settings(job):
        np.testing.assert_allclose(peer.run(job, setting).logprobs, expected.logprobs, atol=1e-4)


class InProcess:
    """Stands in for `Remote`, with transformers in the place of llama.cpp."""

    seed = 0

    def __init__(self, name, build, threads):
        self.runner = build() if name == "logitpack" else SlowPeer(self.seed)

    def call(self, method, *arguments):
        name = "run" if method is Runner.take_turn else method.__name__
        return getattr(self.runner, name)(*arguments)

    def stop(self):
        pass


class SlowPeer:
    """It gives 10 tokens a second with flash attention, and 5 without."""

    def __init__(self, seed):
        self.model = tiny_model("llama", seed)

    def info(self):
        return {"features": ["AVX2"]}

    def settings(self, job):
        return [Setting(False, False), Setting(True, False)]

    def run(self, job, setting):
        return Outcome(job.tokens / (10 if setting.flash_attention else 5))

    def logprobs(self, job, setting, token_ids):
        ids = torch.from_numpy(np.hstack([job.prompts, token_ids])).long()
        logprobs = self.model(ids[:, :-1]).logits.detach().log_softmax(-1)
        return logprobs.gather(2, ids[:, 1:, None])[:, -job.new_tokens :, 0].numpy()


@pytest.fixture
def gguf_command(monkeypatch):
    monkeypatch.setattr(against_llama_cpp, "Remote", InProcess)
    monkeypatch.setattr(llama_cpp, "library", lambda: None)
    monkeypatch.setattr("benchmarks.arithmetic.peak_flops", lambda instruction_set: 1e9)
    monkeypatch.setattr("benchmarks.arithmetic.memory_bandwidth", lambda: 1e7)
    flags = "--length 16 --context 40 --sequences 3 --seconds 0 --repeats 2 --formats F32"
    return ["gguf", "--model", str(tiny_checkpoint("llama")), *flags.split()]


@converts
def test_the_table_against_llama_cpp(bench, gguf_command):
    report, text = bench(*gguf_command)
    assert [row["job"] for row in report["rows"]] == [
        "prefill",
        "decode",
        "after 40",
        "3 sequences",
    ]
    for row in report["rows"]:
        ours, peer = row["sides"].values()
        assert peer["tokens_per_second"]["rounds"] == pytest.approx([10, 10])
        assert row["speed_up"]["median"] == pytest.approx(ours["tokens_per_second"]["median"] / 10)
    assert ours["cache_bytes_per_step"] == 2 * peer["cache_bytes_per_step"]
    share = (peer["weight_bytes_per_step"] + peer["cache_bytes_per_step"]) * 10 / 3 / 1e7
    (line,) = (each.split() for each in text.splitlines() if "3 sequences" in each)
    assert {f"{row['speed_up']['median']:.2f}x", f"{share:.0%}"} <= set(line)


@converts
def test_another_model_gets_no_speed_up(gguf_command, monkeypatch, capsys):
    monkeypatch.setattr(InProcess, "seed", 1)
    with pytest.raises(SystemExit, match="answers differ"):
        main([*gguf_command, "--jobs", "decode"])
    assert "answers differ" in capsys.readouterr().out


@converts
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--jobs long --context 6000", "lower --length or --context"),
        ("--sequences 33", "goes up to 32"),
        ("--formats Q9", "there is no format 'Q9'"),
    ],
)
def test_what_cannot_be_timed_is_refused(gguf_command, flags, message):
    with pytest.raises(SystemExit, match=message):
        main([*gguf_command, *flags.split()])


@pytest.mark.slow
def test_the_table_of_our_types(bench):
    flags = "--length 16 --repeats 1 --threads 1 --beside int8 --jobs passages,decode"
    report, text = bench("cpu", "--model", tiny_checkpoint("llama"), *flags.split())
    float32, int8 = (row["tokens_per_second"]["median"] for row in report["rows"][2:])
    (line,) = (each for each in text.splitlines() if each.split()[:2] == ["decode", "int8"])
    assert f"{int8 / float32:.2f}x" in line
    assert report["perplexity"]["int8"] == pytest.approx(report["perplexity"]["float32"], rel=0.05)
