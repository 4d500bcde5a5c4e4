"""The relay, which copies bytes between the admitted connections and the embedded server, in one thread.

A socket is read again only when everything read from it has been sent on. So a slow reader holds back its own writer,
and no other connection. When one direction of a connection ends, that is passed on, and the other direction continues.

A web page can point a domain of its own at 127.0.0.1 (DNS rebinding), and then use the UI's API through the owner's
browser. So the first request on a connection to the UI must have a loopback name in its Host header. Later requests
need no check, since a browser uses a connection for one name only. The gRPC port needs none either, since no browser
speaks its protocol without TLS.
"""

import re
import resource
import selectors
import socket
from contextlib import suppress

_CHUNK_BYTES = 65536
_MAX_HEAD_BYTES = 1 << 20
_LOOPBACK_HOST = re.compile(rb"\r\nhost:[ \t]*(localhost|127\.0\.0\.1|\[::1\])(:\d+)?[ \t]*(\r\n|\Z)", re.IGNORECASE)
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nOpen the Temporal UI as 127.0.0.1 or localhost.\n"


def hand_over(channel: socket.socket, client: socket.socket) -> None:
    """Pass an admitted socket from the gate to the relay."""
    socket.send_fds(channel, [b"."], [client.fileno()])


class _End:
    """One of the two sockets of a relayed connection."""

    other: "_End"

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.unsent = b""
        """Bytes from the other end that have yet to be written to this socket."""
        self.has_ended = False
        """Whether this socket has nothing more to be read."""
        self.registered_events = 0
        self.unchecked: bytes | None = None
        """The start of a request to the UI, until its Host header has been checked."""

    def wanted_events(self) -> int:
        can_read = not (self.has_ended or self.other.unsent)
        return (selectors.EVENT_READ if can_read else 0) | (selectors.EVENT_WRITE if self.unsent else 0)

    def read(self) -> None:
        data = self.socket.recv(_CHUNK_BYTES)
        if not data:
            self.has_ended = True
            self.other.socket.shutdown(socket.SHUT_WR)
            return
        self.other.unsent = data if self.unchecked is None else self._check_host(self.unchecked + data)
        self.other.write()

    def write(self) -> None:
        self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def _check_host(self, request: bytes) -> bytes:
        """Return the bytes that may be sent on. There are none until the headers are complete."""
        head, is_whole, _ = request.partition(b"\r\n\r\n")
        if not is_whole and len(request) < _MAX_HEAD_BYTES:
            self.unchecked = request
            return b""
        if not _LOOPBACK_HOST.search(head) or not is_whole:
            self.socket.send(_FORBIDDEN)
            raise ConnectionRefusedError
        self.unchecked = None
        return request


class Relay:
    def __init__(self, channel: socket.socket, ui_port: int) -> None:
        self._channel, self._ui_port = channel, ui_port
        self._selector = selectors.DefaultSelector()
        self._selector.register(channel, selectors.EVENT_READ)

    def run(self) -> None:
        """Relay connections until the gate is gone."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        while True:
            for key, events in self._selector.select():
                if key.data:
                    self._copy(key.data, events)
                    continue
                message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
                if not message:
                    return
                for descriptor in descriptors:  # There is none if this process is out of descriptors.
                    self._connect(socket.socket(fileno=descriptor))

    def _connect(self, client: socket.socket) -> None:
        try:
            outer, inner = _End(client), _End(socket.socket())
        except OSError:
            client.close()
            return
        outer.other, inner.other = inner, outer
        address = client.getsockname()  # The server has the same address inside as the gate has outside.
        if address[1] == self._ui_port:
            outer.unchecked = b""
        inner.socket.connect_ex(address)  # A failure shows at the first read or write.
        for end in outer, inner:
            self._register(end, end.wanted_events())

    def _copy(self, end: _End, events: int) -> None:
        events &= end.registered_events  # An earlier event of this round may have closed the socket.
        try:
            with suppress(BlockingIOError):
                if events & selectors.EVENT_WRITE:
                    end.write()
                if events & selectors.EVENT_READ:
                    end.read()
        except OSError:
            for each in end, end.other:
                each.has_ended, each.unsent = True, b""
        for each in end, end.other:
            self._register(each, each.wanted_events())
            if end.has_ended and end.other.has_ended:
                each.socket.close()

    def _register(self, end: _End, events: int) -> None:
        if events == end.registered_events:
            return
        if end.registered_events:
            self._selector.unregister(end.socket)
        if events:
            self._selector.register(end.socket, events, end)
        end.registered_events = events
