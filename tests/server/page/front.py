"""A proxy before the real server. A test writes the replies that pass through it, or makes it fail."""

import contextlib
import http.client
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE, BREAK = "[DONE]", None


def chunk(delta=None, finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish_reason}], **fields}


class Front(ThreadingHTTPServer):
    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind = server_port
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.asked = []  # the body of each chat request
        self.events = queue.Queue()
        self.is_bad_gateway = False
        self.stats = {}  # in place of the server's own
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def send(self, *events):
        for event in events:
            self.events.put(event)

    def reply(self, text):
        self.send(chunk({"content": text}), chunk(finish_reason="stop"), DONE)

    def forget_stream(self):
        """After the browser has left one, which would take the next reply's events."""
        abandoned, self.events = self.events, queue.Queue()
        abandoned.put(BREAK)

    def stop(self):
        self.forget_stream()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def bad_gateway(self):
        self.begin(502, {"Content-Type": "text/html"})
        self.wfile.write(b"<html><h1>502 Bad Gateway</h1></html>")

    def do_GET(self):
        if self.server.is_bad_gateway:
            return self.bad_gateway()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request("GET", self.path)
            response = connection.getresponse()
            body = response.read()
        if self.path == "/stats":
            body = json.dumps(json.loads(body) | self.server.stats).encode()
        self.begin(response.status, {name: value for name, value in response.getheaders() if name != "content-length"})
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def do_POST(self):
        events = self.server.events
        self.server.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.server.is_bad_gateway:
            return self.bad_gateway()
        with contextlib.suppress(ConnectionError):
            self.begin(200, {"Content-Type": "text/event-stream"})
            while (event := events.get()) is not BREAK:
                self.wfile.write(f"data: {DONE if event is DONE else json.dumps(event)}\n\n".encode())
                if event is DONE:
                    return
