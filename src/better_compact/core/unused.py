"""Which tools, skills and agents a person does not use."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Sort = Literal["tool", "skill", "agent"]
SORTS: tuple[Sort, ...] = ("tool", "skill", "agent")

DAY = 86_400
EVIDENCE_DAYS, LEAST_SESSIONS, LEAST_REQUESTS = 30, 10, 200
NEW_DAYS = 7
"""What was added or edited in this time has had no chance to be used."""


class Seen(NamedTuple):
    """What one file of a host shows. It holds names and counts, and no content."""

    is_subagent: bool
    origin: str
    """A fork has its parent's."""
    requests: dict[int, int]
    """By days since the epoch."""
    used: dict[Sort, dict[str, float]]
    """When each was last used."""
    offered: dict[Sort, set[str]]
    """A sort is absent where the file does not record its list."""


class Evidence:
    def __init__(self, files: Iterable[Seen], now: float) -> None:
        self._files, self._today = list(files), int(now // DAY)
        recent = sorted(filter(self._recent_requests, self._files), key=self._recent_requests)
        self._sessions = [file for file in recent if not file.is_subagent]
        # A fork repeats its parent's requests, so only the longest of a family counts.
        self.requests = sum({file.origin: self._recent_requests(file) for file in recent}.values())
        self.sessions = len({file.origin for file in self._sessions})

    @property
    def is_enough(self) -> bool:
        return self.sessions >= LEAST_SESSIONS and self.requests >= LEAST_REQUESTS

    @property
    def shortfall(self) -> str:
        needed = f"{LEAST_SESSIONS} sessions and {LEAST_REQUESTS} requests in {EVIDENCE_DAYS} days"
        return f"it takes {needed} to tell what you do not use, and there were {self.sessions:,} and {self.requests:,}"

    def unused(self, sort: Sort, present: Iterable[str]) -> list[str]:
        """Of those that are `present` or were on offer before. None without enough evidence."""
        if not self.is_enough:
            return []
        used = {name for file in self._files for name in file.used.get(sort, ())}
        lists = [(min(file.requests), file.offered[sort]) for file in self._sessions if sort in file.offered]
        names = set(present).union(*(names for _, names in lists))
        return sorted(name for name in names if not (is_among(name, used) or self._is_new(name, lists)))

    def uses(self) -> list[tuple[Sort, str, float]]:
        return [(sort, *use) for file in self._files for sort, uses in file.used.items() for use in uses.items()]

    def _recent_requests(self, file: Seen) -> int:
        return sum(count for day, count in file.requests.items() if day > self._today - EVIDENCE_DAYS)

    def _is_new(self, name: str, lists: Sequence[tuple[int, set[str]]]) -> bool:
        days = [day for day, names in lists if name in names]
        if not days:
            return bool(lists)
        came = min(days)
        was_absent = any(day <= came and name not in names for day, names in lists)
        return was_absent and came > self._today - NEW_DAYS


def is_among(name: str, names: Collection[str]) -> bool:
    """A plugin's `plugin:name` can be called without its prefix."""
    return name in names or name.rpartition(":")[2] in names


def moved_in_words(moved: Mapping[Sort, Collection[str]], why_not: str = "") -> str:
    titles = {"tool": "Tools behind the host's search", "skill": "Skills shortened", "agent": "Agents shortened"}
    lines = [f"- {titles[sort]} ({len(names)}): {', '.join(names)}" for sort in SORTS if (names := moved.get(sort))]
    if not lines:
        return f"Nothing of the fixed part was moved out of view{f': {why_not}' if why_not else ''}."
    return "\n".join(["Unused, so out of view and still in reach:", *lines])
