"""Each module writes its models in `fill`, and its tests share one server. Every test leaves that with nothing held."""

import pytest

from tests.support.repository import Folder, serving_repository


@pytest.fixture(scope="module")
def shared(request, tmp_path_factory):
    request.module.fill(folder := Folder(tmp_path_factory.mktemp("repository")))
    with serving_repository(folder, *getattr(request.module, "FLAGS", ())) as triton:
        yield triton


@pytest.fixture
def triton(shared):
    yield shared
    shared.wait_until_idle()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return Folder(tmp_path / "models")
