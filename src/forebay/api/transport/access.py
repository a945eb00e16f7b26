"""The rules for who may call what. Each route states its `AccessLevel`, and the guards apply these rules to it."""

import hashlib
import hmac
import ipaddress
from enum import Enum, auto
from functools import lru_cache

from forebay.config.server_options import AccessOptions
from forebay.runtime.errors import Code, ForebayError, StartupError
from forebay.serving.client import Client

MAX_QUOTED_LENGTH = 200
SHARED_SCOPE = b"shared"
"""This differs from the scope of the Python API and `forebay batch`, which may use the same --kv-cache-dir."""


class AccessLevel(Enum):
    OPEN = auto()
    """The route needs no key. This is for probes and the page's own files."""
    READ = auto()
    """The route needs an API key, if the server has any, and still answers while the server stops."""
    WORK = auto()
    """The route needs the same key. A stopping server refuses new calls, and waits for those under way."""
    CHANGE = auto()
    """The route is work that changes the server, and needs the admin key if there is one."""


class AccessPolicy:
    """`host` is the name or address that the server was told to listen on."""

    def __init__(self, options: AccessOptions, host: str, loopback: bool) -> None:
        if options.allow_remote_admin and (loopback or options.api_key or options.admin_key):
            raise StartupError(
                "--allow-remote-admin is for a server with no key that is not on loopback. Leave it out."
            )
        self.origins = options.allow_origin
        self._api_keys = [_digest(key) for key in options.api_key]
        self._admin_key = _digest(options.admin_key) if options.admin_key else b""
        self._shares_cache = options.share_prefix_cache
        self._allows_changes = bool(loopback or options.allow_remote_admin or self._api_keys or self._admin_key)
        self._hosts = {"localhost", host.lower(), *options.allow_host} if loopback or options.allow_host else None

    def check_key(self, level: AccessLevel, authorization: str) -> None:
        if level is AccessLevel.OPEN:
            return
        if self._api_keys or self._admin_key:
            scheme, _, key = authorization.partition(" ")
            given = _digest(key.strip() if scheme.lower() == "bearer" else "")
            is_user = any(hmac.compare_digest(given, api_key) for api_key in self._api_keys)
            is_admin = hmac.compare_digest(given, self._admin_key)
            if level is AccessLevel.CHANGE and self._admin_key and not is_admin:
                raise ForebayError(
                    "This call changes the server, and needs its admin key. Send Authorization: Bearer KEY.",
                    code=Code.PERMISSION_DENIED if is_user else Code.UNAUTHENTICATED,
                )
            if self._api_keys and not (is_user or is_admin):
                raise ForebayError(
                    "The API key is missing or wrong. Send Authorization: Bearer KEY.", code=Code.UNAUTHENTICATED
                )
        if level is AccessLevel.CHANGE and not self._allows_changes:
            raise _denied(
                "Calls that change the server are off, since it is not on loopback. "
                "Start it with --admin-key, --api-key or --allow-remote-admin."
            )

    def identify(self, authorization: str, address: str) -> Client:
        """Return the client of a call that has passed `check_key`.

        Anyone can send a token that the server does not check, so without API keys a cache scope needs the address too.
        """
        token = _digest(authorization.partition(" ")[2].strip())
        token_at_address = hashlib.sha256(token + address.removeprefix("::ffff:").encode()).digest()
        own_scope = token if self._api_keys else token_at_address
        scope = SHARED_SCOPE if self._shares_cache else own_scope
        return Client(int.from_bytes(token_at_address[:8]), scope, token)

    def check_origin(self, host: str, origin: str | None, fetch_site: str | None) -> None:
        """Refuse the pages of other web sites, by headers that a page cannot forge.

        A web site can point its own name at loopback, so a Host that is a name is checked too. An address is safe.
        """
        host = host.lower()
        name = _host_name(host)
        if self._hosts and name and not (name in self._hosts or name.endswith(".localhost") or _is_address(name)):
            raise _denied(
                f"The server does not answer to the name {name[:MAX_QUOTED_LENGTH]!r}. Start it with --allow-host."
            )
        if origin is None or fetch_site == "same-origin" or origin in (f"http://{host}", f"https://{host}"):
            return
        if origin not in self.origins and "*" not in self.origins:
            raise _denied(
                f"Pages from {origin[:MAX_QUOTED_LENGTH]!r} may not call this server. Start it with --allow-origin."
            )


def _denied(message: str) -> ForebayError:
    return ForebayError(message, code=Code.PERMISSION_DENIED)


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, which hides their lengths too."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _host_name(host: str) -> str:
    """Return a Host header without its port, an IPv6 address's brackets or a final dot."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.removesuffix(".")


@lru_cache(16)
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
