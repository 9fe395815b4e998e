"""Cuts a short session, and reads the files in work out of what the model is then sent."""

import tempfile

from better_compact import Compactor
from better_compact.core import markup
from support.steps import Call, log, shell


def read_of(path, text, first=None):
    """Claude Code's read of a whole file, or of lines from `first` on."""
    lines = text.splitlines()
    arguments = {"file_path": str(path)} | ({"offset": first, "limit": len(lines)} if first else {})
    return Call("Read", arguments, "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, first or 1)))


def looks(count=12):
    """Steps that fill the tail, and are known to change no file."""
    return [shell(f"grep -r job{n} logs", log(n, 60)) for n in range(count)]


def history_of(events):
    """Anthropic messages. A string is a new prompt."""
    messages = [{"role": "user", "content": "Fix it."}]
    for at, event in enumerate(events):
        if isinstance(event, str):
            messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": event}]
            continue
        call = {"type": "tool_use", "id": f"t{at}", "name": event.name, "input": event.arguments}
        result = {"type": "tool_result", "tool_use_id": f"t{at}", "content": event.output, "is_error": event.failed}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return messages


def cut(events, *, tail=(), **options):
    """The notice after a cut that takes all of `events`, and none of `tail`."""
    history = history_of([*events, *looks(), *tail])
    with tempfile.TemporaryDirectory() as home:
        return Compactor(window=200_000, home=home, **options).prepare(history, force=True).plan.notice


def views_in(notice):
    return {view.path: view for view in markup.file_views_in(notice)}


def lines_in(view):
    return {number: line for first, lines in view.parts for number, line in enumerate(lines, first)}
