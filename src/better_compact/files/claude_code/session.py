"""One Claude Code session file."""

from functools import cached_property

from better_compact.engine.calibration import Calibration
from better_compact.engine.one_shot import Outcome
from better_compact.errors import SessionInUse
from better_compact.files.base import Earlier
from better_compact.files.claude_code import meter, rewriting, unwinding
from better_compact.files.claude_code.liveness import config_folder, open_in
from better_compact.files.claude_code.tree import Tree, is_boundary
from better_compact.files.lines import LinesFile
from better_compact.files.source import Source, entry_of
from better_compact.formats.base import Message
from better_compact.formats.claude_code import FORMAT
from better_compact.formats.claude_code.marks import mark_of
from better_compact.formats.conversation import Conversation

USUAL_WINDOW, LONG_WINDOW = 200_000, 1_000_000
_LINE_TYPES = ("user", "assistant", "attachment", "system")
_BOOKKEEPING = ("summary", "last-prompt", "queue-operation", "file-history-snapshot", "permission-mode")


class ClaudeCodeFile(LinesFile):
    format = FORMAT
    _hidden = 0.0

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and any(
            entry.get("type") in (_LINE_TYPES if "uuid" in entry else _BOOKKEEPING) for entry in source.entries
        )

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.source.entries)

    @cached_property
    def live_lines(self) -> list[int]:
        return self.tree.branch(self.tree.leaf)

    def recorded(self) -> list[Message]:
        entries, lines = self.source.entries, dict[int, None]()
        for branch in reversed(list(self.tree.branches())):
            is_continued = bool(lines) and is_boundary(entries[branch[0]])
            copies = set(unwinding.copied_block(self.tree, branch[0], max(branch) + 1)) if is_continued else set()
            lines.update({at: None for at in branch if at not in copies and not (is_continued and self._sums_up(at))})
        return [meter.reported(entries[at]) for at in lines]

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
        is_long = any(meter.input_tokens(entry) > USUAL_WINDOW for entry in reversed(self.source.entries))
        return LONG_WINDOW if is_long else USUAL_WINDOW

    @property
    def cache_ttl(self) -> float | None:
        return meter.cache_ttl(self.messages) or super().cache_ttl

    def calibration(self, conversation: Conversation) -> Calibration:
        calibration = meter.calibrate(conversation)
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
        is_mild = not (aggressive or (outcome.plan and outcome.plan.folds))
        if is_mild and (changes := rewriting.in_place(self.tree, self.live_lines, patches, report, self._hidden)):
            return self.replaced(changes)
        added = rewriting.behind_boundary(self.messages, patches, report, self._hidden)
        return source.followed_by(source.lines, list(map(source.line_of, added)))

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """Lines that were edited since follow their originals, and the host lets the later of the two count."""
        source = self.source
        if not (earlier.is_intact or any(map(mark_of, source.entries))):
            return None
        stay = {entry_of(line).get("uuid") for line in earlier.original}
        stay.update(source.entries[at].get("uuid") for at in earlier.added)
        names = unwinding.stand_ins(self.tree, {at for uuid, at in self.tree.line_of.items() if uuid not in stay})
        added = unwinding.renamed((source.lines[at] for at in earlier.added), names)
        return source.followed_by(earlier.original, added)

    def restored(self) -> list[bytes] | None:
        blocks = unwinding.our_blocks(self.tree)
        if not blocks:
            return None
        gone = {at for block in blocks for at in block}
        names, source = unwinding.stand_ins(self.tree, gone), self.source
        leaf_notes = {at for at, entry in enumerate(source.entries) if "leafUuid" in entry and mark_of(entry)}
        start, gone = blocks[0][0], gone | leaf_notes
        later = (line for at, line in enumerate(source.lines) if at > start and at not in gone)
        return source.lines[:start] + unwinding.renamed(later, names)

    @cached_property
    def _host_session(self) -> str:
        """The host goes by the file's name, which a fork's lines need not repeat."""
        in_projects = self.path.parent.parent.name == "projects" and not self.path.stem.startswith("agent-")
        return self.path.stem if in_projects else self._latest("sessionId") or str(self.path)

    def _latest(self, key: str) -> str | None:
        return next((value for entry in reversed(self.messages) if isinstance(value := entry.get(key), str)), None)

    def _sums_up(self, at: int) -> bool:
        return is_boundary(self.source.entries[at]) or bool(self.source.entries[at].get("isCompactSummary"))
