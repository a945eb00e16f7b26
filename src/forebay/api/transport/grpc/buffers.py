"""The system's receive buffers of a server's connections. Left alone, each could grow to tens of megabytes.

The connections divide a fixed amount of memory. While they are few, each has a buffer that suits a distant client.
"""

import socket
from contextlib import suppress

BYTES_PER_CONNECTION = 32 << 10
"""This much of `GRPC_CONNECTION_BYTES` is for the receive buffer, which has this size once every slot is taken."""
MIN_SHARES = 8
MAX_SEGMENT_BYTES = 8 << 10
"""A sender stalls if a buffer shrinks below a segment, and on loopback a segment would have 64 KiB."""


class ReceiveBuffers:
    def __init__(self, listener: socket.socket, max_connections: int) -> None:
        self._max_connections = max_connections
        self._shares = min(MIN_SHARES, max_connections)
        self._sockets: set[socket.socket] = set()
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, MAX_SEGMENT_BYTES)
        self._resize(listener)  # A connection's widest window is settled before it is accepted.

    def add(self, sock: socket.socket) -> None:
        """The other buffers are resized only once the number of connections has doubled or halved."""
        self._sockets.add(sock)
        count = len(self._sockets)
        shares = min(max(2 * count, MIN_SHARES), self._max_connections)
        if count > self._shares or 2 * shares <= self._shares:
            self._shares = shares
            for each in self._sockets:
                self._resize(each)
        else:
            self._resize(sock)

    def discard(self, sock: socket.socket) -> None:
        self._sockets.discard(sock)

    def _resize(self, sock: socket.socket) -> None:
        size = BYTES_PER_CONNECTION * self._max_connections // self._shares
        with suppress(OSError):  # The connection has just closed.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size // 2)  # Linux doubles it.
