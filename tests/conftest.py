"""The tests' device, their order, their time budgets, and the models that several folders share."""

import gc
import os
import shutil
import signal
from collections import Counter
from itertools import chain
from pathlib import PurePosixPath

import pytest

FIRST = (
    "kernels/test_linear.py",
    "backends/test_compiling.py",
    "test_wheel.py",
    "kernels/",
    "cluster/",
    "server/test_real_model.py",
    "backends/",
    "models/",
    "server/",
    "pipelines/",
    "library/",
    "engine/",
)
"""Long files run first, so that the workers finish together. One compiles the CPU's kernels for both at the start."""
BUDGET_SECONDS = {
    "adapters": 10,
    "api": 50,
    "backends": 100,
    "cluster": 140,
    "engine": 50,
    "images": 6,
    "kernels": 40,
    "library": 80,
    "memory": 12,
    "models": 70,
    "pipelines": 80,
    "server": 280,
    "text": 40,
    ".": 15,
}
"""The time that each folder's tests should take, summed over the workers, once the kernels have been compiled."""


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests marked gpu, on one")


def pytest_configure(config):
    # The client marks /v1/completions as deprecated, but lm-eval and many others rely on it.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:tests.support.server")
    # Triton's interpreter computes masked lanes too, in NumPy.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
    config.addinivalue_line("markers", "gpu: runs on a GPU with --gpu, and otherwise in Triton's interpreter")
    if config.getoption("gpu"):
        config.option.markexpr = "gpu"
        os.environ.pop("TRITON_INTERPRET", None)
    else:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    # A worker has one core, and these libraries' threads spin while they wait for one that has none.
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # A shell starts a background job with SIGINT ignored. Children would inherit that, but they inherit no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    def rank(item):
        name = item.nodeid.removeprefix("tests/")
        return next((rank for rank, prefix in enumerate(FIRST) if name.startswith(prefix)), len(FIRST))

    items.sort(key=rank)
    gc.freeze()  # Or every full collection would walk all that the tests have imported.


def pytest_terminal_summary(terminalreporter):
    """Report each folder's time. A slow machine is no fault of the code, so going over a budget fails nothing."""
    seconds = Counter()
    for report in chain.from_iterable(terminalreporter.stats.values()):
        if isinstance(report, pytest.TestReport):
            folder = PurePosixPath(report.nodeid.partition("::")[0].removeprefix("tests/")).parent
            seconds[str(folder)] += report.duration
    if len(seconds) < 2:
        return
    terminalreporter.section("time by folder")
    for folder, spent in seconds.most_common():
        budget = BUDGET_SECONDS.get(folder, 0)
        verdict = "  over budget" if spent > budget else ""
        terminalreporter.line(f"{PurePosixPath('tests', folder)!s:<16}{spent:5.0f} s (budget {budget:3} s){verdict}")
    terminalreporter.line(f"{'all':<16}{seconds.total():5.0f} s (budget {sum(BUDGET_SECONDS.values()):3} s)")


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports as leaks whatever is not collected at exit.


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    from tests.support.server import save_tiny  # The GPU's tests need none of its clients.

    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


@pytest.fixture(scope="session")
def tiny(saved):
    return saved[0]


@pytest.fixture
def own_tiny(tiny, tmp_path):
    """A copy of the tiny model, for a test that changes its files."""
    return shutil.copytree(tiny, tmp_path / "tiny")


@pytest.fixture(scope="session")
def deep(tiny, tmp_path_factory):
    """A model for which the tiny one drafts well, at a fraction of its cost."""
    from benchmarks.deepen import deepen  # NumPy must not load before its threads are set.

    return deepen(tiny, tmp_path_factory.mktemp("deep"), times=50, faint=0.002)


@pytest.fixture(scope="module")
def collector():
    from benchmarks.collector import Collector

    with Collector() as collector:
        yield collector


@pytest.fixture(scope="session")
def tokenizer():
    """The tokenizer of SmolLM2, the tiny model and the fake one, as transformers loads it."""
    from transformers import AutoTokenizer

    from tests.support.checkpoints import SMOL, hub_folder

    return AutoTokenizer.from_pretrained(hub_folder(SMOL))


@pytest.fixture
def describing_in_process(tmp_path, monkeypatch):
    """Gives the test its own cache of GGUF descriptions, and saves it the start of a process for each."""
    from forebay.models.weights.gguf import folder
    from forebay.models.weights.gguf.__main__ import describe

    monkeypatch.setattr(folder, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(
        folder, "_describe", lambda *files: {name: text.encode() for name, text in describe(*files).items()}
    )
