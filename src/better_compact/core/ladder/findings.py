"""What a record says of its steps: what was said, found, made and done. It is made with no model.

Each line has a lifetime, in tokens of later work. What the agent said or made lasts. A command is soon of no interest.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import inf, sqrt
from typing import NamedTuple
from weakref import WeakKeyDictionary

from better_compact.core.history import Action, Item, Kind, Verb
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft, Rank, is_own_record, name_of
from better_compact.core.ladder.files import located
from better_compact.core.text import base_name, estimate_tokens, one_line

REPORT_TOKENS = 1_500
PERSON_SAID = "The user's own words, in answer or during this step:"
"""A record that holds them is never shortened."""

_LASTING, _LONG, _SHORT = 3_000_000, 400_000, 40_000
_USUAL_LINE = 30
"""Tokens. Longer lines expire sooner."""
_MOST_ITEMS = 4_000
"""Older ones have no lines, so that a cut takes no longer as a session grows."""
_NARRATION_TOKENS, _REPORT_OPENING_TOKENS = 600, 200
_SHORT_OUTPUT = 300
_SHORT_ANSWER = 120
_COMMAND_WIDTH = 160
_REPORTS = ("<task-notification>", "<subagent_notification>", "<teammate-message", "Message Type: FINAL_ANSWER")
_OUR_TAG = re.compile(r"<(?=/(?:said|output)>)")
_COMMIT_MESSAGE = re.compile(
    r"""git commit[^\n]*<<-? ?['"]?(\w+)['"]?\n(.*?)\n\1|git commit[^\n]*? -a?m "([^"]+)""", re.S
)
_TRAILER = re.compile(r"^(?:Co-[Aa]uthored-[Bb]y|Signed-off-by|.{0,3}Generated with).*", re.MULTILINE)
_PREAMBLE = re.compile(r"""\A(?:(?:cd |echo |(?:export )?\w+=)(?:"[^"]*"|[^\s;"]+)(?: &&|;|\n)[\s(]*|#.*\n\s*)+""")
_ONLY_LOOKS = re.compile(r"git (?:status|diff|show|log|blame)\b(?!.*\bpush\b)")
"""Their answers are soon out of date, and easy to have again."""
_VERDICT = re.compile(r"\d+ [a-z]{2}|\b(?:ok|pass(?:ed)?|fail(?:ed)?|done|finished|success\w*|error)\b", re.IGNORECASE)
_COMMAND_WORD = re.compile(r"(?<!\S)[A-Za-z][\w:-]*(?!\S)")


class Line(NamedTuple):
    text: str
    lifetime: float
    tokens: int
    listed_as: str = ""
    """For a path: the word under which the record lists it."""
    stands_for_rest: bool = False
    """It is left out where a later line of its item is kept."""


Findings = Mapping[int, Sequence[Line]]
"""By item. An earlier compaction's record has one line, itself, for as long as it is worth its size."""

_known: WeakKeyDictionary[Item, list[Line]] = WeakKeyDictionary()


def choose_findings(draft: Draft, room: int) -> Findings:
    """For all old Work, whether it is folded yet or not: the lines that have not expired, as many as fit."""
    start = max(draft.tail - _MOST_ITEMS, 0)
    unsettled, know_how, candidates, seen = _unsettled(draft, start), _know_how(draft, start), [], set()
    elsewhere = {at: action for at, action in located(draft.items) if action is not draft.items[at].action}
    for index in reversed(range(draft.tail)):
        words = _persons_words(draft, index)
        if not words and (index < start or index in draft.goal.off_topic):
            continue
        if draft.ranks[index] is not Rank.WORK or draft.items[index].step in draft.ranks.kept_steps:
            continue
        item = draft.original(index)
        if (lines := _known.get(item)) is None:
            lines = _known[item] = list(_lines_of(item))
        if index in elsewhere and lines and lines[0].listed_as:
            lines = list(_paths_of(elsewhere[index]))
        if index in unsettled:
            lines = [_outcome(item, whole=True), *(line for line in lines if line.lifetime == _LASTING)]
        elif index in know_how:
            lines = [line._replace(lifetime=max(line.lifetime, _LONG)) for line in lines]
        for position, line in enumerate([*([] if item.action.quotes_person else lines), *words]):
            life_left = line.lifetime / (draft.ages[index] + 1) / sqrt(max(line.tokens / _USUAL_LINE, 1))
            if life_left >= 1 and (line.listed_as == "Changed" or line.lifetime == inf or line not in seen):
                seen.add(line)
                candidates.append((-life_left, index, position, line))
    chosen = []
    for _, index, position, line in sorted(candidates):
        if line.tokens <= room or line.lifetime == inf:
            room -= line.tokens
            chosen.append((index, position, line))
    findings: dict[int, list[Line]] = {}
    for index, _, line in sorted(chosen):
        findings.setdefault(index, []).append(line)
    return findings


def lines_of_step(draft: Draft, indexes: Sequence[int]) -> Findings:
    return {at: [line for line in _lines_of(draft.original(at)) if line.tokens < 100] for at in indexes}


def tokens_of(findings: Findings) -> int:
    return sum(line.tokens for lines in findings.values() for line in lines)


def record_text(heading: str, indexes: Sequence[int], findings: Findings) -> str:
    texts, paths = [heading], dict[str, str]()
    for lines in filter(None, map(findings.get, indexes)):
        texts += (
            line.text for line in lines if not line.listed_as and not (line.stands_for_rest and line != lines[-1])
        )
        paths.update(
            (line.text, line.listed_as) for line in lines if line.listed_as and paths.get(line.text) != "Changed"
        )
    names: dict[tuple[str, str], list[str]] = {}
    for path, word in paths.items():
        names.setdefault((word, path.removesuffix(base_name(path))), []).append(base_name(path))
    for word, folder in sorted(names):
        together = ", ".join(names[word, folder])
        texts.append(
            f"{word}: {folder}{{{together}}}" if folder and ", " in together else f"{word}: {folder}{together}"
        )
    return "\n".join(texts)


def is_report(item: Item) -> bool:
    """A subagent's."""
    if item.kind is Kind.CALL:
        return item.action.verb is Verb.DELEGATE and item.result is not None and not item.failed
    return item.kind is Kind.EVENT and item.part.text.lstrip().startswith(_REPORTS)


def _persons_words(draft: Draft, index: int) -> list[Line]:
    item = draft.items[index]
    if item.action.quotes_person:
        asked = "" if item.failed else f" {one_line(item.part.content.partition(chr(10))[2], 600)}"
        return [_line(f"{_call(item)}{asked}\n{PERSON_SAID}\n{item.body.text}", inf)]
    return [_line(f"{PERSON_SAID}\n{rider}", inf) for rider in draft.ranks.riders.get(index, ())]


def _lines_of(item: Item) -> Iterator[Line]:
    text, action = item.body.text, item.action
    if is_own_record(item):
        yield _line(text, inf if PERSON_SAID in text else _LASTING)
    elif is_report(item):
        who = f"Report of {_call(item)}" if item.result else "Report"
        opening = _line(f"{who}: {_quoted('output', stubs.own_output(item), _REPORT_OPENING_TOKENS, item)}", _LASTING)
        whole = _line(f"{who}: {_quoted('output', stubs.own_output(item), REPORT_TOKENS, item)}", 3 * _LONG)
        yield from [opening] if whole.text == opening.text else [opening._replace(stands_for_rest=True), whole]
    elif item.part.served:
        yield _line(f"A tool of the provider's: {_quoted('output', one_line(text, 200), 200, item)}", _SHORT)
    elif item.kind is Kind.SPEECH and text:
        yield _line(_quoted("said", text.strip(), _NARRATION_TOKENS, item), _LASTING)
    elif item.kind in (Kind.EVENT, Kind.SKILL, Kind.REMINDER) and (name_of(item) or item.part.attachments):
        what = name_of(item) or item.part.attachments[0].media_type
        yield _line(f"{'Skill' if item.kind is Kind.SKILL else 'Attached'}: {what} {item.ref}", _LASTING)
    elif item.kind is Kind.EVENT and text:
        yield _line(f"The host added: {_quoted('output', one_line(text, 200), 200, item)}", _SHORT)
    elif item.kind is not Kind.CALL or action.verb is Verb.TODO:
        return
    elif action.verb is Verb.SEARCH:
        # A list of hits can be had again. One or two are an answer.
        if not item.failed and 0 < len(text) <= _SHORT_ANSWER:
            yield _outcome(item, whole=False)
    elif action.verb in (Verb.PLAN, Verb.SKILL):
        yield _line(f"{_call(item)} {item.ref}", _LASTING)
    elif action.verb in (Verb.READ, Verb.EDIT):
        yield from () if item.failed else _paths_of(action)
    elif _ONLY_LOOKS.match(_command(item)) and not (item.failed or "commit " in action.subject):
        return
    elif made := stubs.things_made(item):
        yield _line(f"{_call(item)} gave {_quoted('output', chr(10).join(made), 500, item)}", _LASTING)
        found = _COMMIT_MESSAGE.search(action.subject, 0, 5_000)
        if found and (body := _TRAILER.sub("", found[2] or found[3] or "").strip().partition("\n")[2].strip()):
            yield _line(f"Its message went on: {_quoted('said', body, 300, item)}", _LONG)
    else:
        yield _outcome(item, whole=False)


def _paths_of(action: Action) -> Iterator[Line]:
    word, lifetime = ("Changed", _LASTING) if action.verb is Verb.EDIT else ("Read", 2 * _SHORT)
    for path in action.changes or action.paths:
        yield Line(one_line(path, 300), lifetime, estimate_tokens(base_name(path)) + 8, word)


def _outcome(call: Item, *, whole: bool) -> Line:
    text = stubs.own_output(call).strip()
    is_telling = call.failed or 0 < len(text) <= _SHORT_ANSWER
    if len(text) > _SHORT_OUTPUT:
        lines = (
            stubs.failure_details(text, bare=not whole) if call.failed else stubs.last_lines(text, 3 if whole else 1)
        )
        text = "\n".join(lines)
        ending = f", ending {_quoted('output', text, 300, call)}"
        shown = f" failed{ending}" if call.failed else ending if whole or _VERDICT.search(text) else ""
    else:
        shown = f"{' failed' if call.failed else ''} {_quoted('output', text, 300, call)}" if text else ""
    ref = f" {call.body.ref}" if whole else ""
    return _line(f"{_call(call)}{shown}{ref}", _LASTING if whole else _LONG if is_telling else _SHORT)


def _know_how(draft: Draft, start: int) -> set[int]:
    """The newest call of each kind that worked, and that failed: how things are run here, and what not to try again."""
    calls = ((index, item) for index, item in enumerate(draft.items[start:], start) if item.result)
    runs = ((index, item) for index, item in calls if item.action.verb in (Verb.RUN, Verb.TEST, Verb.OTHER))
    return set({(_kind_of(item), item.failed): index for index, item in runs}.values())


def _kind_of(call: Item) -> str:
    """A command that is tried again often differs in its later words."""
    if call.action.verb is Verb.OTHER:
        return call.part.name
    program, _, rest = _command(call).partition("|")[0].partition(" ")
    return " ".join([program, *_COMMAND_WORD.findall(" ".join(rest.split()[:2]))])


def _command(call: Item) -> str:
    """From its first real program, without a script that it is fed."""
    return one_line(_PREAMBLE.sub("", call.action.subject[:2_000]).partition("<<")[0], _COMMAND_WIDTH)


def _unsettled(draft: Draft, start: int) -> set[int]:
    """The latest test, and the newest few commands that failed at their last attempt."""
    attempts: dict[tuple[str, str], int] = {}
    for index, item in enumerate(draft.items[start:], start):
        action = item.action
        if item.result and not action.quotes_person and action.verb in (Verb.RUN, Verb.TEST, Verb.OTHER, Verb.EDIT):
            attempts[action.verb, "" if action.verb is Verb.TEST else _kind_of(item)] = index
    failed = sorted(index for index in attempts.values() if draft.items[index].failed)
    return {*failed[-5:], *(index for (kind, _), index in attempts.items() if kind == Verb.TEST)}


def _call(call: Item) -> str:
    if call.action.in_shell or call.action.verb in (Verb.RUN, Verb.TEST):
        return f"`{_command(call)}`"
    return f"{call.part.name} {one_line(call.action.subject, 100)}".strip()


def _quoted(tag: str, text: str, tokens: int, item: Item) -> str:
    return f"<{tag}>{_OUR_TAG.sub('&lt;', stubs.ends_of(text, tokens, item.body.ref))}</{tag}>"


def _line(text: str, lifetime: float) -> Line:
    return Line(text, lifetime, estimate_tokens(text) + 1)
