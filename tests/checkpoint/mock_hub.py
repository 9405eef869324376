"""The part of the Hugging Face hub's HTTP interface that its client uses to list and download, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

REPO = "me/pack"


class Transfer(NamedTuple):
    name: str
    start: int
    stop: int
    ranged: bool


class MockHub(ThreadingHTTPServer):
    """One repository. `cut(name, start)` may give the offset at which an answer's connection is to break."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.transfers = []
        self.cut = lambda name, start: None
        self.honours_ranges = True
        self.latest_commit = None  # of which a mirror has heard, but has no files
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted((name, hash(data)) for name, data in self.files.items())).encode()).hexdigest()

    def downloaded(self):
        """The files that were asked for whole."""
        return {each.name for each in self.transfers if not each.ranged}

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        file = re.fullmatch(f"/{REPO}/resolve/(?:main|{hub.commit})/(.*)", path)
        if path == f"/api/models/{REPO}":
            self.answer(200, json.dumps({"id": REPO, "sha": hub.latest_commit or hub.commit}).encode())
        elif re.fullmatch(f"/api/models/{REPO}/tree/(main|{hub.commit})", path):
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in hub.files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif file and file[1] in hub.files:
            self.send_file(file[1], hub.files[file[1]])
        else:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_file(self, name, data):
        hub = self.server
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop, partial = 0, len(data), asked and hub.honours_ranges
        if partial:
            start, stop = int(asked[1]), int(asked[2] or stop - 1) + 1
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        headers["Content-Length"] = stop - start
        if self.command == "GET":
            is_download = not (asked and asked[2])
            stop = (hub.cut(name, start) if is_download else None) or stop
            hub.transfers.append(Transfer(name, start, stop, ranged=bool(asked)))
        self.answer(206 if partial else 200, data[start:stop], headers)
