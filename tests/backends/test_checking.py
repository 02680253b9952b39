"""The check against the CPU, on XLA: it passes right binaries, and leaves no trace.

The tests in mutation/ spoil the HLO. The faults here depend on a launch's data or weights.
"""

import re
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch

import logitpack
from logitpack.backends.compiled import binaries, snapshot
from logitpack.backends.compiled.builds import builds
from logitpack.backends.compiled.check import compare
from logitpack.backends.compiled.view import StaticView
from logitpack.backends.devices.xla import XlaDevice
from logitpack_compiler.records import CheckRecords, Verdict
from logitpack_compiler.store import Store
from tests.support.configs import FAMILIES, VOCAB
from tests.support.models import tiny_checkpoint, tiny_encoder, tiny_model
from tests.support.requests import assert_match_reference, random_ids

SMALL = {"backend": "xla", "max_length": 48, "buckets": [16]}
RARE = [7, 7, 7, 7]  # No probe starts with these ids.


@pytest.fixture(scope="module")
def unchecked_cache(tmp_path_factory):
    """It holds the first binaries of the usual two models, and no record of a check."""
    folder = tmp_path_factory.mktemp("unchecked")
    for checkpoint in (tiny_checkpoint("llama", num_hidden_layers=1), tiny_checkpoint("llama")):
        logitpack.load(checkpoint, cache_dir=folder, **SMALL).close()
    return folder


@pytest.fixture
def faults(monkeypatch, tmp_path, unchecked_cache):
    """Turns checking on, and gives the fault of every comparison, which is None for a pass."""
    found = []

    def noting(*arguments):
        comparison = compare(*arguments)
        found.append(comparison.fault)
        return comparison

    shutil.copytree(unchecked_cache, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", "1")
    monkeypatch.setenv("LOGITPACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binaries, "compare", noting)
    return found


def spoil(monkeypatch, output, is_spoilt, change=lambda tensor: tensor.mul_(2)):
    """`is_spoilt` takes the name of a graph that has just run, and the ids of its pack."""
    run = XlaDevice.run

    def spoiling(device, name):
        run(device, name)
        if is_spoilt(name, device.read("batch", 0)[: len(RARE)].tolist()):
            change(tensor := device.read(output, 0))
            device.write(output, [tensor])

    monkeypatch.setattr(XlaDevice, "run", spoiling)


def only_the_usual_build(monkeypatch):
    monkeypatch.setattr(binaries, "builds", lambda *given: islice(builds(*given), 1))


def test_a_check_in_the_middle_of_a_call_disturbs_nothing(faults, monkeypatch):
    monkeypatch.setattr(snapshot, "_SPILL_BYTES", 1)
    checkpoint, ids = tiny_checkpoint("llama", num_hidden_layers=1), random_ids(40)
    with logitpack.load(checkpoint, **SMALL | {"buckets": [(16, 16), 16]}) as model:
        counts = [len(faults)]
        assert_match_reference(checkpoint, model.score([(ids[:1], ids[1:])], top_logprobs=3))
        counts.append(len(faults))
        assert_match_reference(checkpoint, model.generate([ids], max_new_tokens=3))
        assert model.stats.tokens_cached > 0
    assert 0 < counts[0] < counts[1] < len(faults)
    assert set(faults) == {None}


@pytest.mark.slow
def test_warming_up_leaves_only_the_first_real_packs_to_check(faults, caplog):
    def use(model):
        model.reset_prefix_cache()
        model.score([([5, 6], [7])], top_logprobs=5, entropy=True)
        model.hidden_states([[5, 6]])
        model.generate([[5, 6]], max_new_tokens=2, eos_token_ids=[], temperature=1.0, seed=0)

    with logitpack.load(tiny_checkpoint("llama", num_hidden_layers=1), **SMALL) as model:
        model.warm_up(generate=True)
        compilations = model.stats.compilations
        with caplog.at_level("INFO", "logitpack"):
            for _ in range(binaries.REPLAYS):
                use(model)
        assert "replaying" in caplog.text
        assert "checking" not in caplog.text
        count = len(faults)
        use(model)
        assert (len(faults), model.stats.compilations) == (count, compilations)


def test_a_bucket_that_is_wrong_in_every_build_gives_way_to_a_larger(faults, monkeypatch, caplog):
    spoil(monkeypatch, "hidden", lambda name, _: name.startswith("prefill.16x32"))
    only_the_usual_build(monkeypatch)
    checkpoint, ids = tiny_checkpoint("llama", num_hidden_layers=1), random_ids(40)
    with logitpack.load(checkpoint, **SMALL | {"buckets": [(16, 16), (16, 32), 16]}) as model:
        for tokens in (ids, ids[::-1]):
            assert_match_reference(checkpoint, model.score([(tokens[:1], tokens[1:])]))
    assert caplog.text.count("going on with the larger bucket 16:48") == 1


@pytest.mark.parametrize(("graph", "output"), [("prefill", "hidden"), ("mean", "selected")])
def test_an_encoder_goes_on_without_a_wide_bucket_that_is_wrong(
    graph, output, faults, monkeypatch, caplog
):
    """Only the last row is wrong, and only by a twentieth."""
    folder = tiny_encoder("bert", num_hidden_layers=1)
    inputs = [random_ids(64, seed) for seed in range(256)]
    expected = logitpack.load(folder, backend="torch", dtype="float32").embed(inputs)
    wrong = f"{graph}.2048"
    spoil(monkeypatch, output, lambda name, _: name.startswith(wrong), lambda x: x[-1].mul_(1.05))
    only_the_usual_build(monkeypatch)
    with logitpack.load(folder, backend="xla") as model:
        assert set(faults) == {None}
        torch.testing.assert_close(model.embed(inputs), expected, atol=1e-4, rtol=0)
    assert "going on without the optional bucket 2048:128" in caplog.text


def test_a_fault_that_only_a_real_pack_shows_is_mended_and_remembered(faults, monkeypatch, caplog):
    spoil(monkeypatch, "hidden", lambda name, ids: name == "prefill.16x48" and ids == RARE)
    checkpoint = tiny_checkpoint("llama")
    with logitpack.load(checkpoint, **SMALL) as model:
        assert set(faults) == {None}
        assert_match_reference(checkpoint, model.score([(RARE, [5, 6])]))
    assert "on a real pack" in caplog.text
    assert "trying again with 1 layer to a binary" in caplog.text

    # With its layers held together, the next start has only that binary, and must not use it.
    monkeypatch.setattr(binaries.Binaries, "_history_key", lambda *_: "forgotten")
    only_the_usual_build(monkeypatch)
    for setting in ("1", "again"):
        monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", setting)
        with pytest.raises(logitpack.Error, match="on a real pack") as refusal:
            logitpack.load(checkpoint, **SMALL)
    Path(re.search(r"remembered in (\S+\.record)", str(refusal.value))[1]).unlink()
    logitpack.load(checkpoint, **SMALL).close()


def test_a_failed_probe_outweighs_an_earlier_pass(faults, monkeypatch):
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    only_the_usual_build(monkeypatch)
    logitpack.load(checkpoint, **SMALL).close()
    spoil(monkeypatch, "hidden", lambda name, _: name.startswith("prefill"))
    for setting in ("again", "1"):
        monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", setting)
        with pytest.raises(logitpack.Error, match="disagrees with the CPU"):
            logitpack.load(checkpoint, **SMALL)


@pytest.mark.parametrize("head", ["untied", "tied", "parted"])
def test_a_head_that_is_wrong_only_when_a_rare_token_is_best(head, faults, monkeypatch):
    """The token's weights are so small that only a hidden state that points at it makes it best."""
    source = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=head == "tied")
    source.config.tie_word_embeddings = head != "untied"
    rare, weight = VOCAB - 2, source.lm_head.weight.data
    weight[rare] *= 0.6 * weight.norm(dim=1).mean() / weight[rare].norm()
    logitpack.from_transformers(source, **SMALL).close()
    assert set(faults) == {None}

    def misname(summary):
        summary[summary[:, -1] == rare, -1] = 0

    spoil(monkeypatch, "summary", lambda name, _: name.startswith("reduce"), misname)
    only_the_usual_build(monkeypatch)
    monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", "again")
    with pytest.raises(logitpack.Error, match="the logit of a top id"):
        logitpack.from_transformers(source, **SMALL)


def with_nan_embedding(folder, token):
    model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[token] = torch.nan
    model.save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("is_in_probe", [True, False])
def test_a_comparison_of_nan_is_no_pass(is_in_probe, faults, monkeypatch, tmp_path, caplog):
    token = VOCAB - 1 if is_in_probe else 100
    spoil(monkeypatch, "hidden", lambda name, ids: name.startswith("prefill") and ids == RARE)
    only_the_usual_build(monkeypatch)
    with logitpack.load(with_nan_embedding(tmp_path, token), **SMALL) as model:
        assert ("every pack will be compared" in caplog.text) == is_in_probe
        for first in range(binaries.REPLAYS):
            if is_in_probe:
                model.score([([first], [5])])
            else:
                with pytest.raises(logitpack.Error, match="NaN"):
                    model.score([([token], [5])])
        with pytest.raises(logitpack.Error, match="on a real pack"):
            model.score([(RARE, [5])])


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), logitpack.Error("no transfer")])
def test_a_probe_that_is_cut_short_leaves_no_keys_behind(stop, faults, monkeypatch):
    def write(device, name, shards, write=XlaDevice.write):
        if name.startswith("cache."):
            raise stop
        write(device, name, shards)

    checkpoint, ids = tiny_checkpoint("llama", num_hidden_layers=1), random_ids(12)
    with logitpack.load(checkpoint, **SMALL | {"buckets": [(16, 16), 16]}) as model:
        model.score([(ids, [5])])
        with monkeypatch.context() as patch:
            patch.setattr(XlaDevice, "write", write)
            with pytest.raises((KeyboardInterrupt, RuntimeError)):
                model.warm_up()
        assert_match_reference(checkpoint, model.score([([*ids, 9], [6])]))


def test_the_packs_of_a_selftest_leave_the_replays_to_the_user(faults, monkeypatch):
    checkpoint, counts = tiny_checkpoint("llama", num_hidden_layers=1), []
    for setting in ("again", "1", "1"):
        monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", setting)
        with logitpack.load(checkpoint, **SMALL) as model:
            faults.clear()
            for first in range(binaries.REPLAYS + 1):
                model.score([([first], [5])])
        counts.append(len(faults))
    assert counts == [3 * binaries.REPLAYS, 3 * binaries.REPLAYS, 0]  # layers, commit and head


def test_a_commit_that_damages_another_request_is_undone(faults, monkeypatch, caplog):
    spoil(monkeypatch, "cache.0", lambda name, ids: name == "commit.16" and ids == RARE)
    checkpoint, ids = tiny_checkpoint("llama"), random_ids(12)
    with logitpack.load(checkpoint, **SMALL) as model:
        model.score([(ids, [5])])
        assert_match_reference(checkpoint, model.score([(RARE, [5, 6])]))
        assert_match_reference(checkpoint, model.score([([*ids, 9], [6])]))
        assert model.stats.tokens_cached >= len(ids)
    assert "rows of cache.0 are wrong" in caplog.text


def test_the_last_range_of_layers_is_checked_too(faults, monkeypatch):
    spoil(monkeypatch, "hidden", lambda name, _: "layers2-2" in name)
    only_the_usual_build(monkeypatch)
    with pytest.raises(logitpack.Error, match="layers2-2 disagrees with the CPU"):
        logitpack.load(tiny_checkpoint("llama", num_hidden_layers=3), **SMALL, layers_per_graph=1)


def test_one_value_that_is_not_finite_is_a_fault(faults, monkeypatch):
    spoil(
        monkeypatch,
        "hidden",
        lambda name, _: name.startswith("prefill"),
        lambda hidden: hidden[9, 3].fill_(torch.nan),
    )
    only_the_usual_build(monkeypatch)
    with pytest.raises(logitpack.Error, match="a row of hidden is not finite"):
        logitpack.load(tiny_checkpoint("llama", num_hidden_layers=1), **SMALL, dtype="bfloat16")


def test_a_wrong_choice_of_experts_is_found_though_the_cpu_follows_it(faults, monkeypatch):
    right = StaticView.top_experts

    def without_the_best(view, index, logits, k):
        if f"experts.{index}" in view._table:
            return right(view, index, logits, k)
        best, chosen = (each[:, 1:] for each in right(view, index, logits, k + 1))
        view._table[f"experts.{index}"] = chosen.int()
        return best, chosen

    monkeypatch.setattr(StaticView, "top_experts", without_the_best)
    only_the_usual_build(monkeypatch)
    with pytest.raises(logitpack.Error, match=r"a token's choice in experts\.0 is off by .* nats"):
        logitpack.load(tiny_checkpoint("mixtral", num_hidden_layers=1), **SMALL, dtype="bfloat16")


def test_xla_is_not_checked_by_default(faults, monkeypatch):
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    monkeypatch.delenv("LOGITPACK_CHECK_BINARIES")
    logitpack.load(checkpoint, **SMALL).close()
    assert faults == []
    monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", "yes")
    with pytest.raises(logitpack.InputError, match="must be 0, 1 or again"):
        logitpack.load(checkpoint, **SMALL)


def use_every_kind_of_graph(model, ids):
    for top_logprobs in (0, 5, 100):
        model.score([(ids[:2], ids[2:3])], top_logprobs=top_logprobs)
        model.score([(ids[:1], ids[1:])], top_logprobs=top_logprobs)
    model.generate([ids[:9]], max_new_tokens=4, eos_token_ids=[], return_logits=True)


@pytest.mark.slow
@pytest.mark.parametrize("tp_degree", [1, 2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("family", "quantization"), [*((name, None) for name in FAMILIES), ("qwen3_5_moe_text", "int8")]
)
def test_rounding_raises_no_false_alarm(family, quantization, dtype, tp_degree, faults):
    options = SMALL | {"dtype": dtype, "tp_degree": tp_degree, "quantization": quantization}
    with logitpack.load(tiny_checkpoint(family), **options) as model:
        use_every_kind_of_graph(model, random_ids(47))
    assert set(faults) == {None}


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("tp_degree", [1, 2])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_weights_raise_no_false_alarm(name, tp_degree, faults):
    options = {"dtype": "bfloat16", "tp_degree": tp_degree, "max_length": 256, "buckets": [64]}
    text = "The library stays open, but its hours are cut.\n\ndef add(a, b):\n    return a + b\n"
    with logitpack.load(name, backend="xla", **options) as model:
        use_every_kind_of_graph(model, model.tokenizer.encode(text * 5))
    assert set(faults) == {None}


@pytest.mark.slow
@pytest.mark.hub
def test_rows_that_round_alike_raise_no_false_alarm(faults, monkeypatch):
    monkeypatch.setattr(binaries, "REPLAYS", 100)
    options = {"dtype": "bfloat16", "max_length": 128, "buckets": [32]}
    with logitpack.load("EleutherAI/pythia-70m", backend="xla", **options) as model:
        for text in (" the", "0", " ", "=", " a"):
            ids = model.tokenizer.encode(text)[-1:]
            model.score([(ids * 60, ids * 3)])
    assert set(faults) == {None}


def test_a_verdict_holds_for_one_runtime_and_a_fault_outweighs_a_pass(faults, tmp_path):
    store, passed = Store(tmp_path), Verdict(probed=True, replays=1)
    CheckRecords(store, "libnrt 1").write("digest", passed)
    records = CheckRecords(store, "libnrt 1")
    assert records.read("digest") == passed
    assert CheckRecords(store, "libnrt 2").read("digest") == Verdict()
    assert CheckRecords(store, "libnrt 1", afresh=True).read("digest") == Verdict()

    records.write("digest", passed, lasting=False)
    CheckRecords(store, "libnrt 1").write("digest", Verdict(fault="wrong"))
    assert records.read("digest").fault == "wrong"
