"""Says in a person's words what a cut removed and what it kept."""

from collections import Counter
from collections.abc import Iterator

from better_compact.core import markup
from better_compact.core.actions import Verb
from better_compact.core.calibration import Calibration
from better_compact.core.history import History, Item, Kind
from better_compact.core.ladder.ranking import is_conversation
from better_compact.core.plan import Plan, sizes_under
from better_compact.core.text import one_line

_CALLS = {
    Verb.READ: ("file read", "file reads"),
    Verb.EDIT: ("edit", "edits"),
    Verb.SEARCH: ("search", "searches"),
    Verb.RUN: ("command", "commands"),
    Verb.TEST: ("test run", "test runs"),
    Verb.TODO: ("update of the todo list", "updates of the todo list"),
    Verb.PLAN: ("plan", "plans"),
    Verb.SKILL: ("skill", "skills"),
    Verb.DELEGATE: ("subagent's report", "subagents' reports"),
}
_OTHER_CALLS = "call of another tool", "calls of other tools"
_KINDS = {
    Kind.PROMPT: ("message of yours", "messages of yours"),
    Kind.REASONING: ("piece of the agent's reasoning", "pieces of the agent's reasoning"),
    Kind.SPEECH: ("remark between calls", "remarks between calls"),
    Kind.SKILL: ("skill", "skills"),
    Kind.REMINDER: ("reminder from the host", "reminders from the host"),
    Kind.RECORD: ("record of an earlier cut", "records of earlier cuts"),
}
_REPLIES = "reply of the agent's", "replies of the agent's"
_NOTICES = "attachment or notice", "attachments and notices"
_MOST_EXAMPLES, _MOST_FILES = 3, 12

ONLY_REASONING = "Nothing is left out but the agent's reasoning, which this model refuses after a change."

Noun = tuple[str, str]


def describe(history: History, previous: Plan | None, plan: Plan, calibration: Calibration) -> str:
    removed, kept = dict[Noun, list[Item]](), dict[Noun, list[Item]]()
    freed = Counter[Noun]()
    sizes = zip(history.items, sizes_under(history, previous), sizes_under(history, plan), strict=True)
    for index, (item, before, after) in enumerate(sizes):
        if item.kind is Kind.SYSTEM or item.part.name == markup.NOTICE_TOPIC:
            continue
        if after < before:
            noun = _noun(history, item)
            removed.setdefault(noun, []).append(item)
            unseen = calibration.thought if item.kind is Kind.REASONING else 0
            freed[noun] += round((before - after) * calibration.scale + unseen)
        elif after == item.tokens and (index < plan.tail or item.step is None or is_conversation(history, item)):
            kept.setdefault(_noun(history, item), []).append(item)
    gone = [
        f"- {_counted(noun, removed[noun])}, {tokens:,} tokens{_examples(removed[noun])}"
        for noun, tokens in freed.most_common()
    ]
    stays = [f"- {_counted(noun, items)}{_examples(items)}" for noun, items in kept.items()]
    return "\n".join(["Moved to the archive:", *gone, "", "Kept word for word:", *stays, *_beside(history, plan)])


def _beside(history: History, plan: Plan) -> Iterator[str]:
    if steps := len({item.step for item in history.items[plan.tail :] if item.step is not None}):
        yield f"- the newest {'step' if steps == 1 else f'{steps:,} steps'}"
    if views := list(markup.file_views_in(plan.notice)):
        names = [_file(view) for view in views[:_MOST_FILES]]
        more = f", and {len(views) - _MOST_FILES:,} more" if len(views) > _MOST_FILES else ""
        yield f"- parts of these files: {', '.join(names)}{more}"
    if plan.folds:
        yield "\nIn place of older steps stand short records of what was said, found and done in them."


def _noun(history: History, item: Item) -> Noun:
    if item.kind is Kind.CALL:
        return _CALLS.get(item.action.verb, _OTHER_CALLS)
    if item.kind is Kind.SPEECH and is_conversation(history, item):
        return _REPLIES
    return _KINDS.get(item.kind, _NOTICES)


def _counted(noun: Noun, items: list[Item]) -> str:
    return f"{len(items):,} {noun[len(items) != 1]}"


def _examples(items: list[Item]) -> str:
    """The largest calls, by their file, command or tool."""
    calls = sorted((item for item in items if item.kind is Kind.CALL), key=lambda item: -item.tokens)
    names = list(dict.fromkeys(_short(item.action.subject or item.part.name, item.action.verb) for item in calls))
    if not names:
        return ""
    return f": {'; '.join(names[:_MOST_EXAMPLES])}{'; …' if len(names) > _MOST_EXAMPLES else ''}"


def _file(view: markup.FileView) -> str:
    lines = sum(len(part) for _, part in view.parts)
    return f"{_short(view.path, Verb.READ)} ({lines:,} line{'' if lines == 1 else 's'})"


def _short(subject: str, verb: Verb) -> str:
    """The end of a path says more than its start."""
    is_path = verb in (Verb.READ, Verb.EDIT)
    return one_line("/".join(subject.replace("\\", "/").split("/")[-2:]) if is_path else subject, 50)
