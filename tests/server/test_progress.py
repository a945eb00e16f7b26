"""Progress at start-up, on a terminal and in a log."""

import io
import itertools
from types import SimpleNamespace

import pytest

from forebay.models.hub_progress import download_bar
from forebay.runtime import progress


@pytest.fixture
def lines(monkeypatch):
    """The lines logged, under a clock that moves a second whenever it is read."""
    logged = []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(progress, "log", SimpleNamespace(info=lambda text, *values: logged.append(text % values)))
    return logged


def advance(bar, steps):
    for _ in range(steps):
        bar.update(1)
        bar.refresh()


def test_a_log_gets_a_few_plain_lines(lines, capsys):
    with progress.progress("Packing", total=1000) as bar:
        advance(bar, 1000)
    assert lines == [f"Packing: {percent}%" for percent in range(0, 100, 10)]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(lines, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", screen)
    with progress.progress("Packing", total=4) as bar:
        advance(bar, 2)
    assert "\rPacking:  50%|" in screen.getvalue() and not lines and download_bar() is None


def test_only_one_of_the_hubs_bars_is_logged(lines, capsys):
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    with XetDownloadProgressReporter(
        reconstruction_desc="model.gguf", total=100, log_level=0, tqdm_class=download_bar()
    ) as reporter:
        advance(reporter.transfer_bar, 60)
        advance(reporter.reconstruction_bar, 25)
    assert lines == ["Downloading: 1%", "Downloading: 14%", "Downloading: 24%"]
    assert capsys.readouterr() == ("", "")
