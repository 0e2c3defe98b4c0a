"""A Hub on loopback, which serves folders as repositories and notes the files that are fetched."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_ROUTE = re.compile(r"(?:/api/models)?/(gpt2|\w+/\w+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def _hash(text):
    return hashlib.sha1(text if isinstance(text, bytes) else text.encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.gated, self.fetched = {}, set(), set()
        self.breaking = set()  # files whose downloads end before their first byte

    def add(self, name, folder, revision="main"):
        self.repositories.setdefault(name, {}).update(dict.fromkeys([revision, _hash(str(folder))], folder))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not (route := _ROUTE.fullmatch(unquote(urlsplit(self.path).path))):
            return self._reply(404)
        name, kind, revision, file = route.groups()
        if name not in self.server.repositories:
            return self._reply(401, **{"X-Error-Code": "RepoNotFound"})
        if not (folder := self.server.repositories[name].get(revision or "main")):
            return self._reply(404, **{"X-Error-Code": "RevisionNotFound"})
        files = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
        commit = {"X-Repo-Commit": _hash(str(folder))}
        if kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _hash(data)}
                for path, data in files.items()
            ]
            return self._reply(200, json.dumps(tree).encode())
        if kind != "resolve":
            return self._reply(200, json.dumps({"id": name, "sha": _hash(str(folder))}).encode())
        if name in self.server.gated:
            return self._reply(401, **{"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._reply(404, **commit, **{"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(file)
        headers = {"ETag": f'"{_hash(files[file])}"', "Content-Length": str(len(files[file])), **commit}
        return self._reply(200, b"" if file in self.server.breaking else files[file], **headers)

    do_HEAD = do_GET

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for header in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(monkeypatch, cache):
    """While it lasts, huggingface_hub talks to it alone, with no token, and has an empty cache."""
    with MockHub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
