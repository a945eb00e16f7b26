"""A model's limits, which come from its config and can be changed while it serves."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from forebay.pipelines.config.files import Config
from forebay.runtime.errors import InvalidRequest

Count = Annotated[int, Meta(ge=1, le=2**53)]
Amount = Annotated[int, Meta(ge=0, le=2**53)]
PoolName = Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]


class QueueLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """None is unset. For the amounts, 0 is no limit."""

    max_queue_size: Amount | None = None
    queue_timeout_microseconds: Amount | None = None
    resources: Annotated[dict[PoolName, Count], Meta(max_length=64)] | None = None
    max_requests_in_flight: Count | None = None
    max_intermediate_bytes: Count | None = None
    max_inflight_requests: Amount | None = None


COMMON_LIMITS = ("max_queue_size", "queue_timeout_microseconds", "resources")
"""Every kind of model has these. Only ensembles have the rest."""


def read_limits(given: Any, allowed: tuple[str, ...], strict: bool = True) -> QueueLimits:
    try:
        limits = msgspec.convert(given, QueueLimits, strict=strict)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"A limit is invalid: {str(error)[:300]}. The limits are {', '.join(allowed)}.") from None
    for name, value in given.items():
        if name not in allowed and value is not None:
            raise InvalidRequest(f"{name} is not a limit of this kind of model. It has {', '.join(allowed)}.")
    return limits


def configured_limits(config: Config, allowed: tuple[str, ...]) -> dict[str, Any]:
    """Return the limits that a config sets. Its other parameters are left to the model."""
    given = {name: config.parameters[name].string_value.strip() for name in allowed if name in config.parameters}
    if "resources" in given:
        given["resources"] = read_resource_counts(given["resources"].split(","))
    if config.ensemble_scheduling.max_inflight_requests:
        given["max_inflight_requests"] = config.ensemble_scheduling.max_inflight_requests
    limits = read_limits(given, allowed, strict=False)
    return {name: getattr(limits, name) for name in given}


def read_resource_counts(entries: list[str]) -> dict[str, int]:
    """Read entries of the form NAME:COUNT."""
    given = {name.strip(): count.strip() for name, _, count in (entry.partition(":") for entry in entries)}
    try:
        return msgspec.convert(given, dict[PoolName, Count], strict=False)
    except msgspec.ValidationError:
        raise InvalidRequest(
            f"The resources {','.join(entries)!r} must be NAME:COUNT, with a count of at least 1."
        ) from None
