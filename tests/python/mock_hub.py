"""A hub on 127.0.0.1 that serves the /resolve/ route as the real one does: small files after a redirect within the
hub, and weights after a redirect to storage, which here is a second port. It also lists a model's files."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MODEL = "acme/tiny"


def etag_of(data):
    return hashlib.sha256(data).hexdigest()


@dataclass
class Request:
    server: str  # "hub" or "storage"
    method: str
    name: str
    authorization: str | None
    range: str | None


@dataclass
class MockHub:
    address: str = ""
    storage_address: str = ""
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    token: str | None = None  # gates the model
    outages: list = field(default_factory=list)  # statuses that the hub answers with first
    forged_headers: dict = field(default_factory=dict)
    cuts: list = field(default_factory=list)  # for the first downloads from storage, the bytes sent before hanging up
    obeys_ranges: bool = True
    lists_files: bool = True  # some mirrors do not
    stored_instead: bytes | None = None

    def publish(self, folder, revision="main"):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*.*"))}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def downloads(self):
        return {request.name for request in self.requests if request.method == "GET"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, headers=None, body=b"", cut=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may want only the start
                self.wfile.write(body[:cut])

    def do_GET(self):
        hub, role = self.server.hub, self.server.role
        if hub.lists_files and (listing := re.fullmatch(f"/api/models/{MODEL}/revision/(.+)", self.path)):
            return self.send_listing(hub, listing[1])
        route = re.fullmatch(r"(/direct)?/(.+)/resolve/([^/]+)/(.+)", self.path)
        if not route:
            return self.answer(404)
        direct, model, revision, name = (unquote(part or "") for part in route.groups())
        hub.requests.append(Request(role, self.command, name, self.headers["Authorization"], self.headers["Range"]))
        commit = hub.refs.get(revision, revision)
        if role == "storage" and self.command == "HEAD":  # huggingface_hub takes any port of the host for the hub
            return self.send_file(hub, commit, name, direct=True)
        if role == "storage":
            return self.send_weights(hub, hub.stored_instead or hub.commits[commit][name])
        if hub.outages:
            return self.answer(hub.outages.pop())
        if model != MODEL:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        return self.send_file(hub, commit, name, direct)

    def do_HEAD(self):
        self.do_GET()

    def send_listing(self, hub, commit):
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        siblings = [{"rfilename": name} for name in hub.commits[commit]]
        return self.answer(200, body=json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())

    def send_file(self, hub, commit, name, direct):
        headers = {"X-Repo-Commit": commit}
        if (data := hub.commits[commit].get(name)) is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if direct:
            return self.answer(200, headers | {"ETag": f'W/"{etag_of(data)}"'} | hub.forged_headers, data)
        headers["X-Linked-Etag"] = f'"{etag_of(data)}"'
        if name.endswith((".safetensors", ".gguf")):
            return self.answer(302, headers | {"X-Linked-Size": len(data), "Location": hub.storage_address + self.path})
        return self.answer(307, headers | {"Location": "/direct" + self.path}, b"Temporary Redirect")

    def send_weights(self, hub, data):
        cut = hub.cuts.pop(0) if hub.cuts else None
        if not (self.headers["Range"] and hub.obeys_ranges):
            return self.answer(200, body=data, cut=cut)
        first = int(re.fullmatch(r"bytes=(\d+)-", self.headers["Range"])[1])
        return self.answer(206, {"Content-Range": f"bytes {first}-{len(data) - 1}/{len(data)}"}, data[first:], cut)


@contextmanager
def listen(hub, role):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, server.role = hub, role
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def mock_hub():
    hub = MockHub()
    with ExitStack() as stack:
        hub.address = stack.enter_context(listen(hub, "hub"))
        hub.storage_address = stack.enter_context(listen(hub, "storage"))
        yield hub
