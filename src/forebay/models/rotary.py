"""Computes rotary frequencies from a config of transformers 4 (`rope_theta`, `rope_scaling`) or 5 (`rope_parameters`).

Unscaled frequencies are rounded as float32 arithmetic rounds them in training, since at position 100,000
a last bit is worth 0.006 radians.
"""

import math
from collections.abc import Sequence
from ctypes import c_float
from typing import Annotated, Any, ClassVar, Self

import msgspec

from forebay.models.config import Count, Positive, Probability, unsupported
from forebay.models.files import parse
from forebay.models.layers import Axis, Rotary


class RotaryFields(msgspec.Struct, kw_only=True):
    """The fields of config.json that set the rotary embeddings."""

    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rope_theta: float = 10_000
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    max_model_len: int | None = None
    """The context that the server was asked for."""

    rope_aliases: ClassVar[dict[str, str]] = {}
    """The family's own names for types of scaling."""
    allows_partial_rotary: ClassVar[bool] = False
    """Whether the family follows `partial_rotary_factor`. Runtimes disagree about it in others, which refuse it."""
    default_mrope_section: ClassVar[tuple[int, int, int] | None] = None
    """A family with interleaved M-RoPE sets this. In any other, `mrope_section` changes nothing."""


class Unscaled(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Plain rotary embeddings, and the base of every type of scaling. `half` is the number of frequencies."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: Count
    factor: Positive = 1
    attn_factor: Positive = 1
    """A factor on the scaling's own magnitude, as in vLLM and llama.cpp. An `attention_factor` replaces both."""
    divisors: list[Positive] | None = None
    """GGUF stores what Llama 3's scaling does to each frequency, and not its rule."""
    mrope_section: list[int] | None = None
    """The number of frequencies for each `Axis`."""
    mrope_interleaved: bool = False
    """transformers goes by the family, and not by this field."""

    def scaled(self, frequency: float, index: int, half: int) -> float:
        interpolation = self.interpolation(frequency, index, half)
        return frequency * (1 - interpolation + interpolation / self.factor)

    def interpolation(self, frequency: float, index: int, half: int) -> float:
        """Returns how far the frequency moves towards frequency / factor, from 0 to 1."""
        return 0

    def magnitude(self) -> float:
        return self.attn_factor

    def max_context(self, context: int) -> int:
        """Returns the number of usable positions, given max_position_embeddings."""
        return context

    def for_length(self, length: int | None, context: int, half: int) -> Self:
        """Returns the scaling for a server whose --max-model-len is `length`."""
        return self


class LinearScaling(Unscaled, kw_only=True):
    factor: Positive

    def interpolation(self, frequency: float, index: int, half: int) -> float:
        return 1


class Proportional(Unscaled, kw_only=True):
    """The frequencies and pairs are those of the whole head, but only the first share of the pairs rotate."""

    partial_rotary_factor: Probability

    def scaled(self, frequency: float, index: int, half: int) -> float:
        return frequency / self.factor if index < int(self.partial_rotary_factor * half) else 0.0


class DynamicScaling(Unscaled, kw_only=True):
    """transformers raises the base with a text's length, once that exceeds max_position_embeddings.

    A token's KV must not depend on what follows it, or on where a prompt was cut. So the base is fixed at start-up:
    unchanged by default, and that of the longest allowed text if a longer context is asked for.
    """

    factor: Positive

    def for_length(self, length: int | None, context: int, half: int) -> Self:
        longest = min(length or 0, int(self.factor * context))
        if longest <= context:
            return msgspec.structs.replace(self, factor=1)
        growth = self.factor * longest / context - (self.factor - 1)
        return msgspec.structs.replace(self, rope_theta=self.rope_theta * growth ** (half / max(half - 1, 1)))

    def max_context(self, context: int) -> int:
        return int(self.factor * context)


class Llama3Scaling(Unscaled, kw_only=True):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def interpolation(self, frequency: float, index: int, half: int) -> float:
        rotations = self.original_max_position_embeddings * frequency / (2 * math.pi)
        return 1 - _ramp(rotations, self.low_freq_factor, self.high_freq_factor)


class YarnScaling(Unscaled, kw_only=True):
    factor: Positive
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool | None = True
    finetuned: bool = False  # Early YaRN checkpoints record this; it takes no part in the maths.
    extrapolation_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1  # Other values are not implemented.

    def interpolation(self, frequency: float, index: int, half: int) -> float:
        low, high = (
            half * math.log(self.original_max_position_embeddings / (2 * math.pi * rotations), self.rope_theta)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        return _ramp(index, max(low, 0), min(high, 2 * half - 1))

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attn_factor * (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attn_factor * (1 + growth)

    def max_context(self, context: int) -> int:
        return max(context, int(self.factor * self.original_max_position_embeddings))


class LongRope(Unscaled, kw_only=True):
    """transformers changes to the long factors, and starts again, when a text outgrows the original context.

    KV that is to be shared needs one set for all requests. So the long factors apply only if the server is asked
    for a longer context.
    """

    short_factor: list[Positive]
    long_factor: list[Positive]
    attention_factor: float | None = None
    long: bool = False

    def for_length(self, length: int | None, context: int, half: int) -> Self:
        for name in ("short_factor", "long_factor"):
            factors = getattr(self, name)
            if len(factors) != half:
                raise unsupported(name, factors, f"It must have {half} numbers.")
        return msgspec.structs.replace(self, long=(length or 0) > self.original_max_position_embeddings)

    def scaled(self, frequency: float, index: int, half: int) -> float:
        return frequency / (self.long_factor if self.long else self.short_factor)[index]

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(self.factor, 1), max(self.original_max_position_embeddings, 2))
        return self.attn_factor * math.sqrt(1 + growth)

    def max_context(self, context: int) -> int:
        return context if self.long else min(context, self.original_max_position_embeddings)


SCALINGS: dict[str, type[Unscaled]] = {
    "default": Unscaled,
    "dynamic": DynamicScaling,
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "longrope": LongRope,
    "proportional": Proportional,
    "yarn": YarnScaling,
}


def _ramp(x: float, low: float, high: float) -> float:
    return min(max((x - low) / ((high - low) or 1e-3), 0), 1)


def _settings(config: RotaryFields) -> dict[str, Any]:
    """Merges the config's top-level fields with those in `rope_scaling` or `rope_parameters`."""
    settings: dict[str, Any] = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor or 1,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    nested = config.rope_scaling or config.rope_parameters or {}
    # A null means the default, except for `truncate`, where it means false.
    settings |= {name: value for name, value in nested.items() if value is not None or name == "truncate"}
    if config.original_max_position_embeddings:
        settings["original_max_position_embeddings"] = config.original_max_position_embeddings
    return settings


def read_rotary(config: RotaryFields, head_size: int) -> tuple[Rotary, int]:
    """Returns the rotary embeddings and the model's context, which scaling may change."""
    field = "rope_scaling" if config.rope_scaling else "rope_parameters"
    context = config.max_position_embeddings
    settings = _settings(config)
    kind = str(settings.pop("rope_type", settings.pop("type", "default")))
    kind = config.rope_aliases.get(kind, kind)
    if kind not in SCALINGS:
        raise unsupported(f"{field}.rope_type", kind, f"It has {', '.join(SCALINGS)}.")

    share = 1 if kind == "proportional" else settings.pop("partial_rotary_factor")
    if share != 1 and not (config.allows_partial_rotary and isinstance(share, float) and 0 < share < 1):
        raise unsupported("partial_rotary_factor", share)
    size = int(head_size * share)
    if size % 2 or not size:
        raise unsupported("head_dim", head_size, "Rotary embeddings need an even head size.")
    half = size // 2

    where = f"{field} in config.json"
    if kind in ("yarn", "longrope") and "factor" not in settings:
        common = {name: settings[name] for name in Unscaled.__struct_fields__ if name in settings}
        settings["factor"] = context / parse(common, Unscaled, where).original_max_position_embeddings
    scaling = parse(settings, SCALINGS[kind], where).for_length(config.max_model_len, context, half)

    divisors = scaling.divisors or [1.0] * half
    if len(divisors) != half:
        raise unsupported(f"{field}.divisors", divisors, f"It must have {half} numbers.")
    frequencies = []
    for index in range(half):
        wavelength = c_float(scaling.rope_theta ** c_float(2 * index / size).value).value
        frequency = c_float(1 / wavelength).value
        frequencies.append(scaling.scaled(frequency, index, half) / divisors[index])
    axes: tuple[Axis, ...] = ()
    if config.default_mrope_section:
        axes = _interleaved_axes(scaling.mrope_section or config.default_mrope_section, half)
    return Rotary(tuple(frequencies), scaling.magnitude(), axes), scaling.max_context(context)


def _interleaved_axes(section: Sequence[int], half: int) -> tuple[Axis, ...]:
    """The axes take frequencies in turn. Time gets the turns of an axis that has had its share."""
    if len(section) < len(Axis):
        raise unsupported("mrope_section", section, "It must have 3 numbers.")
    return tuple(Axis(index % 3) if index // 3 < section[index % 3] else Axis.TIME for index in range(half))


def axial_rotary(theta: float, head_size: int, axes: tuple[Axis, Axis]) -> Rotary:
    """Returns a vision tower's rotary embeddings. Each of the two axes has half the pairs, and the same frequencies."""
    if head_size % 4:
        raise unsupported("the vision tower's head size", head_size, "It must be a multiple of 4.")
    frequencies = read_rotary(RotaryFields(rope_theta=theta), head_size // 2)[0].frequencies
    return Rotary(2 * frequencies, axes=tuple(axis for axis in axes for _ in frequencies))
