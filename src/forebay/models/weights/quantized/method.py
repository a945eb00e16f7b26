"""The interface through which a quantization_config describes each of a model's modules."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from forebay.models.config import unsupported
from forebay.models.files import parse
from forebay.models.layers import Linear, Weight
from forebay.models.model import LanguageHead, Model, find_all
from forebay.models.weights.formats import BLOCK
from forebay.models.weights.quantized.scheme import Scheme
from forebay.runtime.errors import StartupError

T = TypeVar("T")
_WRAPPED_PREFIXES = "model.language_model.", "language_model.model.", "model.text_model."
"""transformers has had these names for the text model within a multimodal one."""


class ModuleRole(Enum):
    EMBEDDING = auto()
    TOWER = auto()
    """A product in a vision tower. Most quantizers leave those alone."""
    INPUT_PROJECTION = auto()
    """A product that comes before the blocks."""
    PROJECTION = auto()
    EXPERT = auto()
    ROUTER = auto()
    """A router, or another small matrix of gates that quantizers leave alone."""
    HEAD = auto()


@dataclass(frozen=True)
class Module:
    """A matrix, as a quantizer knows it."""

    names: list[str]
    """Each name that its module may have had when it was quantized."""
    role: ModuleRole
    transposed: bool

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, self.names))


class Method(ABC):
    """The files decide whether a module is quantized, since no method's config lists all that its quantizer skips."""

    multimodal = False
    """Whether the text model's modules have a prefix."""

    @abstractmethod
    def scheme(self, module: Module) -> Scheme | None:
        """Returns how the module is stored if it is quantized, or None if the config has no scheme for it."""

    @abstractmethod
    def skips(self, module: Module) -> bool:
        """Returns whether the module is expected to be plain. Only a plan made without the files relies on this."""

    def module(self, weight: Weight, role: ModuleRole) -> Module:
        names = []
        for layout in (weight, *weight.layouts):
            name = layout.name.replace("*", str(weight.expert or 0)).removesuffix(".weight")
            if not self.multimodal or role is ModuleRole.TOWER:
                names.append(name)
            elif role is ModuleRole.HEAD:
                names += [name, f"language_model.{name}"]
            else:
                names += [prefix + name.removeprefix("model.") for prefix in _WRAPPED_PREFIXES]
        return Module(names, role, weight.transposed)


def module_roles(model: Model) -> dict[Weight, ModuleRole]:
    """Returns the weights that a quantizer may have changed: those of the model's products and look-ups."""
    roles = {}
    for weight in (weight for layer in find_all(model, Linear) for weight in layer.weights):
        if weight.experts:
            roles[weight] = ModuleRole.EXPERT
        elif weight.exact and weight.shape == weight.whole_shape:
            roles[weight] = ModuleRole.ROUTER
        else:
            roles[weight] = ModuleRole.PROJECTION
    for layer in find_all(model.tower, Linear):
        roles |= dict.fromkeys(layer.weights, ModuleRole.TOWER)
    if isinstance(model.head, LanguageHead):
        roles |= dict.fromkeys(model.head.output.weights, ModuleRole.HEAD)
    tables = find_all(model.embedding, Linear)
    if model.encoder:
        tables += find_all(model.encoder.embedding, Linear)
    if model.per_layer_embedding:
        tables.append(model.per_layer_embedding.table)
        roles |= dict.fromkeys(model.per_layer_embedding.projection.weights, ModuleRole.INPUT_PROJECTION)
    for table in tables:
        roles |= dict.fromkeys(table.weights, ModuleRole.EMBEDDING)
    return roles


def parse_settings(settings: Any, kind: type[T]) -> T:
    return parse(settings, kind, "quantization_config")


def refusal(field: str, value: object, remedy: str = "Choose a model that was quantized without it.") -> StartupError:
    return unsupported(f"quantization_config.{field}", value, remedy)


def require(field: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise refusal(field, value, f"Choose a model that has {' or '.join(map(repr, supported))}.")


def checked_group_size(field: str, size: int | None) -> int | None:
    """Returns the size, or None for one group of all the inputs."""
    if size is None or size == -1:
        return None
    if size <= 0 or size % BLOCK:
        raise refusal(field, size, f"Choose a model whose groups are a multiple of {BLOCK} inputs.")
    return size


def compile_pattern(field: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise refusal(field, pattern, f"It is not a regular expression: {error}. Mend it.") from None
