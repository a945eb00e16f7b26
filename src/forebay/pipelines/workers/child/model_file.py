"""The import of a model's own Python file."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from forebay.pipelines.workers.child.connection import WorkerError


def import_model_file(file: Path) -> ModuleType:
    sys.path += [str(file.parent), str(file.parent.parent)]
    sys.dont_write_bytecode = True  # The repository is not ours to write to.
    # As in Triton, the version's folder is its package, so relative imports work and the name `model` is free.
    spec = importlib.util.spec_from_file_location(f"{file.parent.name}.{file.stem}", file)
    if not (spec and spec.loader):
        raise WorkerError(f"{file.name} is not a Python file.")
    if b"\0" in file.read_bytes() and file.suffix == ".py":
        raise WorkerError(f"{file.name} is UTF-16 or binary, which Python cannot run. Save it as UTF-8.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
