"""Turns huggingface_hub's progress bars into log lines. On a terminal the library draws its own."""

from typing import Any

from forebay.runtime.progress import LoggedProgress, on_terminal


class _LoggedDownload(LoggedProgress):
    """The library makes bars for files, for bytes received and for bytes written. Only the last has a true total."""

    def __init__(self, **settings: Any) -> None:
        has_total = "total_fmt" in settings.get("bar_format", "{total_fmt}")
        is_shown = settings.get("unit") == "B" and has_total
        super().__init__(None, **settings | {"desc": "Downloading", "disable": not is_shown})


def download_bar() -> Any:
    """Return the `tqdm_class` for a download."""
    return None if on_terminal() else _LoggedDownload
