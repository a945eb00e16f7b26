"""Gives a JSON type to an argument that was written as bare text, by its function's schema."""

import json
from collections.abc import Iterator

import msgspec

Types = frozenset[str]
"""Empty where the schema does not say."""
STRING: Types = frozenset({"string"})
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_NAMES = {name: name for name in (*_TYPES.values(), "null")} | {"integer": "number"}
# Templates print earlier calls' values as Python does, and models follow them.
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


def types_of(schema: object) -> Types:
    types = frozenset(_types(schema))
    return frozenset() if None in types else frozenset(filter(None, types))


def as_json(text: str, types: Types) -> str:
    """Text that is none of the types stays a string, for the function to refuse."""
    literal = _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        kind = _type(msgspec.json.decode(literal))
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    return literal if kind != "string" and (kind in types or not types) else json.dumps(text, ensure_ascii=False)


def _type(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _types(schema: object) -> Iterator[str | None]:
    match schema:
        case {"type": str(name)}:
            yield _NAMES.get(name)
        case {"type": list(names)}:
            yield from (_NAMES.get(str(name)) for name in names)
        case {"enum": list(values)}:
            yield from map(_type, values)
        case {"const": value}:
            yield _type(value)
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            for option in options:
                yield from _types(option)
        case _:
            yield None
