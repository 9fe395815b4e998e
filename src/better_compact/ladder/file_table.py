"""The table of files that folded steps read and changed."""

from better_compact.history.tokens import estimate_tokens
from better_compact.ladder.draft import Draft
from better_compact.ladder.goal import Goal


def file_table_room(goal: Goal) -> int:
    return goal.target // 20


def file_table(draft: Draft) -> str:
    files: dict[str, str] = {}
    for index in sorted(draft.folded, reverse=True):
        action = draft.items[index].action
        files.update(dict.fromkeys(action.changes, "changed"))
        for read in action.reads:
            files.setdefault(read.path, "read")
    room, lines = file_table_room(draft.goal) - 10, []
    for path, state in files.items():
        line = f"{path} ({state})"
        room -= estimate_tokens(line) + 1
        if room < 0:
            break
        lines.append(line)
    return "\n".join(["Files in the archived steps:", *lines]) if lines else ""
