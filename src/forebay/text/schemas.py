"""Respells what llguidance refuses, or reads otherwise than clients do. What is valid afterwards was valid before."""

import math
from typing import Any

_ONE = "items", "additionalItems", "additionalProperties"
_LISTED = "items", "prefixItems", "allOf", "anyOf", "oneOf"
_NAMED = "properties", "patternProperties", "$defs", "definitions"
_ANY_TEXT = "binary", "password", "path", "file-path", "directory-path"
_UUIDS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}
_LARGEST = 2**63 - 1024
"""llguidance reads a bound as a float, and then needs it to fit in 64 bits."""


def respell(schema: Any) -> None:
    """In place. Whatever is malformed is left for llguidance to name."""
    if not isinstance(schema, dict):
        return
    inner = [schema.get(key) for key in _ONE]
    inner += (each for key in _LISTED if isinstance(schema.get(key), list) for each in schema[key])
    inner += (each for key in _NAMED if isinstance(schema.get(key), dict) for each in schema[key].values())
    for each in inner:
        respell(each)
    if schema.get("type") != "integer":
        _limit_decimals(schema)
    match schema:
        case {"format": str(name)} if name in _ANY_TEXT:
            del schema["format"]
        case {"format": str(name)} if name in _UUIDS and "pattern" not in schema:
            schema["pattern"] = _UUIDS[schema.pop("format")]
        case {"oneOf": list(branches), "discriminator": {"propertyName": str(tag)}}:
            # A tag with a default is optional, and the branches would overlap without it.
            schema["oneOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in branches]
        case {"propertyNames": names} if names == {"type": "string"}:
            del schema["propertyNames"]
        case {"type": "integer"}:
            for key, sign in {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}.items():
                if isinstance(bound := schema.get(key), int | float) and sign * bound > _LARGEST:
                    schema[key] = sign * _LARGEST


def _limit_decimals(schema: dict[str, Any]) -> None:
    """4.99999999999999999 is less than 5 to llguidance, and equal to it once parsed. Floats are dense enough near 0."""
    bounds = (schema.get(key) for key in ("exclusiveMinimum", "exclusiveMaximum"))
    largest = max((abs(bound) for bound in bounds if isinstance(bound, int | float)), default=0)
    if 1e-6 <= largest < _LARGEST:
        schema.setdefault("multipleOf", 1 / 10 ** min(max(14 - math.ceil(math.log10(largest)), 0), 10))
