"""Random JSON schemas whose values have a longest spelling, but for the digits after a decimal point."""

import random
from typing import Any

NAMES = ["name", "title", "city", "age", "price", "tags", "status", "owner", "notes", "size", "déjà vu", 'a "quote"']
PATTERNS = [r"^[A-Z]{2}-[0-9]{3}$", r"^#[0-9a-f]{6}$", r"^(yes|no|maybe)$", r"^[a-z]{1,8}@[a-z]{1,8}\.org$"]
Schema = dict[str, Any]


def schema(seed: int) -> Schema:
    chance = random.Random(seed)
    return _object(chance, 2) | {"$defs": {"shared": _value(chance, 0, shared=False)}}


def _object(chance: random.Random, depth: int) -> Schema:
    names = chance.sample(NAMES, chance.randint(1, 2 + depth))
    return {
        "type": "object",
        "properties": {name: _value(chance, depth) for name in names},
        "required": [name for name in names if chance.random() < 0.8],
        "additionalProperties": False,
    }


def _value(chance: random.Random, depth: int, shared: bool = True) -> Schema:
    low = chance.randint(-100, 100)
    leaves: list[Schema] = [
        {"type": "string", "minLength": chance.randint(0, 3), "maxLength": chance.randint(3, 40)},
        {"type": "string", "pattern": chance.choice(PATTERNS)},
        {"type": "string", "format": chance.choice(["date", "uuid", "ipv4"])},
        {"type": "integer", "minimum": low, "maximum": low + chance.randint(0, 5000)},
        {"type": "integer", "exclusiveMinimum": low, "maximum": low + 50, "multipleOf": 5},
        {"type": "number", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 100)},
        {"type": ["boolean", "null"]},
        {"enum": [*chance.sample(NAMES, 3), low, None]},
        {"const": chance.choice(NAMES)},
        *[{"$ref": "#/$defs/shared"}] * shared,
    ]
    if not depth or chance.random() < 0.6:
        return chance.choice(leaves)
    first, second = (_value(chance, depth - 1) for _ in range(2))
    return chance.choice(
        [
            _object(chance, depth - 1),
            {"type": "array", "items": first, "minItems": chance.randint(0, 2), "maxItems": chance.randint(2, 4)},
            {"type": "array", "prefixItems": [first, second], "items": False},
            {"anyOf": [first, second]},
        ]
    )
