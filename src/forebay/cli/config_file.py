"""The TOML file of --config. Its top level has the flags of `forebay serve`, and each [models.NAME] lists a model."""

import tomllib
from pathlib import Path
from typing import Any, get_type_hints

from cyclopts import App, ArgumentCollection, config

from forebay.config.catalog import read_model_tables, read_settings
from forebay.config.options import Options
from forebay.config.server_options import (
    AccessOptions,
    ClusterOptions,
    GrpcOptions,
    OtlpOptions,
    ProcessOptions,
    RepositoryOptions,
)
from forebay.runtime.errors import StartupError

FLAG_TYPES: dict[str, Any] = {
    "model": tuple[str, ...],
    "host": str,
    "port": int,
    "served_model_name": str,
    "enable_auto_tool_choice": bool,
}
for _group in Options, GrpcOptions, RepositoryOptions, AccessOptions, ProcessOptions, OtlpOptions, ClusterOptions:
    FLAG_TYPES |= get_type_hints(_group)


class ConfigFile:
    def __init__(self, path: Path) -> None:
        from forebay.models.files import read_text

        text = read_text(path, "Give --config the path of a TOML file.")
        folder = path.absolute().parent
        try:
            document = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise StartupError(f"{path} is not valid TOML: {error}. {_toml_remedy(str(error))}") from None
        try:
            self.models = read_model_tables(document.pop("models", {}), folder, FLAG_TYPES)
            _refuse_misplaced(document)
            self.flags = read_settings(document, FLAG_TYPES, folder)
        except StartupError as error:
            raise StartupError(f"{path}: {error}") from None


def apply_config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Give the file's values to the flags that neither the command line nor a variable has set.

    cyclopts calls this as a source of configuration. The command then gets the `ConfigFile` in place of its path, so
    the file is read only once, and may be a pipe.
    """
    for argument in arguments:
        if argument.name == "--config" and argument.tokens:
            [token] = argument.tokens
            file = ConfigFile(Path(token.value).expanduser())
            argument.tokens = [token.evolve(value="", implicit_value=file)]
            # The keys have been checked. One that is unknown here is a flag of `serve` that `plan` does not need.
            flags = {key: value for key, value in file.flags.items() if value != ()}
            config.Dict(flags, source=token.value, use_commands_as_keys=False, allow_unknown=True)(
                app, commands, arguments
            )


def _refuse_misplaced(document: dict[str, Any]) -> None:
    for key, value in document.items():
        has_table = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(v, dict) for v in value))
        if has_table and key.replace("-", "_") != "lora_modules":
            raise StartupError(
                f"[{key}] is no table of this file. A model's is [models.NAME], and flags go above the first table."
            )
        if key.replace("-", "_") in ("aliases", "on_demand"):
            raise StartupError(f"{key} is for one model. Put it in that model's table, under [models.NAME].")


def _toml_remedy(problem: str) -> str:
    if "twice" in problem or "overwrite" in problem:
        return "That model or key is there already, so rename one or leave it out."
    if "table declaration" in problem:
        return 'A name with a slash, a colon or a space needs quotes, as in [models."team/model"].'
    if "\\" in problem or "hex value" in problem:
        return "Write a path with forward slashes, or in single quotes."
    return 'Write key = value, with text and sizes in straight quotes, as in memory = "4GiB", and true in lower case.'
