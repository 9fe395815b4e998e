"""Chooses what the records will say: the lines of the old Work that are still worth their room."""

from collections.abc import Iterator, Sequence
from math import inf, sqrt
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from better_compact.core import markup
from better_compact.core.actions import Verb
from better_compact.core.history import Item, Kind
from better_compact.core.ladder import excerpts, records
from better_compact.core.ladder.calls import differences, shown_call
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.ranking import Rank, is_conversation, is_own_record
from better_compact.core.ladder.records import LASTING, LONG, Findings, Line
from better_compact.core.paths import UNSURE, is_absolute, located, may_be_one_file, under
from better_compact.core.patterns import regex

_USUAL_LINE = 30
"""Tokens. Longer lines expire sooner."""
_ACT_WEIGHT = 4
"""When room is short, an act comes before a finding that is this many times newer."""
_MOST_ITEMS = 4_000
"""Older ones have no lines, so that a cut takes no longer as a session grows."""
_MOST_UNSETTLED = 5
_FAILURE_TOKENS, _MEASURED_TOKENS, _EVIDENCE_TOKENS = 700, 1_200, 3_000
_EVIDENCE_SHARE = 2
"""The failures, and then the measurements, each take at most this fraction of the room."""
_MOST_MEASURED = 1_000_000
"""Characters of output that one cut searches for measurements."""

_START_REMARK = 300
"""So short a result of a call that starts a process holds its id, and no measurement."""

_RUNS = (Verb.RUN, Verb.TEST, Verb.OTHER)
_DATA_FILE = regex(r"\.(?:csv|tsv|log|txt|out|output|dat|jsonl?)\Z")
_PREAMBLE = regex(r"""\A(?:(?:cd |echo |(?:export )?\w+=)(?:"[^"]*"|[^\s;"]+)(?: &&|;|\n)[\s(]*|#.*\n\s*)+""")
_COMMAND_WORD = regex(r"(?<!\S)[A-Za-z][\w:-]*(?!\S)")

_known: WeakKeyDictionary[Item, list[Line]] = WeakKeyDictionary()
_measured: WeakKeyDictionary[Item, tuple[int, excerpts.Measurements | None]] = WeakKeyDictionary()


class _Candidate(NamedTuple):
    worth: float
    item: int
    position: int
    line: Line

    def gives_way_to(self, other: "_Candidate") -> bool:
        return (
            self.line.stands_for_rest
            and other.position > self.position
            and other.line.lifetime != inf
            and not other.line.listed_as
        )


class Candidates:
    """The lines that have not expired, for all of the old Work, whether it is folded yet or not."""

    def __init__(self, draft: Draft, room: int) -> None:
        """The evidence is cut to a size that suits `room`."""
        self._draft, self._start = draft, max(draft.tail - _MOST_ITEMS, 0)
        self._calls = {at: draft.original(at) for at in range(self._start, len(draft.items)) if draft.items[at].result}
        self._turn = _start_of_unfinished_turn(draft)
        self._started_by: dict[int, int] = {}
        """For each call that only asks after a process, the call that started it."""
        self._ended: dict[int, int] = {}
        """For each call whose process is known to have ended, the item that says so."""
        self._follow_processes()
        self._unsettled, self._know_how = self._find_unsettled(), self._find_know_how()
        passes = (index for index, run in self._runs() if run.action.verb is Verb.TEST and not run.failed)
        self._latest_pass = max(passes, default=-1)
        self._folders = self._follow_the_shell()
        self._located = {at: action for at, action in located(draft.items) if action is not draft.items[at].action}
        self._evidence = self._measurements(room // _EVIDENCE_SHARE) | self._failures(room // _EVIDENCE_SHARE)
        self._by_worth = sorted(self._told_apart(list(self._unexpired())), key=lambda each: (-each.worth, *each[1:3]))

    def within(self, room: int) -> Findings:
        chosen: dict[int, list[_Candidate]] = {}
        dropped = []
        for each in self._by_worth:
            others = chosen.get(each.item, [])
            if any(each.gives_way_to(other) for other in others):
                continue
            tokens = each.line.tokens - sum(other.line.tokens for other in others if other.gives_way_to(each))
            if tokens <= room or each.line.lifetime == inf:
                room -= tokens
                chosen[each.item] = [*(other for other in others if not other.gives_way_to(each)), each]
            elif each.line.tool:
                dropped.append(each)
        findings = {at: [each.line for each in sorted(chosen[at], key=attrgetter("position"))] for at in chosen}
        # A record that shows some of the messages that were sent must not read as if it showed all.
        for each in dropped:
            if not (each.item in self._calls and each.item in findings):
                findings.setdefault(each.item, []).append(records.not_shown(each.line))
        return findings

    def _unexpired(self) -> Iterator[_Candidate]:
        draft, seen, skills = self._draft, set[Line](), set[str]()
        noted = set(draft.goal.note.results if draft.goal.note else ())
        for index in reversed(range(draft.tail)):
            words = _persons_words(draft, index)
            if not words and (index < self._start or index in draft.goal.off_topic):
                continue
            if draft.ranks[index] is not Rank.WORK or draft.items[index].step in draft.ranks.kept_steps:
                continue
            action = draft.items[index].action
            is_older_skill = action.verb is Verb.SKILL and action.subject in skills
            skills.update([action.subject] if action.verb is Verb.SKILL else [])
            lines = [] if action.quotes_person or is_older_skill else self._lines_of(index)
            if noted and not noted.isdisjoint((draft.items[index].ref, draft.items[index].body.ref)):
                lines = records.beside_the_note(draft.items[index], lines)
            for position, line in enumerate([*lines, *words]):
                life_left = line.lifetime / (draft.ages[index] + 1) / sqrt(max(line.tokens / _USUAL_LINE, 1))
                may_repeat = line.is_act or line.listed_as == records.CHANGED or line.lifetime == inf
                if life_left >= 1 and (may_repeat or line not in seen):
                    seen.add(line)
                    yield _Candidate(life_left * (_ACT_WEIGHT if line.is_act else 1), index, position, line)

    def _lines_of(self, index: int) -> list[Line]:
        item = self._calls.get(index) or self._draft.original(index)
        if is_own_record(item) and not markup.holds_persons_words(item.part.text):
            return list(records.lines_of_record(item.part.text, keeps_evidence=index >= self._turn))
        if (lines := _known.get(item)) is None:
            lines = _known[item] = list(records.lines_of(item))
        if item.result is None:
            return lines
        paths = [line for line in lines if line.listed_as]
        if paths and index in self._located:
            paths = list(records.paths_of(self._located[index]))
        told = self._in_context(index, item, [line for line in lines if not line.listed_as])
        if (folder := self._folders.get(index)) is not None:
            told = [line._replace(folder=folder) for line in told]
        return told + paths

    def _in_context(self, index: int, call: Item, lines: list[Line]) -> list[Line]:
        """The lines of a call, in the light of the calls around it."""
        if _is_left_running(call):
            lines = self._while_running(index, call, lines)
        elif index in self._unsettled:
            made = lines if excerpts.things_made(call) else []
            lines = made or [records.outcome_line(call, LASTING, in_full=True)]
        elif call.failed and call.action.verb is Verb.TEST and index < self._latest_pass:
            # The line of a pass is soon over, and a failure that outlasted it would read as the last word.
            lines = [line._replace(lifetime=min(line.lifetime, records.SHORT)) for line in lines]
        elif index in self._know_how and lines:
            lines = [lines[0]._replace(lifetime=max(lines[0].lifetime, LONG)), *lines[1:]]
        if index in self._draft.ranks.results.archived_task:
            return [records.task_line(call)]
        if (evidence := self._evidence.get(index)) is None:
            return lines
        # A measurement that has no room gives way to the usual line, and one that has stands for it.
        lasts = _is_left_running(call) or bool(excerpts.things_made(call))
        return [*(line._replace(stands_for_rest=not lasts) for line in lines), evidence]

    def _while_running(self, index: int, call: Item, lines: list[Line]) -> list[Line]:
        """Only the id can poll or stop a process, so that stays until the process is known to have ended."""
        if index in self._started_by:
            return []
        if (end := self._ended.get(index)) is None or end >= self._draft.tail:
            return [line._replace(lifetime=records.TURN) for line in lines]
        if end in self._started_by:
            return []
        return [line._replace(lifetime=LASTING if call.action.is_act else LONG) for line in lines]

    def _told_apart(self, candidates: list[_Candidate]) -> Iterator[_Candidate]:
        """Two acts that differ only in what is left out of them are not shown alike."""
        alike: dict[str, list[_Candidate]] = {}
        for each in candidates:
            if each.line.is_act and excerpts.GAP in each.line.text and each.item in self._calls:
                call = self._calls[each.item]
                alike.setdefault(each.line.text if call.action.command else shown_call(call), []).append(each)
            else:
                yield each
        for group in alike.values():
            different = differences(self._calls[each.item] for each in group)
            for each in group:
                words = different.get(self._calls[each.item].part.content)
                yield each._replace(line=records.with_difference(each.line, words)) if words else each

    def _follow_processes(self) -> None:
        """What a process prints is shown with the call that started it, and not with the one that asked for it."""
        starts: dict[str, int] = {}
        for index in range(self._start, len(self._draft.items)):
            item = self._calls.get(index, self._draft.items[index])
            if (process := item.action.process) is None:
                if item.step is None and starts and not is_own_record(item):
                    # A host's report on a process names its id in a field.
                    self._ended.update(
                        (at, index) for name, at in starts.items() if f">{name}<" in item.part.text[:500]
                    )
            elif not process.is_polled:
                starts[process.id] = index
            elif (start := starts.get(process.id)) is not None:
                if not process.is_running:
                    self._ended[start] = index
                if not item.action.is_act and self._calls[start].action.command:
                    self._started_by[index] = start
                    self._calls[index] = _as_result_of(self._calls[start], item)

    def _follow_the_shell(self) -> dict[int, str]:
        """The folder in which each command ran, unless it starts by going elsewhere."""
        folders, shell, workspace = {}, "", self._draft.surroundings.workspace
        own_folder = workspace.root if workspace else ""
        for index, call in self._calls.items():
            action = call.action
            says_where = action.folder == UNSURE or (
                action.command.startswith("cd ") and is_absolute(action.command[3:])
            )
            if action.command and not says_where:
                folder = action.folder or (shell if action.in_shell else "")
                folders[index] = "" if UNSURE in folder or folder == own_folder else folder
            if action.moves_to is not None and index not in self._started_by:
                # To go to where it already is, by a relative path, shows that the host has put the shell back.
                is_repeated = not is_absolute(action.moves_to) and may_be_one_file(shell, action.moves_to)
                shell = shell if is_repeated else under(shell, action.moves_to)
        return folders

    def _runs(self) -> Iterator[tuple[int, Item]]:
        """Each call that tells how a run ended."""
        for index, call in self._calls.items():
            process = call.action.process
            if call.action.verb in _RUNS and not call.action.quotes_person and not (process and process.is_running):
                yield index, call

    def _find_unsettled(self) -> set[int]:
        """The latest test, and the newest few calls that failed at their last attempt."""
        attempts = {Verb.TEST if run.action.verb is Verb.TEST else _kind_of(run): index for index, run in self._runs()}
        failed = [index for index in attempts.values() if self._calls[index].failed]
        changed = set[str]()
        for index, call in reversed(self._calls.items()):
            if call.action.verb is Verb.EDIT and call.failed and not call.action.quotes_person:
                is_mended = any(may_be_one_file(call.action.subject, path) for path in changed)
                failed += [] if is_mended or index < self._turn else [index]
                changed.add(call.action.subject)
            else:
                changed.update(call.action.changes)
        return {*sorted(failed)[-_MOST_UNSETTLED:], *(at for kind, at in attempts.items() if kind is Verb.TEST)}

    def _find_know_how(self) -> set[int]:
        """The newest call of each kind that worked, and that failed: how things are run here, and what not to try."""
        return set({(_kind_of(run), self._calls[index].failed): index for index, run in self._runs()}.values())

    def _failures(self, room: int) -> dict[int, Line]:
        """The unfinished turn's latest failing test that has not passed since, and its latest other failure."""
        latest: dict[bool, tuple[int, Item]] = {}
        for index, run in self._runs():
            is_test = run.action.verb is Verb.TEST
            if index >= self._turn and self._calls[index].failed and (is_test or index in self._unsettled):
                latest[is_test] = index, run
            elif is_test and True in latest and latest[True][1].action.command == run.action.command:
                del latest[True]
        failures = [*latest.values(), *self._unflagged_failure()]
        tokens = min(_FAILURE_TOKENS, room // max(len(failures), 1))
        return {index: records.failure_line(run, tokens) for index, run in failures}

    def _unflagged_failure(self) -> Iterator[tuple[int, Item]]:
        """A pipe hides an exit status, and some tools have none. Only the last attempt of each kind counts."""
        for index in sorted(self._know_how, reverse=True):
            run = self._calls[index]
            if index < self._turn:
                return
            is_a_run = run.action.may_write and not run.failed and index not in self._started_by
            if is_a_run and excerpts.ends_in_an_error(excerpts.printed_by(run)):
                yield index, run
                return

    def _measurements(self, room: int) -> dict[int, Line]:
        """What the unfinished turn has measured. Tables come first, and then the newest of the other figures."""
        room, unsearched, found = min(room, _EVIDENCE_TOKENS), _MOST_MEASURED, []
        for index, call in reversed(self._calls.items()):
            if index < self._turn or unsearched < 0:
                break
            has_only_started = (
                _is_left_running(call) and len(call.body.text) < _START_REMARK and index not in self._started_by
            )
            if index < self._draft.tail and _may_measure(call) and not has_only_started:
                unsearched -= len(call.body.text)
                if measured := _measurements_of(call, min(_MEASURED_TOKENS, room * 2 // 3)):
                    found.append((index, measured))
        evidence, seen = {}, set()
        for index, measured in sorted(found, key=lambda each: not each[1].is_table):
            if room > _USUAL_LINE and measured not in seen:
                seen.add(measured)
                line = records.evidence_line(self._calls[index], measured.text)
                if line.tokens <= room:
                    evidence[index], room = line, room - line.tokens
        return evidence


def lines_of_step(draft: Draft, indexes: Sequence[int]) -> Findings:
    """For a step that has to leave the tail."""
    lines = {at: records.lines_of(draft.original(at)) for at in indexes}
    short = {at: [line for line in lines[at] if line.tokens < (300 if line.is_act else 100)] for at in indexes}
    return {at: kept[:1] if kept and kept[0].stands_for_rest else kept for at, kept in short.items()}


def _persons_words(draft: Draft, index: int) -> list[Line]:
    item = draft.items[index]
    if item.action.quotes_person:
        return [records.answer_line(item)]
    return [
        records.line(markup.persons_words(text) if text == item.body.typed else markup.unconfirmed_words(text), inf)
        for text in draft.ranks.injected.get(index, ())
    ]


def _start_of_unfinished_turn(draft: Draft) -> int:
    """A turn ends with a final reply that the person has answered, or that is the last word.

    So neither a prompt that is typed during the work ends it, nor a reply while the agent waits for a process.
    """
    is_answered = True
    for index in reversed(range(len(draft.items))):
        item = draft.items[index]
        if item.kind is Kind.PROMPT:
            is_answered = True
        elif item.step is not None and is_answered and is_conversation(draft.history, item):
            return index + 1
        elif item.is_tool_traffic:
            is_answered = False
    return 0


def _is_left_running(call: Item) -> bool:
    process = call.action.process
    return process is not None and process.is_running and not process.is_polled


def _as_result_of(start: Item, poll: Item) -> Item:
    """The call that started a process, as if it had been answered with what a later call fetched."""
    process = poll.action.process
    still_running = start.action.process if process and process.is_running else None
    action = replace(start.interpret(start.part, poll.result), process=still_running, printed=poll.action.printed)
    return replace(start, result=poll.result, interpret=lambda _call, _result: action)


def _may_measure(call: Item) -> bool:
    action = call.action
    if action.verb is Verb.READ:
        return bool(action.reads) and all(_DATA_FILE.search(read.path) for read in action.reads)
    is_run = action.verb in _RUNS or bool(action.process and action.process.is_polled)
    return is_run and not (action.quotes_person or records.only_shows_the_tree(action))


def _measurements_of(call: Item, tokens: int) -> excerpts.Measurements | None:
    known = _measured.get(call)
    if known is None or (known[1] and known[0] != tokens):
        known = _measured[call] = tokens, excerpts.measurements(call, tokens)
    return known[1]


def _kind_of(call: Item) -> str:
    """A command that is tried again often differs in its folder, its variables and its later words."""
    if not call.action.command:
        return call.part.name
    words = _PREAMBLE.sub("", call.action.command[:2_000]).partition("|")[0].partition("<<")[0].split()[:3]
    return " ".join([*words[:1], *_COMMAND_WORD.findall(" ".join(words[1:]))])
