"""The import of a model's own Python file."""

import ast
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
    try:
        spec.loader.exec_module(module)
    except ModuleNotFoundError as error:
        if not error.name:
            raise
        missing = ", ".join(map(repr, dict.fromkeys([error.name, *_missing_imports(file)])))
        raise WorkerError(
            f"{file.name} cannot be imported. No module named {missing}. "
            "Install the model's packages beside Forebay, or in the environment that EXECUTION_ENV_PATH names."
        ) from None
    return module


def _missing_imports(file: Path) -> list[str]:
    """Return the packages that a file imports unconditionally and that are not installed. Python names only one."""
    names: list[str] = []
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
        elif "attr='path'" in ast.dump(statement):  # A change to sys.path may be what finds the later ones.
            break
    packages = [name.partition(".")[0] for name in names]
    return [name for name in packages if name not in sys.modules and not importlib.util.find_spec(name)]
