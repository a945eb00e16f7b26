"""`forebay batch`: see what is left of a file of requests, and only then start the model for it."""

import gc
import logging
import os
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import uvloop
from tqdm import tqdm

from forebay.api.app import create_router
from forebay.api.batch.index import LineIndex
from forebay.api.batch.lines import Addons, LineError
from forebay.api.batch.output import OutputFile
from forebay.api.batch.provenance import Provenance
from forebay.api.batch.runner import BatchRunner
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options, changed, flag
from forebay.runtime.errors import EngineFailure, ForebayError, StartupError
from forebay.serving.registry import open_registry

log = logging.getLogger(__name__)
EXIT_SOME_FAILED = 3
RESUME = "Finished lines are kept; run the same command again for the rest."


class Progress:
    def __init__(self, index: LineIndex) -> None:
        self.failed = 0
        self._total = index.total
        self._finished = index.finished
        self._bar: tqdm | None = None

    def show(self) -> tqdm:
        """Call this once the model has loaded, since the time that takes would spoil the estimate."""
        seconds = 0.1 if sys.stderr.isatty() else 10
        self._bar = tqdm(total=self._total, initial=self._finished, unit="line", mininterval=seconds, smoothing=0)
        return self._bar

    def report(self, number: int, fault: LineError | None) -> None:
        self._finished += 1
        if fault:
            self.failed += 1
            tqdm.write(f"Line {number}: {fault.message}", sys.stderr)
        if self._bar is not None:
            self._bar.update()


def run(source: Path, target: Path, model: str | None, name: str | None, options: Options) -> None:
    server_only = {"client_timeout", "allow_lora_loading"}.intersection(changed(options))
    if server_only:
        raise StartupError(f"{flag(min(server_only))} is for a server, and a batch has no clients. Leave it out.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        with ExitStack() as stack:
            index = LineIndex(source, stack)
            model = _choose_model(index, model, name, options)
            output = OutputFile(target, index, Provenance(model, options), stack)
            progress = Progress(index)
            if index.finished:
                log.info("%s already has %d of %d results.", target, index.finished, index.total)
            if output.unverified:
                log.warning(
                    "%d of them are from an older Forebay, which recorded only the model's name. "
                    "If the files behind that name have changed since, delete the output and run again.",
                    output.unverified,
                )
            for line, fault in index.faults():
                output.add_fault(line, fault)
                progress.report(line, fault)
            if index.runnable:
                uvloop.run(_answer(index, output, progress, model, name, options))
            output.sync()
    except OSError as error:
        raise ForebayError(f"Cannot go on with {target}: {error.strerror}. Check the disk's space. {RESUME}") from None
    except sqlite3.OperationalError as error:
        raise ForebayError(f"Cannot index {source}: {error}. Set TMPDIR to a folder with room.") from None
    except EngineFailure as error:
        raise ForebayError(f"{error} {RESUME}") from None
    log.info(
        "%d succeeded and %d failed. The results are in %s.", index.total - progress.failed, progress.failed, target
    )
    if progress.failed:
        sys.exit(EXIT_SOME_FAILED)


async def _answer(
    index: LineIndex, output: OutputFile, progress: Progress, model: str, name: str | None, options: Options
) -> None:
    with ExitStack() as stack:
        output.provenance.fingerprint(Addons(has_images=True))  # Hash the model's files before the engine reads them.
        registry = await open_registry([ModelSpec(name or model, model, options)], options, False, None, stack)
        output.provenance.check_unchanged()
        runner = BatchRunner(registry, create_router(registry, options.client_timeout), output, progress.report)
        gc.freeze()
        with closing(progress.show()):
            # As many again wait ready, so that a place in the engine is filled in the step that frees it.
            await runner.run(index, options.max_num_seqs + min(options.max_num_seqs, options.max_queued))
        await registry.stop()


def _choose_model(index: LineIndex, model: str | None, name: str | None, options: Options) -> str:
    named = index.models(options.loras, limit=2)
    if model is not None:
        if len(named) == 1 and named[0] != (name or model):
            log.warning(
                "Lines name the model %r. For %s to answer them, give that as --served-model-name.", *named, model
            )
        return model
    if name:
        raise StartupError("--served-model-name renames --model, and none is given. Add that, or leave it out.")
    if len(named) > 1:
        raise StartupError(f"{index.path} names both {' and '.join(named)}, and a batch runs one model. Give --model.")
    if not named and index.runnable:
        raise StartupError(f"No line of {index.path} names a base model. Give --model.")
    return named[0] if named else ""


def _stop(number: int, _: object) -> None:
    """Exit at once. The output file is safe at any moment, and the engine exits when its socket closes."""
    try:
        os.write(2, f"\nforebay: Stopped. {RESUME}\n".encode())
    finally:
        os._exit(128 + number)
