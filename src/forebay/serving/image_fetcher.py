"""Fetches images from the hosts that the operator lists. Only a server that lists any imports this module.

It uses httpx's transport and not its client. The transport makes exactly one request to the URL that was checked: it
follows no redirect, keeps no cookie, inflates nothing, logs no URL, and reads no proxy from the environment.
"""

import ssl
from collections.abc import Awaitable, Callable, Collection
from io import BytesIO

import httpx2

from forebay.runtime.errors import InvalidRequest, quoted

MAX_REDIRECTS = 5
DEFAULT_PORTS = {"http": 80, "https": 443}
HEADERS = {"accept": "image/*, */*;q=0.5", "accept-encoding": "identity", "user-agent": "forebay"}
REMEDY = "Check the URL, or send the image as base64."


class ImageFetcher:
    """Each fetch has a connection of its own, so a slow host takes nothing that another request waits for.

    A message names at most a URL's host, since the rest may be a signed token.
    """

    def __init__(self, hosts: Collection[str], seconds: float) -> None:
        """A host is a name or an address in lower case. Unless `:PORT` follows it, it stands for the usual ports."""
        self.seconds = seconds
        """The time that one request's fetches may take together. The caller of `fetch` enforces it."""
        self._hosts = frozenset(hosts)
        self._tls = ssl.create_default_context()

    async def fetch(self, address: str, make_room: Callable[[int], Awaitable[None]]) -> bytes:
        """`make_room` gets the size of each piece before that is kept, and may raise."""
        try:
            url = httpx2.URL(address)
            for redirects in range(MAX_REDIRECTS + 1):
                self._check(url, "The image's URL redirects to" if redirects else "The image's URL has")
                async with httpx2.AsyncHTTPTransport(verify=self._tls, trust_env=False) as transport:
                    response = await transport.handle_async_request(httpx2.Request("GET", url, headers=HEADERS))
                    if not response.has_redirect_location:
                        return await _read(response, make_room)
                    url = url.join(response.headers["location"])
        except (httpx2.InvalidURL, ValueError):
            raise InvalidRequest(f"The image's URL, or one that it redirects to, is malformed. {REMEDY}") from None
        except (httpx2.HTTPError, OSError) as error:
            cause = str(error)[:200].rstrip(".") or type(error).__name__
            raise InvalidRequest(f"The image could not be fetched: {cause}. {REMEDY}") from None
        raise InvalidRequest(f"The image's URL redirects more than {MAX_REDIRECTS} times. {REMEDY}")

    def _check(self, url: httpx2.URL, subject: str) -> None:
        if url.scheme not in DEFAULT_PORTS:
            raise InvalidRequest(f"{subject} a scheme other than http and https. {REMEDY}")
        if url.userinfo:
            raise InvalidRequest(f"{subject} a user name or a password. Use a signed URL, or send the image as base64.")
        host = url.raw_host.decode()
        host = f"[{host}]" if ":" in host else host
        port = DEFAULT_PORTS[url.scheme] if url.port is None else url.port
        with_port = f"{host}:{port}"
        shortest = host if port == DEFAULT_PORTS[url.scheme] else with_port
        if self._hosts.isdisjoint((with_port, shortest)):
            raise InvalidRequest(
                f"{subject} the host {quoted(shortest)}, which this server does not fetch from. "
                "Send the image as base64, or add the host to --allowed-media-domains."
            )


async def _read(response: httpx2.Response, make_room: Callable[[int], Awaitable[None]]) -> bytes:
    if response.status_code != 200:
        raise InvalidRequest(f"The image's host answered with status {response.status_code}. {REMEDY}")
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidRequest(f"The image's host compressed the file, which it was asked not to do. {REMEDY}")
    file = BytesIO()  # Its value is not a second copy.
    async for piece in response.aiter_raw():
        await make_room(len(piece))
        file.write(piece)
    return file.getvalue()
