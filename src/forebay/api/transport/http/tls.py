"""The server's certificate, and TLS over a plain transport.

The event loop's own TLS would break a connection's bounds. With uvloop 0.24, an upload that we have paused holds about
360 KiB, against 25 KiB here and a charge of 256 KiB. It also hides a connection until its handshake is done, so one
that stalls there could not be evicted.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

from forebay.config.server_options import AccessOptions
from forebay.runtime.errors import StartupError

RECORD_BYTES = 16 << 10
MAX_HANDSHAKE_BYTES = 32 << 10
NOT_TLS = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis port uses TLS. Use https:// in the URL.\n"


def read_tls_context(options: AccessOptions, protocol: str = "http/1.1") -> ssl.SSLContext | None:
    """Return None without TLS. `protocol` is the name that ALPN gives to what the port speaks."""
    if not (options.tls_cert and options.tls_key):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols([protocol])
    files = f"the certificate {options.tls_cert} with the key {options.tls_key}"
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if options.tls_client_ca:
            files = f"the client CA {options.tls_client_ca}"
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(options.tls_client_ca)
    except OSError as error:
        raise StartupError(f"Cannot use {files}: {error.strerror}. Give matching, unencrypted PEM files.") from None
    return context


class TlsTransport:
    """A transport that buffers nothing, so the plain transport's flow control and limits hold as they are."""

    def __init__(self, plain: asyncio.Transport, context: ssl.SSLContext) -> None:
        self.established = False
        self._plain = plain
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def get_extra_info(self, name: str, default: object = None) -> Any:
        return self._session.context if name == "sslcontext" else self._plain.get_extra_info(name, default)

    def decrypt(self, data: bytes) -> bytes:
        """Decrypt a record at a time, since a BIO never shrinks. An error or a close_notify closes the transport."""
        clear = bytearray()
        try:
            for start in range(0, len(data), RECORD_BYTES):
                size = self._incoming.write(data[start : start + RECORD_BYTES])
                with suppress(ssl.SSLWantReadError):
                    self._continue_handshake(size)
                    while piece := self._session.read(RECORD_BYTES):
                        clear += piece
                    self.close()
            self._flush()
        except ssl.SSLError as error:
            if getattr(error, "reason", None) == "HTTP_REQUEST":
                self._plain.write(NOT_TLS)
            self.close()
        return b"" if self._plain.is_closing() else bytes(clear)

    def write(self, data: bytes) -> None:
        if self.established and not self._plain.is_closing():
            for start in range(0, len(data), RECORD_BYTES):
                self._session.write(data[start : start + RECORD_BYTES])
                self._flush()

    def writelines(self, parts: list[bytes]) -> None:
        self.write(b"".join(parts))

    def close(self) -> None:
        with suppress(ssl.SSLError):  # This sends our close_notify, and raises rather than wait for the client's.
            self._session.unwrap()
        self._flush()
        self._plain.close()

    def _continue_handshake(self, new_bytes: int) -> None:
        if not self.established:
            if self._handshake_bytes > MAX_HANDSHAKE_BYTES:
                raise ssl.SSLError
            self._handshake_bytes += new_bytes
            self._session.do_handshake()
            self.established = True

    def _flush(self) -> None:
        data = self._outgoing.read()
        if data and not self._plain.is_closing():
            self._plain.write(data)
