"""A webhook receiver on loopback."""

import json
import threading
import time
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    headers: Message
    body: bytes
    at: float

    @property
    def payload(self):
        return json.loads(self.body)


class Receiver:
    """Answers with `script`'s statuses in turn, then with `status`; hangs while `answering` is clear."""

    def __init__(self):
        self.requests = []
        self.script = []
        self.status = 200
        self.headers = {}
        self.answering = threading.Event()
        self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status = receiver.script.pop(0) if receiver.script else receiver.status
                receiver.requests.append(Received(self.headers, body, time.time()))
                receiver.answering.wait()
                self.send_response(status)
                for name, value in receiver.headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a sender that has hung up
        self.url = f"http://127.0.0.1:{self._server.server_port}/hooks/path-that-is-secret"

    @property
    def ids(self):
        return [request.headers["Webhook-Id"] for request in self.requests]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
