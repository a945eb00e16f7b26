"""Loading and unloading other models. The server's control mode and --allow-model-upload apply, as for a client."""

from collections.abc import Mapping

from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.backend_utils.errors import TritonModelException
from forebay.pipelines.workers.child.backend_utils.text import read_name, read_text
from forebay.pipelines.workers.child.backend_utils.worker import ask, new_key


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Load a model. `config` is JSON, and each key of `files` is "file:" and a path in the model's folder."""
    contents = {read_name(key).removeprefix("file:"): bytes(memoryview(data)) for key, data in (files or {}).items()}
    ask(wire.LoadModel(new_key(), read_name(model_name), read_name(config) or None, contents))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    ask(wire.UnloadModel(new_key(), read_name(model_name), bool(unload_dependents)))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = read_text(model_version)
    latest = version in ("", "-1")
    if not (latest or (version.isdecimal() and len(version) < 19)):
        raise TritonModelException(f"The version {version!r} is not a number. Give one, or none for the latest.")
    return bool(ask(wire.IsModelReady(new_key(), read_name(model_name), None if latest else int(version))))
