"""A small hub on loopback, for huggingface_hub's real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

import pytest
from huggingface_hub import constants, file_download, hf_api, utils

# Before 1.0, the client reads HF_HUB_OFFLINE only when it starts a session.
reset_sessions = getattr(utils, "reset_sessions", lambda: None)
TOKEN = "hf_test"


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        name = re.match("(?:/api/models|/api)?/((?:datasets/)?[^/]+/[^/?]+)", self.path)
        if not name or name[1] not in server.branches:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if server.denial and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": server.denial})
        if self.path.startswith("/api/datasets/"):
            return self.describe_dataset(
                name[1], unquote(self.path[name.end() :].partition("?")[0])
            )
        asked = re.fullmatch(f"/{name[1]}/resolve/([^/]+)/(.+)", self.path)
        if not asked:  # such as a listing of extra chat templates
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        commit = server.branches[name[1]].get(asked[1], asked[1])
        if commit not in server.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        server.after_request()
        path = server.commits[commit] / asked[2]
        if not path.exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, body)

    do_GET = do_POST = do_HEAD

    def describe_dataset(self, name, route):
        """Answer for the repository as a whole, or for some of its paths."""
        commit = self.server.branches[name]["main"]
        root = self.server.commits[commit]
        if route.startswith("/tree/"):
            folder = root / "/".join(route.split("/")[3:])
            if not folder.is_dir():
                return self.answer(404, {"X-Error-Code": "EntryNotFound"})
            paths = folder.glob("**/*" if "recursive=true" in self.path.lower() else "*")
        elif route.startswith("/paths-info/"):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = [root / each for each in asked["paths"] if (root / each).exists()]
        else:
            about = {"id": name.removeprefix("datasets/"), "sha": commit, "siblings": []}
            return self.answer(200, {}, json.dumps(about).encode())
        entries = [
            {"path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": commit}
            | {"type": "directory" if path.is_dir() else "file"}
            for path in paths
        ]
        return self.answer(200, {}, json.dumps(entries).encode())

    def answer(self, status, headers, body=b""):
        self.server.requests.append(self.path)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches, self.commits, self.requests = {}, {}, []
        self.denial = None  # "GatedRepo" or "RepoNotFound": the answer to requests without TOKEN
        self.after_request = lambda: None

    def push(self, name, folder, branch="main"):
        """Serve `folder` as a branch of the repository `name`, and return its commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = folder
        self.branches.setdefault(name, {})[branch] = commit
        return commit


@contextmanager
def local_hub(cache):
    """Point huggingface_hub at an empty hub, with `cache` as its cache and no saved token."""
    with _Server() as server, pytest.MonkeyPatch.context() as patch:
        server.address = address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for key, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_TOKEN_PATH": str(cache / "token"),
        }.items():
            patch.setattr(constants, key, value)
        for variable in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
            patch.delenv(variable, raising=False)
        # Both libraries share a client, which keeps the address that it was made with.
        patch.setattr(hf_api.api, "endpoint", address)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        # Before 1.0, the client keeps a copy.
        patch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url("a/b", "config.json").startswith(address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            reset_sessions()
