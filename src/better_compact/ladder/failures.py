"""Which failed calls still stand."""

from collections.abc import Sequence

from better_compact.history.actions import Verb
from better_compact.history.items import Item


def unresolved_failures(items: Sequence[Item]) -> list[int]:
    """Calls that failed and were the last attempt at their task, newest first."""
    last_attempts = {attempt_of(item): index for index, item in enumerate(items) if item.result}
    return sorted((index for index in last_attempts.values() if items[index].failed), reverse=True)


def attempt_of(call: Item) -> tuple[str, str]:
    """What a call set out to do. A command that is tried again often differs in its later words."""
    action = call.action
    if action.verb is Verb.RUN:
        command = action.subject[:200]
        command = command.partition("&&")[2] if command.startswith("cd ") and "&&" in command else command
        return action.verb, " ".join(command.split(maxsplit=2)[:2])
    return (call.part.name if action.verb is Verb.OTHER else action.verb), action.subject
