"""What a record says of its steps: what was said, found, made and done. It is made with no model.

Each line has a lifetime, in tokens of later work. An act lasts, and so does what the agent said. A look is soon over.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from better_compact.core import markup
from better_compact.core.actions import Action, Verb
from better_compact.core.history import Item, Kind
from better_compact.core.ladder import excerpts
from better_compact.core.ladder.calls import BRIEF, WIDTH, script_by_purpose, shown_call
from better_compact.core.ladder.ranking import is_own_record, name_of
from better_compact.core.patterns import regex
from better_compact.core.text import base_name, one_line
from better_compact.core.tokens import estimate_tokens

LASTING, LONG, SHORT = 3_000_000, 400_000, 40_000
TURN = 10**12
"""The lifetime of what the unfinished turn cannot do without. It is chosen anew at each cut."""
REPORT_TOKENS = 1_500
CHANGED, NOT_SHOWN = "Changed", "Not shown here, but listed at this record's ref"
_READ, _MAY_HAVE_CHANGED, _ = _CLAIMS = "Read", "May have changed", CHANGED
"""What a record can say of a file. The last of these that holds is said."""
_NO_OUTPUT = " (no output)"
"""A command that is shown with neither this nor its output has had that left out."""

_RAN, _CALLED, _MEASURED, _FOLDER = "Ran ", "Called ", "Measured by ", "For the next commands, the folder last set was "
"""A record that was written into a history is read back by these openings.

A host may put its shell back without a word, so a record does not say where a command ran.
"""
_OWN_FOLDER = "the shell's own folder"

_ANNOUNCEMENT_LIFETIME, _LONGEST_ANNOUNCEMENT = SHORT, 120
_NARRATION_TOKENS, _REPORT_OPENING_TOKENS = 600, 200
_SHORT_OUTPUT, _SHORT_ANSWER = 300, 120
_COMMIT_MESSAGE = regex(r"""git commit[^\n]*<<-? ?['"]?(\w+)['"]?\n(.*?)\n\1|git commit[^\n]*? -a?m "([^"]+)""", re.S)
_TRAILER = regex(r"^(?:\w+(?:-\w+)+: |.{0,3}Generated with).*", re.MULTILINE)
_SHOWS_THE_LOG = regex(r"(?:cd \S+ && )?git log\b")
_SHOWS_THE_TREE = regex(r"(?:cd \S+ && )?git (?:status|diff|show|log|blame)\b")
"""Such answers are soon out of date, and easy to have again."""
_VERDICT = regex(r"\d+ [a-z]{2}|\b(?:ok|pass(?:ed)?|fail(?:ed)?|done|finished|success\w*|error)\b", re.IGNORECASE)
_FOUND_NOTHING = regex(r"No (?:matches|files|results)\b")
_TOOL_CALLED = regex(rf"{_CALLED}([^\s,]+)")
_COUNT_OF_CALLS = regex(r" (\d{1,5}) calls? of ([^\s,]+)")
_SENTENCE_END = regex(r"[.!?。—;] ")


class Line(NamedTuple):
    text: str
    lifetime: float
    tokens: int
    listed_as: str = ""
    """For a path or a tool's name: the words after which the record lists it."""
    stands_for_rest: bool = False
    """It is left out where a later line of its item that says more is kept."""
    is_act: bool = False
    """It is never merged with another, and it comes first when room is short."""
    tool: str = ""
    """For an act of a tool other than the shell. Where the line has no room, the record still counts the call."""
    folder: str | None = None
    """For a command: where it ran. That is empty where the shell was left alone, and None where it needs no saying."""


Findings = Mapping[int, Sequence[Line]]
"""By item."""


def line(text: str, lifetime: float, *, is_act: bool = False) -> Line:
    called = _TOOL_CALLED.match(text) if is_act else None
    return Line(text, lifetime, estimate_tokens(text) + 1, is_act=is_act, tool=called[1] if called else "")


def not_shown(act: Line) -> Line:
    return Line(act.tool, act.lifetime, 0, NOT_SHOWN)


def with_difference(act: Line, words: str) -> Line:
    text = f"{act.text} (this call has {markup.code(words)})"
    return act._replace(text=text, tokens=estimate_tokens(text) + 1)


def tokens_of(findings: Findings) -> int:
    return sum(line.tokens for lines in findings.values() for line in lines)


def record_text(heading: str, indexes: Sequence[int], findings: Findings) -> str:
    texts, paths, not_shown, folder = [heading], dict[str, str](), Counter[str](), ""
    for lines in filter(None, map(findings.get, indexes)):
        for each in lines:
            if each.listed_as == NOT_SHOWN:
                not_shown[each.text] += 1
            elif each.listed_as:
                paths[each.text] = max(paths.get(each.text, _READ), each.listed_as, key=_CLAIMS.index)
            else:
                if each.folder is not None and each.folder != folder:
                    folder = each.folder
                    texts.append(f"{_FOLDER}{markup.inline(folder) or _OWN_FOLDER}")
                texts.append(each.text)
    if not_shown:
        counts = (f"{count} call{'s' * (count > 1)} of {tool}" for tool, count in not_shown.items())
        texts.append(f"{NOT_SHOWN}: {', '.join(counts)}")
    return "\n".join([*texts, *_lists_of(paths)])


def lines_of_record(record: str, *, keeps_evidence: bool) -> Iterator[Line]:
    """Of a record that was written into a history, where its steps are no more."""
    folder = ""
    for text in markup.record_lines(record):
        if text.startswith(_FOLDER):
            folder = text.removeprefix(_FOLDER).replace(_OWN_FOLDER, "")
            continue
        if text.startswith(NOT_SHOWN):
            for count, tool in _COUNT_OF_CALLS.findall(text):
                yield from [Line(tool, inf, 0, NOT_SHOWN)] * int(count)
            continue
        is_act = text.startswith((_RAN, _CALLED))
        is_command = text.startswith((_RAN, _MEASURED, "`", f"<{markup.CALL}"))
        lifetime = LONG if is_command and not is_act else LASTING
        if text.startswith(_MEASURED) and keeps_evidence:
            lifetime = TURN
        elif text.startswith(_MEASURED):
            # The measurement is over, but its call may have been an act, and this line is all that is left of it.
            call = markup.before_output(text).removeprefix(_MEASURED).removesuffix(": ")
            is_act, is_command = True, call.startswith(("`", f"<{markup.CALL}"))
            text = f"{_RAN if is_command else _CALLED}{call} {text.rpartition(' ')[2]}"
            lifetime = LASTING
        yield line(text, lifetime, is_act=is_act)._replace(folder=folder if is_command else None)


def lines_of(item: Item) -> Iterator[Line]:
    """What is worth saying of an item, whatever came before and after it."""
    text, action = item.body.text, item.action
    if is_own_record(item):
        yield from [line(text, inf)] if markup.holds_persons_words(text) else ()
    elif action.process and action.process.is_running and not action.process.is_polled:
        yield running_line(item)
    elif is_report(item):
        who, report = f"Report of {shown_call(item)}" if item.result else "Report", excerpts.printed_by(item)
        # A server's `task` may start a subagent, or may file a task.
        who = _opening(item) if action.is_act else who
        opening = line(f"{who}: {_output(report, _REPORT_OPENING_TOKENS, item)}", LASTING, is_act=action.is_act)
        whole = line(f"{who}: {_output(report, REPORT_TOKENS, item)}", 3 * LONG)
        yield from [opening] if whole.text == opening.text else [opening._replace(stands_for_rest=True), whole]
    elif item.part.served:
        yield line(f"A tool of the provider's: {_output(one_line(text, 200), 200, item)}", SHORT)
    elif remark := (text if item.kind is Kind.SPEECH else item.part.remark).strip():
        said = markup.quote_ends(markup.SAID, remark, _NARRATION_TOKENS, item.ref)
        yield line(said, _ANNOUNCEMENT_LIFETIME if _only_announces(remark) else LASTING)
    elif item.kind in (Kind.EVENT, Kind.SKILL, Kind.REMINDER) and (name_of(item) or item.part.attachments):
        what = name_of(item) or item.part.attachments[0].media_type
        yield line(f"{'Skill' if item.kind is Kind.SKILL else 'Attached'}: {markup.inline(what)} {item.ref}", LASTING)
    elif item.kind is Kind.EVENT and text:
        yield line(f"The host added: {_output(one_line(text, 200), 200, item)}", SHORT)
    elif item.kind is Kind.CALL and action.verb is not Verb.TODO:
        yield from _lines_of_call(item)


def beside_the_note(call: Item, lines: Sequence[Line]) -> list[Line]:
    """For a result that the notice quotes. The next note may not name it, so a report leaves its ref."""
    kept = [each for each in lines if each.is_act or each.listed_as]
    return [*kept, line(f"Report of {shown_call(call)}: {call.body.ref}", LASTING)] if is_report(call) else kept


def is_report(item: Item) -> bool:
    """A subagent's."""
    if item.kind is Kind.CALL:
        return item.action.verb is Verb.DELEGATE and item.result is not None and not item.failed
    return item.part.is_report


def only_shows_the_tree(action: Action) -> bool:
    return not action.is_act and _SHOWS_THE_TREE.match(action.command) is not None


def paths_of(action: Action) -> Iterator[Line]:
    changed = _MAY_HAVE_CHANGED if _is_in_doubt(action) else CHANGED
    word, lifetime = (changed, LASTING) if action.changes else (_READ, 2 * SHORT)
    for path in action.changes or action.paths:
        yield Line(markup.inline(path), lifetime, estimate_tokens(base_name(path)) + 8, word)


def outcome_line(call: Item, lifetime: float, *, in_full: bool = False) -> Line:
    """The call, whether it failed, and its output if that is short, or else the lines of it that say how it ended."""
    # All of a refusal may read like the person's words.
    text = excerpts.printed_by(call) or (call.body.text.strip() if call.action.injected else "")
    failed = " failed" if call.failed else ""
    if len(text) <= _SHORT_OUTPUT:
        shown = f"{failed} {_output(text, 300, call)}" if text else f"{failed}{_silence_of(call)}"
    elif call.failed:
        shown = f" failed, with {_output(chr(10).join(excerpts.failure_summary(text, bare=not in_full)), 300, call)}"
    elif in_full or _ends_in_a_verdict(text):
        shown = f", ending {_output(chr(10).join(excerpts.last_lines(text, 3 if in_full else 1)), 300, call)}"
    else:
        shown = ""
    opening = _opening(call)
    if in_full and len(text) > _SHORT_OUTPUT:
        shown += f" {call.body.ref}"
    elif opening.startswith(_CALLED) and excerpts.GAP in opening:
        shown += f" {call.ref}"
    return line(f"{opening}{shown}", lifetime, is_act=call.action.is_act)


def failure_line(call: Item, tokens: int) -> Line:
    """A call whose output only reads like a failure is not said to have failed."""
    report = _output(excerpts.failure_report(excerpts.printed_by(call), tokens), 2 * tokens, call)
    return line(f"{_opening(call)} {'failed, with' if call.failed else 'printed'} {report} {call.body.ref}", 2 * TURN)


def evidence_line(call: Item, measured: str) -> Line:
    quoted = markup.quote(markup.OUTPUT, measured)
    return line(f"{_MEASURED}{shown_call(call)}{', which failed' * call.failed}: {quoted} {call.body.ref}", TURN)


def answer_line(call: Item) -> Line:
    """For a call whose result is the person's words."""
    return line(f"{shown_call(call, 2 * WIDTH)}\n{markup.persons_words(call.body.text)}", inf)


def running_line(call: Item) -> Line:
    text, process = excerpts.printed_by(call), call.action.process
    so_far = f", after {_output(text, 300, call)}" if 0 < len(text) <= _SHORT_OUTPUT else ""
    name = markup.inline(process.id if process else "")
    opening = _RAN if call.action.command else _CALLED
    return line(f"{opening}{shown_call(call)} and left it running with the id {name}{so_far}", LASTING, is_act=True)


def task_line(call: Item) -> Line:
    """For what the person named, where it does not fit."""
    return line(f"{markup.NAMED}{shown_call(call)} {call.body.ref}", LASTING, is_act=True)


def _lines_of_call(call: Item) -> Iterator[Line]:
    action = call.action
    if action.verb in (Verb.PLAN, Verb.SKILL):
        yield line(f"{shown_call(call)}{' was refused or failed' * call.failed} {call.ref}", LASTING)
    elif made := excerpts.things_made(call):
        yield from _lines_of_what_was_made(call, made)
    elif action.is_act:
        yield from _lines_of_act(call)
    elif action.verb not in (Verb.READ, Verb.EDIT) and (lifetime := _lifetime_of_look(call)) is not None:
        yield outcome_line(call, lifetime)
    elif _is_in_doubt(action) and not (action.command or call.failed):
        # The model can read an answer that we could not.
        yield outcome_line(call, LONG)
    if not call.failed and (action.changes or action.verb is Verb.READ):
        yield from paths_of(action)


def _lifetime_of_look(call: Item) -> float | None:
    """For a call that is no act. None where it is worth no line, and 0 where only the newest of its kind is."""
    action, text = call.action, excerpts.printed_by(call)
    is_an_answer = 0 < len(text) <= _SHORT_ANSWER
    if action.process and action.process.is_running:
        return None
    if only_shows_the_tree(action) and not call.failed:
        return 0 if _SHOWS_THE_LOG.match(action.command) and len(text) <= _SHORT_OUTPUT else None
    if action.verb is Verb.SEARCH or (action.command and not action.may_write):
        # A list of hits can be had again. One or two are an answer, and none is often a slip in the pattern.
        if call.failed or not is_an_answer:
            return None
        return SHORT if _FOUND_NOTHING.match(text) else LONG
    if action.verb is Verb.TEST:
        return LONG if call.failed else SHORT
    if call.failed or is_an_answer:
        return LONG
    return SHORT if len(text) <= _SHORT_OUTPUT or _ends_in_a_verdict(text) or not action.command else 0


def _lines_of_act(call: Item) -> Iterator[Line]:
    """That a command was run outlasts what it printed."""
    text, command = excerpts.printed_by(call), call.action.command
    if not command:
        yield outcome_line(call, LASTING)
        return
    # A long command is mostly a script that only looked or edited.
    is_long = len(command) > WIDTH
    opening = f"{_RAN}{script_by_purpose(call)}" if is_long and call.action.purpose else _opening(call, BRIEF)
    ending = f"{' failed' * call.failed}{'' if text or is_long else _silence_of(call)}"
    brief = line(f"{opening}{ending}", LONG if len(command) > BRIEF else LASTING, is_act=True)
    yield brief._replace(stands_for_rest=True)
    if text and (call.failed or len(text) <= _SHORT_OUTPUT or _ends_in_a_verdict(text)):
        is_telling = not is_long and (call.failed or len(text) <= _SHORT_ANSWER)
        yield outcome_line(call, LONG if is_telling else SHORT)._replace(is_act=False)


def _lines_of_what_was_made(call: Item, made: Sequence[str]) -> Iterator[Line]:
    text, command = excerpts.printed_by(call), call.action.command
    is_commit = "git commit" in command
    if call.failed or (len(text) <= _SHORT_OUTPUT and not is_commit):
        yield outcome_line(call, LASTING)
    if call.failed or len(text) > _SHORT_OUTPUT or is_commit:
        # A commit's line says more than its command does.
        opening = _opening(call, BRIEF if is_commit else WIDTH)
        yield line(f"{opening}, which gave {_output(chr(10).join(made), 500, call)}", LASTING, is_act=True)
    # Of several commits, one message would pass for that of the others.
    found = _COMMIT_MESSAGE.search(command, 0, 5_000) if command.count("git commit") == 1 else None
    if found and (body := _TRAILER.sub("", found[2] or found[3] or "").strip().partition("\n")[2].strip()):
        yield line(f"Its message went on: {markup.quote_ends(markup.SAID, body, 300, call.ref)}", LONG)


def _opening(call: Item, width: int = WIDTH) -> str:
    if not call.action.is_act:
        return shown_call(call, width)
    return f"{_RAN if call.action.command else _CALLED}{shown_call(call, width)}"


def _silence_of(call: Item) -> str:
    """For a call with no text to show."""
    action = call.action
    return _NO_OUTPUT if action.command and call.result and not (action.process or call.body.attachments) else ""


def _is_in_doubt(action: Action) -> bool:
    return bool(action.edits) and not any(edit.is_certain for edit in action.edits)


def _ends_in_a_verdict(output: str) -> bool:
    return any(map(_VERDICT.search, excerpts.last_lines(output, 1)))


def _only_announces(remark: str) -> bool:
    """One short sentence that leads into a call says little once the call is gone."""
    return len(remark) <= _LONGEST_ANNOUNCEMENT and remark.endswith((":", "：")) and not _SENTENCE_END.search(remark)


def _lists_of(paths: Mapping[str, str]) -> Iterator[str]:
    names: dict[tuple[str, str], list[str]] = {}
    for path, word in paths.items():
        names.setdefault((word, path.removesuffix(base_name(path))), []).append(base_name(path))
    for word, folder in sorted(names):
        together = ", ".join(names[word, folder])
        yield f"{word}: {folder}{{{together}}}" if folder and ", " in together else f"{word}: {folder}{together}"


def _output(text: str, tokens: int, item: Item) -> str:
    return markup.quote_ends(markup.OUTPUT, text, tokens, item.body.ref)
