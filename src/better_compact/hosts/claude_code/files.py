"""One Claude Code session file: what it says of its session, and how it is compacted and restored."""

from functools import cached_property
from typing import Self

from better_compact.core.calibration import Calibration
from better_compact.engine.outcome import Outcome
from better_compact.errors import InvalidInput, SessionInUse
from better_compact.files.reading import Earlier, LinesFile
from better_compact.files.source import Source, entry_of
from better_compact.formats import Message
from better_compact.formats.conversation import Conversation
from better_compact.hosts.claude_code.compacting import behind_boundary, checkpoints_for, in_place
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.grafting import copied_block, lines_before, our_blocks, renamed, stand_ins
from better_compact.hosts.claude_code.metering import cache_ttl, calibrate, input_tokens, reported
from better_compact.hosts.claude_code.own_lines import mark_of
from better_compact.hosts.claude_code.replacement import unquoted
from better_compact.hosts.claude_code.running import open_in
from better_compact.hosts.claude_code.sessions import LONG_WINDOW, USUAL_WINDOW, config_folder
from better_compact.hosts.claude_code.shelter import recalled_text
from better_compact.hosts.claude_code.stored_lists import lists_in
from better_compact.hosts.claude_code.tree import Tree, is_boundary

_LINE_TYPES = ("user", "assistant", "attachment", "system")
_BOOKKEEPING = ("summary", "last-prompt", "queue-operation", "file-history-snapshot", "permission-mode")


class ClaudeCodeFile(LinesFile):
    format = FORMAT
    folds_large_calls = True
    _hidden = 0.0

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and any(
            entry.get("type") in (_LINE_TYPES if "uuid" in entry else _BOOKKEEPING) for entry in source.entries
        )

    def check_fields(self) -> None:
        """The host repeats a line under its uuid, but never gives that to a line of another type."""
        super().check_fields()
        entries = self.source.entries
        for at, entry in enumerate(entries):
            last = self.tree.line_of.get(entry.get("uuid") or "", at)
            if entries[last].get("type") != entry.get("type"):
                raise InvalidInput(f"Lines {at + 1} and {last + 1} of {self.path} have one uuid. Nothing was changed.")

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.source.entries)

    @cached_property
    def live_lines(self) -> list[int]:
        return self.tree.branch(self.tree.leaf)

    @property
    def preserved(self) -> set[str]:
        return {self.tree.entries[at]["uuid"] for at in self.tree.preserved}

    @property
    def holds_our_cuts(self) -> bool:
        return bool(our_blocks(self.tree))

    def recorded(self) -> list[Message]:
        entries, lines = self.source.entries, dict[int, None]()
        for branch in reversed(list(self.tree.branches())):
            is_continued = bool(lines) and is_boundary(entries[branch[0]])
            copies = set(copied_block(self.tree, branch[0], max(branch) + 1)) if is_continued else set()
            lines.update({at: None for at in branch if at not in copies and not (is_continued and self._sums_up(at))})
        return [reported(entries[at]) for at in lines]

    def archivable(self) -> tuple[list[list[Message]], list[str]]:
        """Each history is as a cut met it, since a list names the records of earlier cuts too."""
        tree = self.with_origin().tree
        branches = [[tree.entries[at] for at in branch] for branch in reversed(list(tree.branches()))]
        recalled = [text for branch in branches for line in branch if (text := recalled_text(line))]
        return list(map(unquoted, branches)), [*lists_in(tree.entries[at] for at in tree.nodes), *recalled]

    @cached_property
    def session(self) -> str:
        agent = self._latest("agentId") if self.messages and self.messages[-1].get("isSidechain") else None
        return f"{self._host_session}-agent-{agent}" if agent else self._host_session

    @property
    def project(self) -> str | None:
        # A session's shell can wander, so the first folder is the project's.
        return next((cwd for entry in self.source.entries if isinstance(cwd := entry.get("cwd"), str)), None)

    @property
    def model(self) -> str | None:
        named = (entry["message"].get("model") for entry in reversed(self.messages) if entry["type"] == "assistant")
        return next((model for model in named if isinstance(model, str) and model != "<synthetic>"), None)

    @cached_property
    def window(self) -> int:
        """The file does not say, but only the long window lets a request grow past the usual one."""
        is_long = any(input_tokens(entry) > USUAL_WINDOW for entry in reversed(self.source.entries))
        return LONG_WINDOW if is_long else USUAL_WINDOW

    @property
    def last_cache_ttl(self) -> float | None:
        """Just after a compaction, only the lines before it have any usage."""
        return cache_ttl(self.messages) or cache_ttl([self.source.entries[at] for at in self.tree.nodes])

    @property
    def cache_ttl(self) -> float | None:
        return self.last_cache_ttl or super().cache_ttl

    def calibration(self, conversation: Conversation) -> Calibration:
        calibration = calibrate(conversation, self.preserved)
        self._hidden = calibration.hidden
        return calibration

    def ensure_closed(self) -> None:
        configs = {config_folder(), *(folder.parent for folder in self.path.parents if folder.name == "projects")}
        if pid := open_in(self._host_session, configs):
            raise SessionInUse(
                f"Session {self._host_session} is open (pid {pid}). Nothing was changed. Quit it and retry."
            )

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        source, patches, report = self.source, outcome.patches, outcome.report
        if not aggressive and (changes := in_place(self.tree, self.live_lines, patches, report, self._hidden)):
            return self.replaced(changes)
        added = behind_boundary(self.messages, patches, report, self._hidden)
        added[-1:-1] = checkpoints_for(added, source.entries)
        return source.followed_by(source.lines, list(map(source.line_of, added)))

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """Lines that were edited since follow their originals, and the host lets the later of the two count."""
        source = self.source
        if not (earlier.is_intact or any(map(mark_of, source.entries))):
            return None
        stay = {entry_of(line).get("uuid") for line in earlier.original}
        stay.update(source.entries[at].get("uuid") for at in earlier.added)
        names = stand_ins(self.tree, {at for uuid, at in self.tree.line_of.items() if uuid not in stay})
        added = renamed((source.lines[at] for at in earlier.added), names)
        return source.followed_by(earlier.original, added)

    def restored(self) -> list[bytes] | None:
        whole = self.with_origin()
        # With nothing before it, a block is all that is left of the conversation.
        blocks = [block for block in our_blocks(whole.tree) if block[0] != whole.tree.nodes[0]]
        if not blocks:
            return None
        gone = {at for block in blocks for at in block}
        names, source = stand_ins(whole.tree, gone), whole.source
        bookkeeping = {at for at, entry in enumerate(source.entries) if "uuid" not in entry and mark_of(entry)}
        start, gone = blocks[0][0], gone | bookkeeping
        later = (line for at, line in enumerate(source.lines) if at > start and at not in gone)
        return source.lines[:start] + renamed(later, names)

    def with_origin(self) -> Self:
        """A fork starts at the last boundary. What came before is in the file of the session that it came from."""
        file, others = self, set(self.path.parent.glob("*.jsonl")) - {self.path}
        while (blocks := our_blocks(file.tree)) and blocks[0][0] == file.tree.nodes[0]:
            boundary = file.source.entries[blocks[0][0]]
            origin, earlier = next(
                ((path, found) for path in sorted(others) if (found := lines_before(boundary, path))), (None, [])
            )
            if origin is None:
                break
            others.remove(origin)
            known = {entry["uuid"] for entry in earlier}
            own = (
                line
                for line, entry in zip(file.source.lines, file.source.entries, strict=True)
                if entry.get("uuid") not in known
            )
            file = file.with_lines(
                [*(file.source.line_of({**entry, "sessionId": self._host_session}) for entry in earlier), *own]
            )
        return file

    @cached_property
    def _host_session(self) -> str:
        """The host goes by the file's name, which a fork's lines need not repeat."""
        in_projects = self.path.parent.parent.name == "projects" and not self.path.stem.startswith("agent-")
        return self.path.stem if in_projects else self._latest("sessionId") or str(self.path)

    def _latest(self, key: str) -> str | None:
        return next((value for entry in reversed(self.messages) if isinstance(value := entry.get(key), str)), None)

    def _sums_up(self, at: int) -> bool:
        return is_boundary(self.source.entries[at]) or bool(self.source.entries[at].get("isCompactSummary"))


FILE_TYPE = ClaudeCodeFile
