import pytest


@pytest.fixture
def describing_in_process(tmp_path, monkeypatch):
    """Gives the test its own cache of GGUF descriptions, and saves it the start of a process for each."""
    from forebay.models.weights.gguf import folder
    from forebay.models.weights.gguf.__main__ import describe

    monkeypatch.setattr(folder, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(
        folder, "_describe", lambda *files: {name: text.encode() for name, text in describe(*files).items()}
    )
