"""JSON Lines that are edited in place. Every line that no patch concerns stays as its bytes."""

from abc import abstractmethod
from functools import cached_property

from better_compact.engine.one_shot import Outcome
from better_compact.files.base import Earlier, SessionFile
from better_compact.formats.base import Message


class LinesFile(SessionFile):
    @property
    @abstractmethod
    def live_lines(self) -> list[int]:
        """The index of the line of each of `messages`. Make it a cached property."""

    @cached_property
    def messages(self) -> list[Message]:
        entries = self.source.entries
        return [entries[at] for at in self.live_lines]

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        """Override this where entries wrap their messages or name their parents, and end with `replaced`."""
        return self.replaced({self.live_lines[at]: entries for at, entries in outcome.patches.items()})

    def replaced(self, changes: dict[int, list[Message]]) -> list[bytes]:
        """The file with these entries in place of the lines at those indexes."""
        source, lines = self.source, list[bytes]()
        for at, line in enumerate(source.lines):
            if at not in changes:
                lines.append(line)
                continue
            for entry in changes[at]:
                if lines and not lines[-1].endswith(b"\n"):
                    lines[-1] += source.newline
                lines.append(line if entry is source.entries[at] else source.line_of(entry))
        return lines

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """Override this where a later line can name a line of ours as its parent."""
        if not earlier.is_intact:
            return None
        return self.source.followed_by(earlier.original, [self.source.lines[at] for at in earlier.added])
