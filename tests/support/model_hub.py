"""A stand-in for the Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "0123456789abcdef" * 2 + "01234567"


class ModelHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # id -> folder
        self.gated, self.blocked = set(), set()
        self.statuses = {}  # file name -> a status to answer with, with no error code
        self.requests = []  # (method, file name)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        if filename:
            self.server.requests.append((self.command, filename))
        if repo in self.server.gated:
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if repo in self.server.blocked:
            return self._answer(403, {})
        if repo not in self.server.models:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", COMMIT):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if filename in self.server.statuses:
            return self._answer(self.server.statuses[filename], {})
        path = Path(self.server.models[repo], filename)
        if not path.is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        body = path.read_bytes()
        return self._answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_GET = do_HEAD

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
