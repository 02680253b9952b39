"""Folders, and huggingface_hub's real client against a small hub on this machine."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download, utils

import logitpack
from tests.checkpoints.support import assert_same_model
from tests.support.models import tiny_checkpoint, tiny_model

# Before 1.0, the client reads HF_HUB_OFFLINE only when it starts a session.
reset_sessions = getattr(utils, "reset_sessions", lambda: None)
NAME, OLD, NEW = "tests/tiny", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """One repository, whose commits hold the tiny Llama with seeds 0 and 1."""

    def do_HEAD(self):
        asked = re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", self.path)
        if not asked:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = self.server.branches.get(asked[1], asked[1])
        if commit not in (OLD, NEW):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        self.server.branches["main"] = NEW  # a push, right after the first request
        path = tiny_checkpoint("llama", None, seed=int(commit == NEW)) / asked[2]
        if not path.exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, body)

    do_GET = do_HEAD

    def answer(self, status, headers, body=b""):
        self.server.requests.append(self.path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches, server.requests = {"main": OLD, "step1": OLD}, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for key, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, key, value)
        # Before 1.0, the client keeps a copy.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url(NAME, "config.json").startswith(address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        reset_sessions()


def load(name=NAME, **options):
    return logitpack.load(name, backend="torch", **options)


def test_all_files_come_from_one_commit(hub):
    old, new, step = load(), load(), load(revision="step1")
    assert [each.info["revision"] for each in (old, new, step)] == [OLD, NEW, OLD]
    assert_same_model(old, tiny_model("llama"))
    assert_same_model(new, tiny_model("llama", seed=1))
    assert step.fingerprint() == old.fingerprint() != new.fingerprint()


def test_a_cached_commit_needs_no_request(hub):
    load(revision=OLD)
    hub.requests.clear()
    assert_same_model(load(revision=OLD), tiny_model("llama"))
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
