"""Respells what pydantic and zod commonly write and llguidance refuses. What is valid afterwards was valid before."""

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
