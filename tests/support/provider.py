"""A scripted model provider on loopback. It streams all three protocols, and is as strict as the real ones.

with Provider([Say(calls=[bash("ls")]), Say("Done")]) as provider:
    ...  # run a session with provider.env
    assert provider.refused == []
"""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from uuid import uuid4

from .provider_rules import Reader, RefusedError
from .provider_script import Call, Fail, Msg, Raw, Say, Seen, bash
from .provider_streams import error_body, sse, stream

__all__ = ["Call", "Fail", "Msg", "Provider", "Raw", "Say", "Seen", "bash", "sse"]

_PROTOCOLS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "messages"}


class Provider:
    """`script` is a function from Seen to a reply, which may block, or a list of replies to play in order.

    What a script raises is raised again when the `with` block ends.
    """

    def __init__(self, script=()):
        self.script = script
        self.context_window = None
        self.key = f"sk-made-up-{uuid4().hex}"
        self.models = None
        """The entries of its list of models. With None, it has no such list."""
        self.requests = []
        self.refused = []
        self.overflows = 0
        self._reader = Reader()
        self._errors = []

    @property
    def script(self):
        return self._script

    @script.setter
    def script(self, script):
        if callable(script):
            self._script = script
        else:
            replies = iter(script)
            self._script = lambda seen: next(replies, Fail(400, "the script has no reply left"))

    @property
    def env(self):
        return {
            "DAWAM_CHAT_BASE_URL": f"{self.url}/v1",
            "DAWAM_CHAT_API_KEY": self.key,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": self.key,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": self.key,
        }

    def __enter__(self):
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            _hang_up(connection)
        if self._errors:
            raise self._errors[0]

    def _admit(self, protocol, headers, raw):
        """The request as Seen, or the Fail that turns it away."""
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if protocol is None:
            return self._refuse(404, "no such path")
        if key != self.key and (key or protocol != "chat"):
            return self._refuse(401, f"Incorrect API key provided: {key}")
        if protocol == "messages" and "anthropic-version" not in headers:
            return self._refuse(400, "anthropic-version is required")
        try:
            seen = self._reader.read(protocol, raw)
        except RefusedError as error:
            return self._refuse(400, str(error))
        if self.context_window is None or seen.tokens <= self.context_window:
            return seen
        self.overflows += 1
        if protocol == "messages":
            return Fail(400, f"prompt is too long: {seen.tokens} tokens > {self.context_window} maximum")
        message = f"This model's maximum context length is {self.context_window} tokens. You sent {seen.tokens} tokens."
        return Fail(400, message, code="context_length_exceeded")

    def _refuse(self, status, reason):
        self.refused.append(reason)
        return Fail(status, reason)

    def _play(self, seen):
        try:
            reply = self.script(seen)
            assert isinstance(reply, Say | Fail | Raw), f"the script returned {reply!r}"
        except BaseException as error:  # pytest.fail raises no Exception.
            self._errors.append(error)
            return Fail(400, f"the script raised {error!r}")
        return reply


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, provider):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.provider = provider
        self.connections = set()


class _Handler(BaseHTTPRequestHandler):
    """Each reply has a thread of its own, so that the connection's goes on reading and notices a hang-up."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    seen = None

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)
        if self.seen:
            self.seen.closed.set()

    def do_GET(self):
        provider = self.server.provider
        if self.headers["authorization"] != f"Bearer {provider.key}":
            self.send_error(401)
        elif self.path != "/v1/models" or provider.models is None:
            self.send_error(404)
        else:
            body = json.dumps({"data": provider.models}).encode()
            self.wfile.write(_head(200, "application/json") + _chunk(body) + _END)

    def do_POST(self):
        length = int(self.headers["content-length"])
        raw = self.rfile.read(length)
        if len(raw) < length:
            return  # The client was killed or cancelled while it sent.
        protocol = _PROTOCOLS.get(self.path.partition("?")[0])
        seen = self.server.provider._admit(protocol, self.headers, raw)
        if isinstance(seen, Fail):
            self._send(protocol, seen)
            return
        seen.headers, seen.port, self.seen = self.headers, self.client_address[1], seen
        self.server.provider.requests.append(seen)
        self.close_connection = False
        threading.Thread(target=self._reply, args=(seen,), daemon=True).start()

    def _reply(self, seen):
        reply = self.server.provider._play(seen)
        with suppress(OSError):
            if isinstance(reply, Say):
                self._say(seen, reply)
            else:
                self._send(seen.protocol, reply)

    def _send(self, protocol, reply):
        if isinstance(reply, Fail):
            reply = Raw(json.dumps(error_body(protocol, reply)), reply.status, "application/json", reply.headers)
        parts = reply.body if isinstance(reply.body, list) else [reply.body]
        body = b"".join(_chunk(part.encode() if isinstance(part, str) else part) for part in parts)
        ending = b"" if reply.then_repeat else _END
        self.connection.sendall(_head(reply.status, reply.content_type, reply.headers) + body + ending)
        while reply.then_repeat and not self.seen.closed.wait(0.02):
            self.connection.sendall(_chunk(reply.then_repeat.encode()))

    def _say(self, seen, say):
        if say.stall and not say.pieces and not say.reasoning:
            return
        events = stream(seen, say)
        unsent = [_head(200, "text/event-stream"), _chunk(sse(*events.opening))]
        for piece in events.pieces:
            if say.delay:
                self.connection.sendall(b"".join(unsent))
                unsent.clear()
                if seen.closed.wait(say.delay):
                    return
            unsent.append(_chunk(sse(piece)))
        if not say.stall:
            unsent.append(_chunk(sse(*events.calls)))
        if not (say.stall or say.cut):
            unsent += [_chunk(sse(*events.ending)), _END]
        self.connection.sendall(b"".join(unsent))
        if say.cut:
            _hang_up(self.connection)

    def log_message(self, *_):
        pass


_END = b"0\r\n\r\n"


def _head(status, content_type, headers=None):
    fields = {"content-type": content_type, "transfer-encoding": "chunked", **(headers or {})}
    lines = [f"HTTP/1.1 {status} Scripted", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode()


def _chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""
