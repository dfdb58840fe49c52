"""Stands between zoofuse and a real S3 server, and makes chosen requests go wrong."""

import re
import threading
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.server.action_for(f"{self.command} {self.path}")
        with suppress(ConnectionError):  # The client was killed.
            action(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass

    def ask_upstream(self):
        del self.headers["Expect"]
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            return response.status, dict(response.headers), response.read()

    def reply(self, status, headers, body, sent=None):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:sent])


def forward(request):
    request.reply(*request.ask_upstream())


def answer(status, code, message=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return lambda request: request.reply(status, {}, body)


def cut_short(request):
    status, headers, body = request.ask_upstream()
    request.reply(status, headers, body, sent=len(body) // 2)
    request.close_connection = True


def lose_reply(request):
    request.ask_upstream()
    request.close_connection = True


def before(event):
    """Let something happen just before the server sees the request."""

    def action(request):
        event()
        forward(request)

    return action


class Stall:
    """Holds a request until the `with` ends, and then drops it."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, request):
        self.reached.set()
        self.released.wait()
        request.close_connection = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.released.set()

    def wait_for(self, process):
        while not self.reached.wait(0.05):
            assert process.poll() is None, process.communicate()


@dataclass
class Rule:
    pattern: str
    action: Callable
    times: float
    skip: int
    hits: int = 0


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Request)
        self.upstream, self.endpoint = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.rules, self.seen, self.lock = [], [], threading.Lock()

    def on(self, pattern, action, times=1, skip=0):
        """The pattern is searched for in lines such as `GET /bucket/key`."""
        self.rules.append(Rule(pattern, action, times, skip))
        return self.rules[-1]

    def action_for(self, line):
        with self.lock:
            self.seen.append(line)
            for rule in self.rules:
                if rule.hits < rule.times and re.search(rule.pattern, line):
                    rule.skip -= 1
                    if rule.skip < 0:
                        rule.hits += 1
                        return rule.action
        return forward

    def handle_error(self, request, client_address):
        pass  # Killed clients reset their connections.


@contextmanager
def proxy_for(endpoint):
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
