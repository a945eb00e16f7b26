"""How large each of the ledger's accounts may grow, and the limits on requests that follow from that."""

from dataclasses import dataclass

from forebay.config.options import MAX_IMAGE_PIXELS

KIB = 1 << 10
MIB = 1 << 20

CONNECTION_BYTES = 128 * KIB
"""An HTTP connection takes this much, with its socket's buffers."""
TLS_CONNECTION_BYTES = 2 * CONNECTION_BYTES
"""TLS adds OpenSSL's state and records, or the longest greeting that a client may announce."""
STREAM_BYTES = 64 * KIB
"""A gRPC call takes this much, with its flow-control window."""
QUEUED_CALL_BYTES = 32 * KIB
"""A gRPC call takes this much once it has been read, while it waits in a repository's queue."""
GRPC_CONNECTION_BYTES = 64 * KIB
"""A gRPC connection takes this much, with its receive buffer, unparsed input, table of headers and unsent output.
It takes twice as much with TLS."""
GRAMMAR_CHECKER_BYTES = 20 * MIB
"""Each of the two processes that check grammars takes this much when it is idle."""
QUICK_CHECK_BYTES = 6 * MIB
MIN_SLOW_CHECK_BYTES = 26 * MIB
"""128 tools of ten parameters each take up to 18 MiB to compile, and then 13 MiB of the `grammars` account."""

TOKENIZING_EXPANSION = 512
"""Bytes for each byte of text. Prose takes 120, and 490 is the worst we found: a word in every byte, with offsets."""
JSON_EXPANSION = 10
"""Bytes for each byte of a body that is mostly text."""
BASE64_EXPANSION = 2.5
"""Bytes for each byte of an image in a body: its string, and its file as that is decoded in pieces and joined."""
PROTOBUF_EXPANSION = 40
"""Bytes for each byte of a message that is all empty parts."""
REPLY_COPIES = 4
TEXT_PER_TOKEN = 8
"""However small the budget, a prompt may fill the context at this many bytes a token."""

DEFAULT_MAX_BODY = 8 * MIB
"""This is the limit on a body, unless the context needs more or the budget allows less."""
MIN_BYTES_PER_SECOND = 64 * KIB
"""A large transfer is dropped, and its charge released, once it falls behind this rate by the client timeout."""


def largest(limit: int) -> int:
    """Return the part of an account that large charges may take. Small requests have the rest, and so never wait."""
    return limit * 3 // 4


@dataclass(frozen=True)
class Share:
    """The rule for an account's limit: a percentage of what the model leaves of the budget, within bounds."""

    percent: float
    min_mib: int
    max_mib: int
    per_token: int = 0
    """Whatever the bounds, one full-length request fits at this many bytes a token."""

    def of(self, spare: int, length: int) -> int:
        share = min(max(int(spare * self.percent / 100), self.min_mib * MIB), self.max_mib * MIB)
        return max(share, length * self.per_token * 4 // 3 + 1)


_JSON_PER_TOKEN = 3 * TEXT_PER_TOKEN  # Many clients escape all but ASCII.
HTTP_ACCOUNTS = {
    "connections": Share(4, 36, 512),
    "bodies": Share(1.5, 8, 256, 3 * _JSON_PER_TOKEN),
    "parsing": Share(3, 16, 512, 2 * TEXT_PER_TOKEN * PROTOBUF_EXPANSION),
    "stored": Share(1, 4, 256, 4 * TEXT_PER_TOKEN),
}
MODEL_ACCOUNTS = {
    "tokenizing": Share(3, 16, 512, TEXT_PER_TOKEN * TOKENIZING_EXPANSION),
    "queue": Share(3, 16, 512, 256),
    "vetting": Share(1.5, (2 * GRAMMAR_CHECKER_BYTES + QUICK_CHECK_BYTES + MIN_SLOW_CHECK_BYTES) // MIB, 256),
    "grammars": Share(1, 24, 256),
    "output": Share(4, 40, 1024, 1536),  # Also enough for 128 requests that set no max_tokens.
}
GRPC_ACCOUNTS = {
    "streams": Share(2, 16, 256),
    "messages": Share(1.5, 8, 256, 3 * 2 * TEXT_PER_TOKEN),
    "replies": Share(2, 22, 512, 128 * REPLY_COPIES),
}
IMAGE_BODY = Share(3, 12, 64)
"""The limit on a body, if a model takes images. A phone's photo is 4 to 8 MiB in base64."""
IMAGE_FILES = Share(5, 32, 1024)
DECODING = Share(25, 192, 320), Share(6, 0, 2048)
"""The larger of these applies. 192 MiB decode a photo of 12 megapixels, and 320 MiB one of 48."""
DECODING_BYTES_PER_PIXEL = 6
"""--image-max-pixels sets this much aside. It covers a baseline JPEG, with its file and the first resized copy."""
WHOLE_ACCOUNTS = ("decoding",)
"""One charge may take all of such an account. Its holders soon finish, so small charges need no room of their own."""
GRPC_CONNECTIONS = Share(2, 16, 128)
MIN_DEFAULT_TENSOR_BODY = 64 * MIB
MAX_TENSOR_BODY = 2047 * MIB
"""Protobuf cannot carry more."""
TENSOR_COPIES = 4
"""A request's input, its copy in shared memory, the model's output and the reply may all exist at once."""
RAISE_REQUEST_SIZE = ", or raise --max-request-size"


@dataclass(frozen=True)
class RepositorySizes:
    """The sizes that flags give a model repository: its part of the budget, and its largest request."""

    memory: int | None = None
    request: int | None = None


@dataclass(frozen=True)
class ImageSizes:
    """Says that a model takes images, with what flags give it for them."""

    max_pixels: int | None = None

    def accounts(self, spare: int) -> dict[str, int]:
        asked = DECODING_BYTES_PER_PIXEL * (self.max_pixels or 0)
        decoding = max(asked, *(share.of(spare, 0) for share in DECODING))
        return {"images": max(IMAGE_FILES.of(spare, 0), IMAGE_BODY.of(spare, 0)), "decoding": decoding}

    def max_jpeg_pixels(self, decoding: int) -> int:
        """About the most pixels that a JPEG may have, given the size of the `decoding` account."""
        return min(decoding // DECODING_BYTES_PER_PIXEL, self.max_pixels or MAX_IMAGE_PIXELS)


@dataclass(frozen=True)
class MemoryLimits:
    """Each account's limit, and the limits on requests. They are bytes, except for counts of connections and calls."""

    accounts: dict[str, int]
    grpc: int
    """The fixed part of the budget that gRPC's connections have, or 0 without gRPC."""
    length: int
    """The longest context in tokens."""
    tensor_body: int = 0
    """The largest inference request to a repository, over HTTP and over gRPC."""
    connection: int = CONNECTION_BYTES
    image_body: int = 0
    """The largest body that is mostly images, or 0 if no model takes any."""

    @property
    def body(self) -> int:
        return max(self.text_body, self.image_body)

    @property
    def text_body(self) -> int:
        """The limit on all of a body but its images."""
        wanted = max(DEFAULT_MAX_BODY, self.length * _JSON_PER_TOKEN)
        return min(wanted, self._largest("bodies") // 3, self._largest("parsing") // JSON_EXPANSION)

    @property
    def text(self) -> int:
        return self._largest("tokenizing") // TOKENIZING_EXPANSION

    @property
    def connections(self) -> int:
        return self.accounts["connections"] // self.connection

    @property
    def streams(self) -> int:
        return self.accounts["streams"] // STREAM_BYTES

    @property
    def message(self) -> int:
        """A compressed gRPC message is charged for itself and for what it may inflate to."""
        wanted = max(4 * MIB, self.length * 2 * TEXT_PER_TOKEN)
        return min(wanted, self._largest("messages") // 3, self._largest("parsing") // PROTOBUF_EXPANSION)

    @property
    def reply(self) -> int:
        return self._largest("replies") // REPLY_COPIES

    @property
    def grpc_connections(self) -> int:
        return self.grpc // GRPC_CONNECTION_BYTES

    def _largest(self, account: str) -> int:
        return largest(self.accounts[account])


def choose_limits(
    spare: int,
    length: int,
    http: bool,
    grpc: bool,
    further: dict[str, int],
    repository: RepositorySizes | None,
    images: ImageSizes | None = None,
) -> MemoryLimits:
    """Size the accounts from the `spare` bytes of the budget. `length` is the context, or 0 with no language model."""
    shares = (HTTP_ACCOUNTS if http else {}) | (MODEL_ACCOUNTS if length else {}) | (GRPC_ACCOUNTS if grpc else {})
    accounts = {name: share.of(spare, length) for name, share in shares.items()}
    image_body = IMAGE_BODY.of(spare, 0) if images and http else 0
    if image_body:  # Three quarters of each account hold one such body. Its text gets the rest of `parsing`'s part.
        accounts["bodies"] = max(accounts["bodies"], image_body * 3 // 2 + 4)
        accounts["parsing"] = max(accounts["parsing"], image_body * 7 // 2)
    if images and length:
        accounts |= images.accounts(spare)
    body = 0
    if repository:
        largest_held = (repository.memory or spare // 2) // TENSOR_COPIES
        body = repository.request or min(max(largest_held, MIN_DEFAULT_TENSOR_BODY), MAX_TENSOR_BODY)
    return MemoryLimits(
        accounts | further, GRPC_CONNECTIONS.of(spare, length) if grpc else 0, length, body, image_body=image_body
    )
