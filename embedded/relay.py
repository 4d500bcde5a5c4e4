"""Copies bytes between the connections that the gate admits and the embedded server, in one thread.

A socket is read only once all that was read from it before has been sent on, so a slow reader holds back its own
writer and nobody else. The end of a stream is passed on by itself, and the other direction goes on until it ends too.

A web page can point a name of its own at 127.0.0.1 (DNS rebinding), and then use the UI's API through the owner's
browser. So a connection to the UI must open with a request for a loopback name. Later requests need no check, since a
browser keeps a connection to one name, and nor does the gRPC port, whose protocol no browser speaks without TLS.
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
    socket.send_fds(channel, [b"."], [client.fileno()])


class _End:
    """One of the two sockets of a relayed connection."""

    other: "_End"

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.unsent = b""
        self.has_ended = False
        self.watched_for = 0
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
        """What may be sent on: nothing, until the headers are whole."""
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
        """Returns when the gate is gone."""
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
                for descriptor in descriptors:  # There is none if this process is out of files.
                    self._connect(socket.socket(fileno=descriptor))

    def _connect(self, client: socket.socket) -> None:
        try:
            outer, inner = _End(client), _End(socket.socket())
        except OSError:
            client.close()
            return
        outer.other, inner.other = inner, outer
        address = client.getsockname()  # The server has the same one inside as the gate has outside.
        if address[1] == self._ui_port:
            outer.unchecked = b""
        inner.socket.connect_ex(address)  # A failure shows at the first read or write.
        for end in outer, inner:
            self._watch(end, end.wanted_events())

    def _copy(self, end: _End, events: int) -> None:
        events &= end.watched_for  # An earlier event of this round may have closed it.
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
            self._watch(each, each.wanted_events())
            if end.has_ended and end.other.has_ended:
                each.socket.close()

    def _watch(self, end: _End, events: int) -> None:
        if events == end.watched_for:
            return
        if end.watched_for:
            self._selector.unregister(end.socket)
        if events:
            self._selector.register(end.socket, events, end)
        end.watched_for = events
