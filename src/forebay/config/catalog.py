"""The models that a server lists, each with its names and its options. No request can load any other."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from forebay.config.options import Options, flag, limits_as_text
from forebay.config.validation import typed
from forebay.runtime.errors import InvalidRequest, StartupError, respell_options

_OPTION_TYPES = {name: kind for name, kind in get_type_hints(Options).items() if name != "client_timeout"}
MODEL_KEYS: Mapping[str, Any] = {"model": str, "aliases": tuple[str, ...], "on_demand": bool} | _OPTION_TYPES
"""The keys of a model's table, with their types."""
_KEY_SPELLINGS = {flag(name): name for name in _OPTION_TYPES}
_PATH_KEYS = (
    *("chat_template", "kv_cache_dir", "prefix_store_path"),
    *("tls_cert", "tls_key", "tls_client_ca", "model_repository"),
)


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str
    """A hub id, a folder or a GGUF file."""
    options: Options
    aliases: tuple[str, ...] = ()
    on_demand: bool = False
    """Whether the model loads on first use, and may be unloaded when another needs the room."""
    own_options: frozenset[str] = frozenset()
    """The options that were set for this model alone. It has the others from the server."""
    task: str | None = None
    """What the model's config says that it does, where that has been read. A loaded model knows more exactly."""
    takes_images: bool = False
    """Whether the model will be served with a vision tower, where its config has been read."""

    @property
    def names(self) -> tuple[str, ...]:
        """Every name by which a request reaches this model, except those of adapters that are loaded later."""
        return self.name, *self.aliases, *self.options.loras


@contextmanager
def naming_model(name: str) -> Iterator[None]:
    """Say which of several models a failure to start is about."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from None


def list_models(
    sources: Sequence[str], name: str | None, tables: Mapping[str, Mapping[str, Any]], shared: Options
) -> tuple[ModelSpec, ...]:
    """Return the models of the command line, and then those of the `tables`, which `read_model_tables` has checked."""
    if name and not sources:
        raise StartupError("--served-model-name is for MODEL, and none is given. Leave it out.")
    if name and len(sources) > 1:
        raise StartupError("--served-model-name is for one MODEL. To name several, list them in a --config file.")
    for source in sources:
        if source.endswith(".toml"):
            raise StartupError(f"{source} is no model. Give it as --config {source}.")
    specs = [ModelSpec(name or source, source, shared) for source in sources]
    specs += [_spec_from_table(key, table, shared) for key, table in tables.items()]
    if shared.revision and sum("revision" not in spec.own_options for spec in specs) > 1:
        raise StartupError("--revision is for one model, and there are several. Set it in a --config file's table.")
    _refuse_twice_listed(specs)
    return tuple(specs)


def check_names(specs: Sequence[ModelSpec]) -> None:
    """Refuse a name that would reach two models."""
    owners: dict[str, ModelSpec] = {}
    for spec in specs:
        for name in spec.names:
            owner = owners.setdefault(name, spec)
            if owner is not spec:
                raise StartupError(f"The name {name!r} is given to both {owner.name!r} and {spec.name!r}. Change one.")
        if set(spec.aliases) & set(spec.options.loras):
            raise StartupError(f"An alias of {spec.name!r} is also the name of one of its adapters. Change one.")


def _refuse_twice_listed(specs: Sequence[ModelSpec]) -> None:
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            raise StartupError(f"The model {name!r} is listed twice. Leave one out, or give it another name.")


def _spec_from_table(name: str, table: Mapping[str, Any], shared: Options) -> ModelSpec:
    own = {key: value for key, value in table.items() if key in _OPTION_TYPES}
    try:
        options = replace(shared, **_overridden_by(own) | own)
    except StartupError as error:
        raise StartupError(f"In the table of the model {name!r}, {respell_options(error, _KEY_SPELLINGS)}") from None
    aliases = tuple(alias for alias in dict.fromkeys(table.get("aliases", ())) if alias != name)
    return ModelSpec(name, table["model"], options, aliases, table.get("on_demand", False), frozenset(own))


def _overridden_by(own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the shared options that would contradict a model's own."""
    names = []
    if own.get("quantize", "none") != "none":
        names += ["dtype"]
    if own.get("dtype", "auto") != "auto":
        names += ["quantize"]
    if "cpu" in (own.get("device"), own.get("backend")):
        names += ["device", "gpu_memory", "tensor_parallel_size"]
    if own.get("allow_lora_loading") is False and not own.get("lora_modules"):
        names += ["max_lora_rank"]
    return {field.name: field.default for field in fields(Options) if field.name in names}


def read_model_tables(tables: object, folder: Path, server_keys: Collection[str] = ()) -> dict[str, dict[str, Any]]:
    """Check the `models` of a configuration. Paths are relative to `folder`, and `server_keys` belong elsewhere."""
    if not isinstance(tables, dict):
        raise StartupError('models must be tables by name. Begin each with [models.NAME], then model = "...".')
    return {str(name): _read_model_table(str(name), table, folder, server_keys) for name, table in tables.items()}


def _read_model_table(name: str, table: object, folder: Path, server_keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise StartupError(f'models.{name} must be a table. Begin it with [models.{name}], then model = "...".')
    for key, value in table.items():
        if isinstance(value, dict) and _plain_key(key) not in MODEL_KEYS:
            raise StartupError(f'A name with a dot needs quotes. Write [models."{name}.{key}"].')
        if _plain_key(key) == "served_model_name":
            raise StartupError(f"The model {name!r} has its table's name. For more names, set aliases, not {key}.")
        if _plain_key(key) in server_keys and _plain_key(key) not in MODEL_KEYS:
            raise StartupError(f"{key} is for the whole server, not for {name!r}. Move it above the first table.")
    try:
        settings = read_settings({"model": name} | table, MODEL_KEYS, folder)
    except StartupError as error:
        raise StartupError(f"In the table of the model {name!r}, {error}") from None
    for given in name, *settings.get("aliases", ()):
        if not given or given != given.strip() or not given.isprintable():
            raise StartupError(f"{given!r} cannot name a model. Give printable text with no space at either end.")
    return settings


def read_settings(table: Mapping[str, Any], types: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a table with its keys spelt as in `types`, its values checked, and its paths resolved from `folder`."""
    settings: dict[str, Any] = {}
    for given_key, value in table.items():
        key = _plain_key(given_key)
        if key not in types:
            similar = get_close_matches(key.lower(), types, n=1)
            remedy = f"Did you mean {similar[0]}?" if similar else "The keys are the flags of `forebay serve --help`."
            raise StartupError(f"the key {given_key!r} is unknown. {remedy}")
        if key in settings:
            raise StartupError(f"{key} is set twice, in two spellings. Leave one out.")
        settings[key] = _resolve_paths(key, _read_value(key, value, types[key]), folder)
    return settings


def _plain_key(key: object) -> str:
    return str(key).removeprefix("--").replace("-", "_")


def _read_value(key: str, value: Any, kind: Any) -> Any:
    """Like a flag, a repeatable key may have a single value, and it does not matter whether a number is quoted."""
    if isinstance(value, str) and kind in (bool, int, float, int | None):
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value, kind, strict=False)
    if isinstance(value, str) and kind in (tuple[str, ...], tuple[Path, ...]):
        value = [value]
    if type(value) is int and kind in (str, str | None):
        value = str(value)
    if key == "limit_mm_per_prompt":
        value = limits_as_text(value)
    try:
        if key == "lora_modules" and isinstance(value, dict):
            value = [f"{name}={source}" for name, source in typed(key, value, dict[str, str]).items()]
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise StartupError(f"{key} is {value!r}, but must be one of {', '.join(map(repr, get_args(kind)))}.")
        return typed(key, value, kind)
    except InvalidRequest as error:
        raise StartupError(str(error)) from None


def _resolve_paths(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, tuple):
        return tuple(_resolve_paths(key, each, folder) for each in value)
    if not value:
        return value
    if key in _PATH_KEYS:
        return type(value)(folder / os.path.expanduser(value))  # noqa: PTH111
    if key in ("model", "draft_model"):
        return _resolve_source(value, folder)
    if key == "lora_modules":
        name, equals, source = value.partition("=")
        return name + equals + _resolve_source(source, folder)
    return value


def _resolve_source(source: str, folder: Path) -> str:
    """A source is a path if it is written as one, or if it is there. Otherwise it is a hub id."""
    is_path = source.startswith(".") or (source and os.path.exists(folder / source))  # noqa: PTH110
    return str(folder / source) if is_path else source
