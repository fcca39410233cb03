"""Flatten the `allOf`, `anyOf` and `oneOf` around an object's schema, for formats that give its fields one by one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sessionstore.errors import InvalidInput

# A reference may lead in a circle, and each choice multiplies the shapes. So the work on one schema is bounded.
_MOST_DEPTH, _MOST_STEPS = 32, 8192


class Shape(NamedTuple):
    """One form that the object may have."""

    properties: dict[str, dict[str, Any]]
    required: frozenset[str]
    is_open: bool
    """No part of its schema lists properties, so it may have any."""

    def joined(self, other: "Shape") -> "Shape":
        """Where both give a property the same keyword, the later one is taken for the narrower."""
        narrowed = {name: self.properties.get(name, {}) | schema for name, schema in other.properties.items()}
        return Shape(
            self.properties | narrowed, self.required | other.required, self.is_open and other.is_open
        )


def shapes_of(root: object, resolved: Callable[[object], dict[str, Any]]) -> list[Shape]:
    """`resolved` follows a reference. Raises InvalidInput if there are too many."""
    steps = 0

    def spend(more: int, depth: int) -> None:
        nonlocal steps
        if (steps := steps + more) > _MOST_STEPS or depth > _MOST_DEPTH:
            raise InvalidInput("the schema cannot be enforced: its allOf, anyOf and oneOf join too much")

    def of(given: object, depth: int) -> list[Shape]:
        schema = resolved(given)
        listed, required = schema.get("properties"), frozenset(map(str, _list(schema, "required")))
        own = {name: resolved(each) for name, each in listed.items()} if isinstance(listed, dict) else {}
        shapes = [Shape(own, required, listed is None)]
        spend(_size(shapes) if depth else 0, depth)
        for choice in [
            *([part] for part in _list(schema, "allOf")),
            _list(schema, "anyOf"),
            _list(schema, "oneOf"),
        ]:
            if options := [shape for option in choice for shape in of(option, depth + 1)]:
                spend(len(options) * _size(shapes) + len(shapes) * _size(options), depth)
                shapes = [shape.joined(option) for shape in shapes for option in options]
        return shapes

    return of(root, 0)


def _size(shapes: list[Shape]) -> int:
    return sum(1 + len(shape.properties) + len(shape.required) for shape in shapes)


def _list(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
