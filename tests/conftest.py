"""Models that tests of the server and of the Python API share."""

import pytest

from benchmarks.deepen import deepen
from tests.support.server import save_tiny


def pytest_configure(config):
    # The client marks /v1/completions as deprecated, but lm-eval and many others rely on it.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:tests.support.server")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


@pytest.fixture(scope="session")
def tiny(saved):
    return saved[0]


@pytest.fixture(scope="session")
def deep(tiny, tmp_path_factory):
    """A model for which the tiny one drafts well, at a fraction of its cost."""
    return deepen(tiny, tmp_path_factory.mktemp("deep"), times=50, faint=0.002)
