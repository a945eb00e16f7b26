"""Gives each of several models those of the server's options that fit it, going by its config. No weights are read.

An option in a model's own table always stands. An option that fits no model stays with all, as it would with one.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forebay.config.catalog import ModelSpec, check_names
from forebay.config.options import Options, changed, flag
from forebay.models.hub import locate
from forebay.models.model import LanguageHead, Model
from forebay.models.registry import has_tower, read_model
from forebay.models.weights.checkpoint import open_weights
from forebay.models.weights.quantized.config import read_method
from forebay.runtime.errors import StartupError
from forebay.serving.planning import context_of, is_single_model

log = logging.getLogger(__name__)
FOR_DECODERS = "draft_model", "kv_cache_dir", "kv_cache_dir_size"
FOR_GENERATION = (
    *("chat_template", "chat_template_content_format", "tool_call_parser", "reasoning_parser"),
    *("lora_modules", "allow_lora_loading", "max_lora_rank", "prefix_store_path", "max_prompt_prefix_length"),
    "tensor_parallel_size",
    *FOR_DECODERS,
)


def fit_shared_options(specs: Sequence[ModelSpec], server: Options) -> list[ModelSpec]:
    """Return the models as the registry takes them. This may download their configs."""
    if is_single_model(specs):
        check_names(specs)
        [only] = specs
        return [replace(only, options=replace(only.options, memory=server.memory or only.options.memory))]
    inspected = [_inspect(spec) for spec in specs]
    fit_none = {name for name in changed(server) if all(name in unfit for _, unfit in inspected)}
    fitted = []
    for spec, unfit in inspected:
        dropped = (_shared(spec) & unfit) - fit_none
        if dropped:
            log.info("%s runs without %s, which only other models can take.", spec.name, _flags(dropped))
        fitted.append(_without(spec, dropped | (_shared(spec) & {"memory"})))
    _check_adapters(fitted)
    check_names(fitted)
    return fitted


def _inspect(spec: ModelSpec) -> tuple[ModelSpec, set[str]]:
    """Return the model with its task, and the options that it cannot take."""
    options = spec.options
    unfit = {"allow_lora_loading"} if spec.on_demand else set()
    try:
        folder = locate(spec.source, options.revision, config_only=True, mmproj=options.wanted_mmproj)
        model = read_model(folder)
        generates = isinstance(model.head, LanguageHead)
        if generates:  # Some can be stretched past their trained length.
            model = read_model(folder, options.max_model_len)
        takes_images = bool(options.max_images) and has_tower(folder)
        if {"quantize", "dtype"} & _shared(spec) and _is_quantized(folder, model):
            unfit |= {"quantize", "dtype"}
    except StartupError as error:
        if not spec.on_demand:
            raise StartupError(f"{spec.name}: {error}") from None
        log.warning("%s may fail to load. %s", spec.name, error)
        return spec, unfit | {"lora_modules"}
    if not generates:
        unfit.update(FOR_GENERATION)
    if model.encoder:
        unfit.update(FOR_DECODERS)
    if (options.max_model_len or 0) > context_of(model, options):
        unfit.add("max_model_len")
    task = "completion" if isinstance(model.head, LanguageHead) else model.head.task
    return replace(spec, task=task, takes_images=takes_images), unfit


def _is_quantized(folder: Path, model: Model) -> bool:
    return bool(read_method(folder) or open_weights(folder, model, declared=True).format.scales)


def _shared(spec: ModelSpec) -> set[str]:
    return set(changed(spec.options)) - spec.own_options


def _without(spec: ModelSpec, names: set[str]) -> ModelSpec:
    defaults = {name: getattr(Options, name) for name in names}
    if not any(defaults.get(name, getattr(spec.options, name)) for name in ("lora_modules", "allow_lora_loading")):
        defaults["max_lora_rank"] = Options.max_lora_rank
    return replace(spec, options=replace(spec.options, **defaults))


def _check_adapters(specs: Sequence[ModelSpec]) -> None:
    owners = [spec.name for spec in specs if "lora_modules" in _shared(spec)]
    if len(owners) > 1:
        raise StartupError(
            f"--lora-modules could be for {' or '.join(owners)}. Set it in one model's table in a --config file."
        )
    for spec in specs:
        if spec.on_demand and spec.options.allow_lora_loading:
            raise StartupError(
                f"{spec.name} is on_demand, so unloading it would lose the adapters that clients had loaded. "
                "List its adapters in lora_modules, and leave --allow-lora-loading out."
            )


def _flags(names: set[str]) -> str:
    return ", ".join(map(flag, sorted(names)))
