"""Small tokenizers, and a Hugging Face hub on loopback that serves folders."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from support.tiny_models import VOCAB, tiny_model, transformers

NAME = "tiny/model"


def tiny_tokenizer(word="w", size=VOCAB, template="{{ messages[0].content }} w9"):
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({f"{word}{n}": n for n in range(size)}, unk_token=f"{word}0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token=f"{word}2", chat_template=template)


def save_source(folder, word="w", max_shard_size=10**9, **changes):
    model = tiny_model(**changes).eval()
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer(word).save_pretrained(folder)
    return model


class Hub(ThreadingHTTPServer):
    """Serves `NAME`, with a folder for each branch. `delays` has the seconds to wait for paths with these endings."""

    def __init__(self, branches, token):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {branch: hashlib.sha1(branch.encode()).hexdigest() for branch in branches}
        self.folders = {self.commits[branch]: folder for branch, folder in branches.items()}
        self.url, self.token = f"http://127.0.0.1:{self.server_port}", token
        self.delays, self.requests = {}, []

    def handle_error(self, request, client_address):
        """A client may give up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append((self.command, path))
        time.sleep(sum(delay for end, delay in hub.delays.items() if path.endswith(end) and self.command == "GET"))
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._answer(401, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, *rest = [*path.partition(NAME)[2].split("/")[1:], "", ""]
        commit = hub.commits.get(revision or "main", revision)
        folder = hub.folders[commit]
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            return self._answer(200, json.dumps(tree).encode())
        if kind != "resolve":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, json.dumps(info).encode())
        if (name := "/".join(rest).strip("/")) not in files:
            return self._answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{ids[name]}"'})

    do_HEAD = do_GET

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(token=None, **branches):
    with Hub(branches, token) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def client_of(url, cache):
    """Point this process's downloads at a `Hub`, with a cache of their own and no stored token."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(f"huggingface_hub.constants.{name}", value)
        yield
