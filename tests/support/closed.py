"""Claude Code session files made to order, and the command line run in this process."""

import json
import re
from pathlib import Path

from better_compact.core.history import Kind
from better_compact.core.refs import REF
from better_compact.demo.recorder import Call, Recorder
from better_compact.files.reading import read_session
from better_compact.formats.conversation import Conversation
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore
from support.sandbox import invoke

SESSION = "0a1b2c3d-1111-4222-8333-444455556666"


def output_of(name, lines=200):
    return "\n".join(f"{name} line {number} holds some words of its own" for number in range(lines))


def run_call(name, lines=200):
    return Call("Bash", {"command": f"make {name}"}, output_of(name, lines))


def work(recorder, name, steps=8, lines=200):
    """One prompt and its steps, of about 2,400 tokens each."""
    recorder.prompt(f"Please do {name}")
    for step in range(steps):
        recorder.reply(f"Step {step} of {name}", run_call(f"{name}-{step}", lines), thinking=f"About {name} {step}")
    recorder.reply(f"Finished {name}")
    return recorder


def recorded(*names, folder="/home/dev/project", session=SESSION, **options):
    recorder = Recorder(session, str(folder), **options)
    for name in names:
        work(recorder, name)
    return recorder


def saved(recorder, folder):
    path = Path(folder, f"{recorder.entries[0]['sessionId']}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(recorder.data())
    return path


def project_folder(config, project):
    return Path(config, "projects", re.sub(r"[^A-Za-z0-9]", "-", str(project)))


def later_turn(path, name, steps=1):
    """The lines that the host would add to the file's live branch."""
    recorder = Recorder(name, "/home/dev/project")
    recorder.leaf = read_session(path).messages[-1]["uuid"]
    data = (
        work(recorder, name, steps)
        .data()
        .replace(f'"sessionId":"{name}"'.encode(), f'"sessionId":"{SESSION}"'.encode())
    )
    return data.replace(b'"msg_', f'"msg_{name}_'.encode()).replace(b'"toolu_', f'"toolu_{name}_'.encode())


def carry_on(path, name, steps=1):
    more = later_turn(path, name, steps)
    with path.open("ab") as file:
        file.write(more)
    return more


def cli(*arguments, fails=False):
    result = invoke(*arguments)
    assert bool(result.exit_code) == fails, result.output
    return result


def compact(path, *flags):
    return json.loads(cli("compact", path, "--json", *flags).stdout)


def items(path):
    file = read_session(path)
    return Conversation(file.format, file.messages).history.items


def contents(path, *kinds):
    return [item.content for item in items(path) if not kinds or item.kind in kinds]


def typed(path):
    return contents(path, Kind.PROMPT)


def reachable(path):
    """All text in view, or any number of recalls away."""
    texts, seen, archive = contents(path), set(), FolderStore().archive
    for text in texts:
        for ref in set(REF.findall(text)) - seen:
            seen.add(ref)
            texts.append(archive.text(ref, EVERYWHERE))
    return "\n".join(texts)
