"""Folders, and huggingface_hub's real client against a small hub on this machine."""

import pytest
from huggingface_hub import constants, hf_hub_download

import logitpack
from logitpack.checkpoints.location import Hub
from logitpack.loading import load_from_hub
from tests.checkpoints.support import assert_same_model, copied, trained
from tests.support.hub import TOKEN, local_hub, reset_sessions
from tests.support.models import tiny_checkpoint, tiny_model, tiny_tokenizer

NAME = "tests/tiny"


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path) as server:
        server.old = server.push(NAME, tiny_checkpoint("llama", None))
        server.push(NAME, tiny_checkpoint("llama", None), "step1")
        server.new = server.push(NAME, tiny_checkpoint("llama", None, seed=1), "step2")
        yield server


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny_model("llama").save_pretrained(folder, max_shard_size="100KB")
    tiny_tokenizer().save_pretrained(folder)
    assert (folder / "model.safetensors.index.json").exists()
    return folder


def load(name=NAME, **options):
    return logitpack.load(name, backend="torch", **options)


def test_all_files_come_from_one_commit(hub):
    hub.after_request = lambda: hub.branches[NAME].update(main=hub.new)  # a push during the load
    old, new, step = load(), load(), load(revision="step1")
    assert [each.info["revision"] for each in (old, new, step)] == [hub.old, hub.new, hub.old]
    assert_same_model(old, tiny_model("llama"))
    assert_same_model(new, tiny_model("llama", seed=1))
    assert step.fingerprint() == old.fingerprint() != new.fingerprint()


def test_weights_without_a_config_are_known_by_their_commit_and_not_their_branch(hub, tmp_path):
    model, fingerprints = load(), set()
    for seed in 1, 2:
        folder = copied("llama", tmp_path / f"step{seed}", tokenizer=None, seed=seed)
        for name in "config.json", "generation_config.json":
            (folder / name).unlink()
        hub.push("tests/bare", folder)
        model.update_weights("tests/bare", revision="main")
        assert_same_model(model, tiny_model("llama", seed=seed))
        fingerprints.add(model.fingerprint())
    assert len(fingerprints) == 2


def test_a_cached_commit_needs_no_request(hub):
    load(revision=hub.old)
    hub.requests.clear()
    assert_same_model(load(revision=hub.old), tiny_model("llama"))
    assert not hub.requests


def test_offline_from_the_cache(hub, tmp_path, monkeypatch):
    load()
    for marker in tmp_path.glob("*/.no_exist/*/*"):  # a downloaded snapshot has none of these
        marker.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    reset_sessions()
    hub.requests.clear()
    assert_same_model(load(), tiny_model("llama"))
    with pytest.raises(logitpack.Error, match="could not be fetched"):
        load(revision="step1")
    assert not hub.requests


def test_what_the_hub_lacks(hub):
    with pytest.raises(logitpack.InputError, match="neither a folder nor a hub repository"):
        load("tests/other")
    with pytest.raises(logitpack.InputError, match="neither a folder nor a hub repository"):
        load("three/part/name")
    with pytest.raises(logitpack.InputError, match="has no revision 'step9'"):
        load(revision="step9")


def test_what_is_not_a_models_folder(hub, tmp_path):
    config = tmp_path / "config.json"
    for name, contents, message in [
        (tmp_path, None, "has no config.json"),
        (tmp_path / "absent", None, "does not exist"),
        ("./absent", None, "does not exist"),
        ("", None, "does not exist"),
        (tiny_model("llama"), None, "use logitpack.from_transformers"),
        (tmp_path, "{", "is not valid JSON"),
        (tmp_path, "[]", "must hold a JSON object"),
        (config, "{}", "is a file; give the folder"),
    ]:
        if contents:
            config.write_text(contents)
        with pytest.raises(logitpack.InputError, match=message):
            load(name)
    assert not hub.requests


@pytest.mark.parametrize("denial", ["GatedRepo", "RepoNotFound"], ids=["gated", "private"])
@pytest.mark.parametrize("cached_by", ["logitpack", "download"])
def test_a_cached_model_needs_no_token(hub, sharded, tmp_path, denial, cached_by):
    hub.push(NAME, sharded)
    hub.denial = denial
    with pytest.raises(logitpack.InputError, match="set HF_TOKEN or pass token="):
        load()
    if cached_by == "logitpack":
        assert TOKEN not in str(load(token=TOKEN).info)
    else:  # which leaves no record of the files that the repository lacks
        for file in sharded.iterdir():
            hf_hub_download(NAME, file.name, token=TOKEN)
    for model in load(), load(tokenizer=NAME):
        assert_same_model(model, tiny_model("llama"))
        assert model.tokenizer("the cat") == tiny_tokenizer()("the cat")
    next(tmp_path.glob("*/snapshots/*/model-00002*")).unlink()
    with pytest.raises(logitpack.InputError, match="set HF_TOKEN or pass token="):
        load()


def test_the_token_reaches_the_adapter_the_tokenizer_and_updates(hub, sharded, tmp_path):
    reference = trained("llama")
    reference.save_pretrained(tmp_path / "adapter")
    hub.push("tests/adapter", tmp_path / "adapter")
    hub.push("tests/tokenizer", sharded)
    hub.denial = "GatedRepo"
    model = load(token=TOKEN, adapter="tests/adapter", tokenizer="tests/tokenizer")
    assert_same_model(model, reference)
    model.update_weights(NAME, revision="step2")
    assert_same_model(model, tiny_model("llama", seed=1))


def test_the_token_from_the_environment(hub, monkeypatch):
    hub.denial = "GatedRepo"
    with pytest.raises(logitpack.InputError, match="token=True needs a saved token"):
        load(token=True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(logitpack.InputError, match="is gated"):
        load(token=False)
    assert_same_model(load(), tiny_model("llama"))


@pytest.mark.parametrize("token", [f"{TOKEN}\n", TOKEN.encode(), f"{TOKEN}é", ""])
def test_a_malformed_token_is_refused_and_not_shown(hub, token):
    with pytest.raises(logitpack.InputError, match="token must be") as refusal:
        load(token=token)
    assert TOKEN not in str(refusal.value)


def test_another_hub_cache_and_local_files_only(hub, sharded, tmp_path):
    hub.push(NAME, sharded)
    offline = Hub(cache_dir=tmp_path / "other", local_files_only=True)
    with pytest.raises(logitpack.Error, match="local_files_only"):
        load_from_hub(NAME, offline, backend="torch")
    assert not hub.requests
    for file in sharded.iterdir():
        hf_hub_download(NAME, file.name, cache_dir=tmp_path / "other")
    hub.requests.clear()
    model = load_from_hub(NAME, offline, backend="torch")
    assert_same_model(model, tiny_model("llama"))
    assert model.tokenizer is not None
    assert not hub.requests
    assert not list(tmp_path.glob("models--*"))


def test_revisions_of_the_adapter_and_the_tokenizer(hub, tmp_path):
    for seed, branch, adds in (1, "main", None), (2, "next", "bos"):
        trained("llama", seed).save_pretrained(tmp_path / branch)
        tiny_tokenizer(adds).save_pretrained(tmp_path / branch)
        hub.push("tests/tuned", tmp_path / branch, branch)
    names = {"adapter": "tests/tuned", "tokenizer": "tests/tuned", "backend": "torch"}
    for revisions, seed, add_bos in [
        ({"adapter_revision": "next"}, 2, False),
        ({"tokenizer_revision": "next"}, 1, True),
    ]:
        model = load_from_hub(NAME, Hub(), **names, **revisions)
        assert_same_model(model, trained("llama", seed))
        assert model.info["add_bos"] == add_bos
