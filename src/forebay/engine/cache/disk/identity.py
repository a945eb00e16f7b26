"""Names everything but a request that decides the bytes of a page. The page's own key covers the request."""

from pathlib import Path

import ml_dtypes
import numpy as np

from forebay.backends.loading import ModelFiles
from forebay.backends.protocol import Backend
from forebay.models.cache import digest_of, name_for, state_of
from forebay.runtime.errors import StartupError

SOURCE_ROOT = Path(__file__).parents[3]
PACKAGES = "models", "backends", "engine"
"""This code reads the weights, builds and runs the model, lays out a page, and makes the page's key and file."""


def model_identity(folder: Path, files: ModelFiles, backend: Backend) -> str:
    """Call this once the back end has loaded the model. Files count by their content, so a model may be moved."""
    sources = sorted(source for package in PACKAGES for source in (SOURCE_ROOT / package).rglob("*.py"))
    try:
        identity = name_for(
            list(map(digest_of, files.weights.files)),
            (folder / "config.json").read_bytes(),
            files.model.embedding,
            files.model.blocks,  # With some kinds of rotary scaling, --max-model-len changes these.
            files.model.tower,  # The image processor's settings, which are not in config.json, scale its pixels.
            [name_for(source.read_bytes()) for source in sources],
            (np.__version__, ml_dtypes.__version__),
            (backend.arithmetic, backend.cache_groups, backend.page_bytes),
        )
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}. Restore it, and start again.") from None
    for path, state in files.weights.files.items():
        if state_of(path) != state:
            raise StartupError(f"{path} changed while it was being read. Start again once it is complete.")
    return identity
