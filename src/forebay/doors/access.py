"""Who may ask for what. A door says what kind of call it has, and the rules are here."""

import hashlib
import hmac
import ipaddress
from enum import Enum, auto

from forebay.errors import ForebayError, StartupError
from forebay.server_options import AccessOptions


class Kind(Enum):
    OPEN = auto()
    """Probes, and the page's own files."""
    READ = auto()
    WORK = auto()
    CHANGE = auto()


class Refused(ForebayError):
    """`status` is HTTP's."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Access:
    """`host` is the name or address that the server was told to listen on."""

    def __init__(self, options: AccessOptions, host: str, loopback: bool) -> None:
        if options.allow_remote_admin and (loopback or options.api_key or options.admin_key):
            raise StartupError(
                "--allow-remote-admin is for a server with no key that is not on loopback. Leave it out."
            )
        self.origins = options.allow_origin
        self._user, self._admin = (key and _digest(key) for key in (options.api_key, options.admin_key))
        self._changeable = bool(loopback or options.allow_remote_admin or self._user or self._admin)
        self._hosts = {"localhost", host.lower(), *options.allow_host} if loopback or options.allow_host else None

    def check_key(self, kind: Kind, authorization: str) -> None:
        if kind is Kind.OPEN:
            return
        if self._user or self._admin:
            scheme, _, key = authorization.partition(" ")
            given = _digest(key.strip() if scheme.lower() == "bearer" else "")
            user, admin = (hmac.compare_digest(given, own or b"") for own in (self._user, self._admin))
            if kind is Kind.CHANGE and self._admin and not admin:
                needs = "This call changes the server, and needs its admin key. Send Authorization: Bearer KEY."
                raise Refused(403 if user else 401, needs)
            if self._user and not (user or admin):
                raise Refused(401, "The API key is missing or wrong. Send Authorization: Bearer KEY.")
        if kind is Kind.CHANGE and not self._changeable:
            raise Refused(
                403,
                "Calls that change the server are off, since it is not on loopback. "
                "Start it with --admin-key, --api-key or --allow-remote-admin.",
            )

    def check_page(self, host: str, origin: str | None, fetch_site: str | None) -> None:
        """From headers that a page cannot forge. A site can point its own name at loopback, but not an address."""
        host = host.lower()
        name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).removesuffix(".")
        if self._hosts and name and not (name in self._hosts or name.endswith(".localhost") or _is_address(name)):
            raise Refused(403, f"The server does not answer to the name {name[:200]!r}. Start it with --allow-host.")
        if origin is None or fetch_site == "same-origin" or origin in (f"http://{host}", f"https://{host}"):
            return
        if origin not in self.origins and "*" not in self.origins:
            raise Refused(403, f"Pages from {origin[:200]!r} may not call this server. Start it with --allow-origin.")


def _digest(key: str) -> bytes:
    """Comparing digests hides a key's length too."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False
