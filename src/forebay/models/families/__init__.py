"""Model families. Each file here turns a config.json into a `Model`, and lists what it serves in `FAMILIES`.

The registry finds every file in this folder, so a new family needs no other edit. `mistral.py` is the shortest example.
To compare a family with transformers, give it an entry in `FAMILIES` in tests/support/checkpoints.py.
A default in a family's config is the one that transformers applies when config.json leaves the field out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from forebay.models.model import Model
from forebay.models.pooling import PoolingHead


@dataclass(frozen=True)
class Family:
    """The declaration of one `model_type`."""

    model_type: str
    architecture: str
    """The class of transformers that config.json names under `architectures`."""
    config: type[msgspec.Struct]
    """The fields of config.json that the family reads."""
    build: Callable[[Any], Model]
    """The function that makes the model from an instance of `config`."""
    ignored_tensors: tuple[str, ...] = ()
    """Regular expressions for this family's stored tensors that cannot change an answer.

    Each is searched for in a tensor's name, after prefixes such as `model.` have been removed. Any other unused tensor
    is refused, except for the leftovers that `weights/checkpoint.py` allows in every family.
    """
    classifier: Callable[[Any, int], PoolingHead] | None = None
    """The function that makes an encoder's classification head from its config and the number of labels.

    Only encoders have one. Decoders all share the head that `heads.py` builds.
    """
    prepare_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """The function that rewrites config.json before it is checked, for a family that renames fields.

    A multimodal checkpoint's `text_config` has already been merged into what it is given.
    """
    other_architectures: tuple[str, ...] = ()
    """Further classes that published checkpoints of this model type name."""
    with_tower: Callable[[Model, dict[str, Any]], Model] | None = None
    """The function that adds a multimodal checkpoint's vision tower to the text model that `build` made.

    It is given all of config.json, with the fields of `towers.MultimodalConfig` added.
    """
