"""What a setting may hold. One rule gives the check, its wording and its JSON schema."""

import re
from typing import Any, Protocol

from better_compact.core.options import MOST_KEPT_PATTERNS, are_patterns


class Rule(Protocol):
    wanted: str
    """Completes "must be"."""
    schema: dict[str, Any]

    def accepts(self, value: object) -> bool: ...


class Flag:
    def __init__(self) -> None:
        self.wanted = "true or false"
        self.schema: dict[str, Any] = {"type": "boolean"}

    def accepts(self, value: object) -> bool:
        return isinstance(value, bool)


class Choice:
    def __init__(self, *options: str) -> None:
        self.options = options
        self.wanted = "one of " + ", ".join(f'"{option}"' for option in options)
        self.schema: dict[str, Any] = {"enum": list(options)}

    def accepts(self, value: object) -> bool:
        return value in self.options


class Number:
    def __init__(self, least: int, most: int, *, whole: bool = False) -> None:
        self.least, self.most, self.whole = least, most, whole
        self.wanted = f"a {'whole ' if whole else ''}number from {least} to {most}"
        self.schema: dict[str, Any] = {"type": "integer" if whole else "number", "minimum": least, "maximum": most}

    def accepts(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return self.least <= value <= self.most and (not self.whole or value == int(value))


class Text:
    def __init__(self, pattern: str, wanted: str) -> None:
        self.pattern = pattern
        self.wanted = wanted
        self.schema: dict[str, Any] = {"type": "string", "pattern": f"^{pattern}$"}

    def accepts(self, value: object) -> bool:
        return isinstance(value, str) and re.fullmatch(self.pattern, value) is not None


class Patterns:
    def __init__(self) -> None:
        self.wanted = f"a list of at most {MOST_KEPT_PATTERNS} tool names and path patterns"
        item = {"type": "string", "pattern": r"\S"}
        self.schema: dict[str, Any] = {"type": "array", "items": item, "maxItems": MOST_KEPT_PATTERNS}

    def accepts(self, value: object) -> bool:
        return are_patterns(value)
