"""Regular expressions that are compiled on first use.

Hooks and commands are short processes. Reading a session takes some two hundred patterns, and most runs need few.
"""

import re
from typing import Any, cast


class _Deferred:
    def __init__(self, source: str, flags: int) -> None:
        self.pattern, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(re.compile(self.pattern, self._flags), name)
        return value


def regex(source: str, flags: int = 0) -> re.Pattern[str]:
    """Use its own methods: the functions of `re` do not take it."""
    return cast("re.Pattern[str]", _Deferred(source, flags))
