"""A small stand-in for the Hugging Face hub on loopback, which can misbehave as real networks do."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from typing import Any
from urllib.parse import urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions: dict[str, dict[str, dict[str, bytes]]] = {}  # by hub id, then by commit, the newest last
        self.token: str | None = None  # makes every model gated
        self.lists_sizes = True
        self.lists_commits = True  # or only the newest, as some mirrors do
        self.honours_ranges = True
        self.hangs_up_at: int | None = None  # this byte of a file is never sent
        self.bytes_per_connection: int | None = None
        self.garbles = False
        self.status: int | None = None  # the answer to everything
        self.file_status: int | None = None  # the answer to every request for a file
        self.page_for: str | None = None  # a proxy's login page answers every path that holds this
        self.stalls_at: str | None = None  # every path that holds this gets no answer for seconds
        self.stalled, self.closing = Event(), Event()
        self.requests = 0
        self.fetched: list[tuple[str, int]] = []  # file and first byte

    def publish(self, hub_id: str, files: dict[str, bytes]) -> str:
        revisions = self.revisions.setdefault(hub_id, {})
        commit = hashlib.sha1(f"{hub_id} {len(revisions)}".encode()).hexdigest()
        revisions[commit] = files
        return commit


@contextmanager
def mock_hub() -> Iterator[MockHub]:
    with MockHub() as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        self.server.requests += 1
        path = urlsplit(self.path).path
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        revisions = self.server.revisions.get(f"{owner}/{name}")
        if self.server.stalls_at and self.server.stalls_at in path:
            self.server.stalled.set()
            self.server.closing.wait(5)
            self.server.stalled.clear()
            self._send(403, {})
        elif self.server.page_for and self.server.page_for in path:
            self._send(200, {"Content-Type": "text/html"}, b"<html>Please log in</html>")
        elif self.server.status:
            self._send(self.server.status, {})
        elif not revisions:
            self._send(401, {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/") and rest and not self.server.lists_commits:
            self._send(404, {})
        elif (commit := rest[1] if rest else list(revisions)[-1]) not in revisions:
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            siblings = [self._entry(*file) for file in revisions[commit].items()]
            self._send(200, {}, json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}).encode())
        elif self.server.file_status:
            self._send(self.server.file_status, {})
        elif self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self._send(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(rest[-1], commit, revisions[commit]["/".join(rest[2:])])

    def do_HEAD(self) -> None:
        self.do_GET()

    def _entry(self, name: str, content: bytes) -> dict[str, Any]:
        entry: dict[str, Any] = {"rfilename": name}
        if self.server.lists_sizes:
            entry["size"] = len(content)
            if name.endswith((".safetensors", ".gguf")):
                entry["lfs"] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
        return entry

    def _send_file(self, name: str, commit: str, content: bytes) -> None:
        hub = self.server
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.honours_ranges else 0
        if self.command == "GET":
            hub.fetched.append((name, start))
        if hub.garbles and name.endswith(".safetensors"):
            content = content[:-1] + bytes([content[-1] ^ 1])
        sent = content[start : hub.hangs_up_at][: hub.bytes_per_connection]
        self._send(206 if start else 200, headers | {"Content-Length": str(len(content) - start)}, sent)

    def _send(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for header in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a cancelled client
                self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
