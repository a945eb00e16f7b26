"""The layout of `--help`: the flags that most people need come first, and the rest follow in groups."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from cyclopts.help import DefaultFormatter, HelpPanel

from forebay.config.options import Placement, Precision, flag
from forebay.config.server_options import (
    AccessOptions,
    ClusterOptions,
    GrpcOptions,
    OtlpOptions,
    ProcessOptions,
    RepositoryOptions,
)

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions


def _names(group: Any) -> list[str]:
    return [field.name for field in fields(group)]


MAIN_TITLE = "Main options"
MAIN = "config", "host", "port", "memory", "max_model_len", "quantize", "api_key"
GROUPS = {
    "Model": ["served_model_name", "revision", "tgis_default_length"],
    "Precision": _names(Precision),
    "Hardware": ["threads", *(name for name in _names(Placement) if name not in ("weight_cache", "release_after"))],
    "Chats and tools": [
        *("chat_template", "chat_template_content_format", "trust_request_chat_template"),
        *("tool_call_parser", "reasoning_parser", "enable_auto_tool_choice"),
    ],
    "Images": [
        "allowed_media_domains",
        "language_model_only",
        "mmproj",
        "limit_mm_per_prompt",
        "image_max_tokens",
        "image_max_pixels",
    ],
    "Speculation and caches": [
        *("speculate", "draft_model", "kv_cache_dir", "kv_cache_dir_size", "weight_cache", "release_after")
    ],
    "Scheduling": ["max_num_seqs", "max_queued", "scheduler_policy", "batching", "client_timeout"],
    "LoRA adapters and soft prompts": [
        *("lora_modules", "allow_lora_loading", "max_lora_rank"),
        *("prefix_store_path", "prompt_cache_size_mb", "max_prompt_prefix_length"),
    ],
    "Access and TLS": _names(AccessOptions),
    "Logs, tracing and stopping": _names(ProcessOptions) + _names(OtlpOptions),
    "gRPC and TGIS": _names(GrpcOptions),
    "Triton model repository": _names(RepositoryOptions),
    "Replicas": _names(ClusterOptions),
}
"""A flag is shown in the first group that has it. One that is in none is a command's own, and counts as a main one."""
_TITLES = {flag(name): title for title, names in reversed(GROUPS.items()) for name in names if name not in MAIN}


def show_in_groups(console: "Console", options: "ConsoleOptions", panel: HelpPanel) -> None:
    """Print one of cyclopts' panels as several. Groups on the fields would make every engine import cyclopts."""
    show = DefaultFormatter()
    if panel.title != "Parameters":
        show(console, options, panel)
        return
    entries_shown = [
        entry.copy(default=None) if str(entry.default) in ("()", "False", '""') else entry for entry in panel.entries
    ]
    for title in MAIN_TITLE, *GROUPS:
        entries = [entry for entry in entries_shown if _TITLES.get(entry.names[0], MAIN_TITLE) == title]
        if entries:
            show(console, options, panel.copy(title=title, entries=entries))
