from typing import NamedTuple


class Measurement(NamedTuple):
    name: str
    value: float
    limit: float
    """The most that `value` may be."""
    unit: str
    detail: str = ""


class Skipped(Exception):
    """The benchmark cannot run here. The message says what is missing."""
