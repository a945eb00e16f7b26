"""Loading the same model into a new engine.

The model's files must not have changed, since the memory plan, the tokenizer and unfinished answers all depend on them.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from forebay.engine.messages import Ready, Start
from forebay.models.cache import cache_folder, mark_used
from forebay.models.hub import locate
from forebay.models.preprocessor import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG
from forebay.models.weights.gguf.index import read_index
from forebay.runtime.errors import EngineFailure, StartupError
from forebay.serving.supervision.engine_client import EngineTransport

MAX_START_SECONDS = 900
MAX_SECONDS_PER_GIB = 60
"""A start gets this much longer for each GiB of weight files, which it may have to read and pack again."""
CONFIGS = "config.json", PREPROCESSOR_CONFIG, PROCESSOR_CONFIG


@dataclass(frozen=True)
class _Fingerprint:
    configs: list[bytes]
    weights: list[tuple[int, int]]
    """The size and the modification time of each weight file."""


@dataclass(frozen=True)
class _LoadedModel:
    source: str
    revision: str | None
    mmproj: str | None
    folder: Path
    fingerprint: _Fingerprint


class EngineRestarter:
    def __init__(self, sources: list[str | None], revision: str | None, mmproj: str | None, settings: Start) -> None:
        """`sources` name the model and its draft model, and `settings` started the first engine."""
        self._settings = replace(settings, trace=None)
        folders = settings.folder, settings.draft_folder
        self._models = [
            _LoadedModel(source, own_revision, own_mmproj, Path(folder), _fingerprint(Path(folder)))
            for source, own_revision, own_mmproj, folder in zip(
                sources, (revision, None), (mmproj, None), folders, strict=True
            )
            if source and folder
        ]
        stored = sum(size for model in self._models for size, _ in model.fingerprint.weights)
        self._max_seconds = MAX_START_SECONDS + MAX_SECONDS_PER_GIB * (stored >> 30)

    async def boot(
        self, build_vocabulary: Callable[[], list[bytes]], context: int, engine: EngineTransport, step: int
    ) -> Ready:
        """Load the model into `engine`, which counts its steps from `step`."""
        await asyncio.to_thread(self._check_files)
        engine.start(replace(self._settings, first_step=step))
        try:
            async with asyncio.timeout(self._max_seconds):
                vocabulary = await asyncio.to_thread(build_vocabulary)  # It takes 0.3 s for 128,000 tokens.
                await engine.measured()
                ready = await engine.load(vocabulary)
        except TimeoutError:
            raise StartupError(f"The engine did not start in {self._max_seconds} s.") from None
        if ready.footprint.gpu:
            ready.footprint.gpu.check(context)
        return ready

    def _check_files(self) -> None:
        for model in self._models:
            if model.folder.is_relative_to(cache_folder()):
                mark_used(model.folder)  # A GGUF file's description must not expire while it is read.
            if not model.folder.is_dir():  # A cache may have been deleted.
                locate(model.source, model.revision, mmproj=model.mmproj)
            if _fingerprint(model.folder) != model.fingerprint:
                raise EngineFailure(
                    f"The engine has ended, and the files of {model.source} have changed. Restart Forebay."
                )


def _fingerprint(folder: Path) -> _Fingerprint:
    """Return a value that changes if the model's configs or weights do."""
    try:
        gguf = read_index(folder)
        weights = map(Path, gguf.files) if gguf else sorted(folder.glob("*.safetensors"))
        stats = [path.stat() for path in weights]
        configs = [(folder / name).read_bytes() for name in CONFIGS if (folder / name).exists()]
        return _Fingerprint(configs, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
    except (OSError, StartupError):
        return _Fingerprint([], [])
