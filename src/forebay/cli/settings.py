"""What the commands that stand in for other servers share: tables of flags, and the flags that are Forebay's own."""

import argparse
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forebay.config.options import Options, flag
from forebay.config.server_options import AccessOptions, ProcessOptions

log = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"


class Setting(NamedTuple):
    parse: Callable[[str], Any]
    default: Any
    """If this is a list, the flag may be given more than once."""
    help: str


def switch(text: str) -> bool:
    """Parse a boolean setting. argparse shows this function's name when it refuses a value."""
    if text.lower() not in ("true", "false", "on", "off", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "on", "1")


# These settings are our own, so their variables start with FOREBAY_.
SERVER_SETTINGS = {
    "host": Setting(str, None, f"address to listen on; by default {LOOPBACK}"),
    "memory": Setting(str, None, "the most that all processes may take, such as 8GiB or 50%%"),
    "threads": Setting(int, None, "kernel threads"),
    "device": Setting(str, Options.device, "cpu, cuda or cuda:N; by default a GPU if there is one"),
    "client_timeout": Setting(float, Options.client_timeout, "seconds that a client may go without reading"),
    "api_key": Setting(
        str, None, "the bearer token that every call but a probe must bring, or several, one on each line"
    ),
    "share_prefix_cache": Setting(
        switch, False, "whether clients share cached prefixes, and can so probe others' prompts"
    ),
    "allow_host": Setting(str, "", "names to answer to on loopback, with spaces between"),
    "log_requests": Setting(switch, False, "whether each request gets a line in the log"),
    "log_exception_messages": Setting(switch, False, "whether tracebacks keep messages, which may quote prompts"),
    "exit_timeout_secs": Setting(float, ProcessOptions.exit_timeout_secs, "seconds that requests get after SIGTERM"),
}


def add_settings(
    parser: argparse.ArgumentParser,
    settings: Mapping[str, Setting],
    prefix: str | None,
    aliases: Mapping[str, str] | None = None,
) -> None:
    """Add a flag for each setting. Unless `prefix` is None, the variable with that prefix overrides the default."""
    for name, setting in settings.items():
        flags = spellings(name, aliases or {})
        default = setting.default if prefix is None else variable(prefix + name) or setting.default
        arity: dict[str, Any] = {"action": "append"} if isinstance(setting.default, list) else {}
        if setting.parse is switch:
            arity = {"nargs": "?", "const": True}
        parser.add_argument(*flags, type=setting.parse, default=default, help=setting.help, **arity)


def spellings(name: str, aliases: Mapping[str, str]) -> list[str]:
    return [flag(name), aliases[name]] if name in aliases else [flag(name)]


def variable(name: str) -> str | None:
    return os.environ.get(name.upper(), "").strip() or None


def process_options(given: argparse.Namespace, **more: Any) -> ProcessOptions:
    return ProcessOptions(
        log_requests=given.log_requests,
        log_exception_messages=given.log_exception_messages,
        exit_timeout_secs=given.exit_timeout_secs,
        **more,
    )


def access_options(given: argparse.Namespace, **more: Any) -> AccessOptions:
    return AccessOptions(
        api_key=() if given.api_key is None else (given.api_key,),
        share_prefix_cache=given.share_prefix_cache,
        allow_host=tuple(given.allow_host.split()),
        **more,
    )


def default_host(given: argparse.Namespace, original: str) -> str:
    """Return --host, or else loopback with a warning, since the `original` server listens on every interface."""
    if given.host is not None:
        return str(given.host)
    log.warning("Unlike %s, this listens on loopback by default. In a container, set FOREBAY_HOST=0.0.0.0.", original)
    return LOOPBACK
