"""What a model's folder holds besides its config: the list of weight files, and its authors' generation settings."""

from pathlib import Path
from typing import Annotated

import msgspec

from forebay.models.config import Count, Positive
from forebay.models.json_files import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class GenerationConfig(msgspec.Struct, frozen=True):
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Share | None = None
    top_k: int | None = None
    min_p: Share | None = None
    repetition_penalty: Positive | None = None
    max_new_tokens: Count | None = None
    eos_token_id: int | list[int] | None = None


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def shards(folder: Path) -> list[str]:
    """The names of the weight files that the folder should hold. As in transformers, a whole file comes first."""
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        return indexed_shards(folder)
    return [SINGLE]


def indexed_shards(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX, _Index).weight_map.values()))


def generation_config(folder: Path) -> GenerationConfig:
    """Where generation_config.json names no end token, config.json's counts."""
    path = folder / "generation_config.json"
    config = read_json(path, GenerationConfig) if path.exists() else GenerationConfig()
    if config.eos_token_id is None:
        return msgspec.structs.replace(config, eos_token_id=read_json(folder / "config.json", _EndTokens).eos_token_id)
    return config
