"""The units that are graded and summarized: a model's reply with the output of its calls, or a message of its own."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from better_compact.core.actions import Verb
from better_compact.core.history import History, Item, Kind

Group = list[int]

_INSTRUCTING_KINDS = frozenset({Kind.SYSTEM, Kind.PROMPT, Kind.REMINDER, Kind.SKILL, Kind.RECORD})
_LABELS = {
    Kind.SYSTEM: "instructions",
    Kind.PROMPT: "user",
    Kind.SPEECH: "assistant",
    Kind.REASONING: "assistant's reasoning",
    Kind.CALL: "tool call",
}
_TASK_PROMPTS = 3
"""The last prompt alone may be "go on"."""


def groups_of(history: History, indexes: Iterable[int]) -> list[Group]:
    """No two groups share a native message, so leaving one out parts no call from its result."""
    groups: list[Group] = []
    step, last_message = None, -1
    for index in indexes:
        item = history.items[index]
        if item.place.message > last_message and (item.step is None or item.step != step):
            groups.append([])
        groups[-1].append(index)
        step, last_message = item.step, max(last_message, (item.result_place or item.place).message)
    return groups


def always_stays(history: History, group: Group) -> bool:
    return any(_instructs(history.items[index]) for index in group)


def text_of(history: History, group: Group, content: Callable[[Item], str] = lambda item: item.content) -> str:
    items = map(history.items.__getitem__, group)
    # Only what is readable of reasoning: its signature or its encrypted form says nothing.
    texts = ((item.kind, item.part.text if item.kind is Kind.REASONING else content(item)) for item in items)
    return "\n".join(f"[{_LABELS.get(kind, kind)}] {text}" for kind, text in texts if text)


def present_task(history: History) -> str:
    prompts = (item.part.text for item in reversed(history.items) if item.kind is Kind.PROMPT)
    return "\n".join(reversed(list(islice(prompts, _TASK_PROMPTS))))


def prompts_behind(history: History, indexes: Sequence[int]) -> list[Item]:
    """The prompt that these items answer, and those typed among them."""
    items = history.items
    start = next((at for at in range(indexes[0], -1, -1) if items[at].kind is Kind.PROMPT), 0)
    return [item for item in items[start : indexes[-1]] if item.kind is Kind.PROMPT]


def _instructs(item: Item) -> bool:
    return item.kind in _INSTRUCTING_KINDS or item.action.verb in (Verb.SKILL, Verb.TODO) or item.body.pinned
