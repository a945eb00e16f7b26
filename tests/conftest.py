"""Which device the tests use, and the models that tests of the server and of the Python API share."""

import os
import shutil

import pytest

from benchmarks.deepen import deepen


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
    """For a test that touches its files."""
    return shutil.copytree(tiny, tmp_path / "tiny")


@pytest.fixture(scope="session")
def deep(tiny, tmp_path_factory):
    """A model for which the tiny one drafts well, at a fraction of its cost."""
    return deepen(tiny, tmp_path_factory.mktemp("deep"), times=50, faint=0.002)
