"""A loopback proxy in front of a real server, which changes requests and replies."""

import json
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)

    @classmethod
    def of(cls, value, status=200, **headers):
        return cls(status, json.dumps(value).encode(), headers)

    def edited(self, edit):
        """Applies `edit` to its JSON, or to that of each of its events."""

        def line(text):
            start = "data: " if text.startswith("data: ") else ""
            if not text.removeprefix(start).startswith("{"):
                return text
            value = json.loads(text.removeprefix(start))
            edit(value)
            return start + json.dumps(value)

        return Reply(self.status, "\n".join(map(line, self.body.decode().split("\n"))).encode())


@dataclass
class Call:
    behind: str | None
    path: str
    headers: dict
    body: dict

    def forward(self):
        with closing(HTTPConnection(self.behind.removeprefix("http://"), timeout=600)) as server:
            method, body = ("POST", json.dumps(self.body)) if self.body else ("GET", None)
            server.request(method, self.path, body, {"Content-Type": "application/json"})
            reply = server.getresponse()
            return Reply(reply.status, reply.read())


@contextmanager
def proxy(behind, answer):
    """`answer` is given each `Call`, and returns a `Reply`, or None to forward the call."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {key.lower(): value for key, value in self.headers.items()}
            call = Call(behind, self.path, headers, json.loads(sent or "{}"))
            reply = answer(call) or call.forward()
            with suppress(OSError):
                self.send_response(reply.status)
                for key, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                    self.send_header(key.replace("_", "-"), str(value))
                self.end_headers()
                self.wfile.write(reply.body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
