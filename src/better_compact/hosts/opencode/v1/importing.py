"""Compacts a session in OpenCode 1's database through `opencode import`, which adds messages and changes none.

It adds what OpenCode's own compaction would: a marker, from which on messages are sent. A copy of the compacted
conversation follows that.
"""

import json
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from better_compact.core.host_state import HostState
from better_compact.core.policy import Reason
from better_compact.core.rules import Rule
from better_compact.engine.outcome import Rewrite
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError
from better_compact.files.reading import read_session
from better_compact.files.rewriting import USUAL_WINDOW, FileOptions
from better_compact.formats import Message, apply_patches, without
from better_compact.formats.blocks import Block
from better_compact.store import Store
from better_compact.store.leases import scratch_home

_BRIDGE = "The conversation so far follows."
"""OpenCode takes a marker only with a reply that it can call the summary."""
_BOOKKEEPING = ("compaction", "step-start", "step-finish", "patch", "snapshot")
_UNBILLED = {"cost": 0, "tokens": {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}}}
_ANSWER_SECONDS = 300


def compact_stored(store: Store, path: Path, options: FileOptions) -> None:
    file, window = read_session(path), options.window or USUAL_WINDOW
    session = Session(store, file.session, file.format, options=options.for_session(window), project=file.project)
    session.conversation.update(file.messages, owned=True)
    # A message names its model as the person did, so any of them may bind its reasoning to the old prefix.
    state = HostState(window=window, model=file.model, learned_rules=Rule.REASONING_BINDS_PREFIX)
    outcome = session.prepare(state, Reason.MANUAL, rewrite=Rewrite())
    if outcome.plan is None:
        return
    added = list(_behind_a_marker(apply_patches(file.messages, outcome.patches), file.session))
    with scratch_home() as folder:
        export = Path(folder, "session.json")
        _run(["export", file.session], file.project, export)
        try:
            info = json.loads(export.read_bytes())["info"]
        except (ValueError, LookupError, TypeError):
            raise BetterCompactError("`opencode export` gave no session. Check that OpenCode starts.") from None
        export.write_text(json.dumps({"info": info, "messages": added}))
        _run(["import", str(export)], file.project, Path(folder, "said"))


def _behind_a_marker(messages: Sequence[Message], session: str) -> Iterator[Message]:
    prompt, reply = (next(each for each in messages if each["info"]["role"] == role) for role in ("user", "assistant"))
    # OpenCode orders by time and by id, and these must come after all that it has.
    clock = count(max(int(time.time() * 1000), *(int(each["info"]["time"]["created"]) + 1 for each in messages)) << 12)
    parent = ""

    def copied(info: Block, parts: Sequence[Block]) -> Message:
        nonlocal parent
        stamp = next(clock)
        id = _id("msg", stamp)
        info = {**without(info, ["summary"]), "id": id, "sessionID": session, "time": {"created": stamp >> 12}}
        if info["role"] == "user":
            parent = id
        else:
            info |= {**_UNBILLED, "parentID": parent, "time": {"created": stamp >> 12, "completed": stamp >> 12}}
        place = {"sessionID": session, "messageID": id}
        return {"info": info, "parts": [{**part, "id": _id("prt", next(clock)), **place} for part in parts]}

    yield copied(prompt["info"], [{"type": "compaction", "auto": False}])
    summary = copied(without(reply["info"], ["error"]), [{"type": "text", "text": _BRIDGE}])
    yield {**summary, "info": {**summary["info"], "summary": True, "finish": "stop"}}
    for message in messages:
        if parts := [part for part in message["parts"] if part["type"] not in _BOOKKEEPING]:
            yield copied(message["info"], parts)


def _id(kind: str, stamp: int) -> str:
    """OpenCode's ids open with the last six bytes of the milliseconds, shifted to make room for a counter."""
    return f"{kind}_{stamp & (1 << 48) - 1:012x}{secrets.token_hex(7)}"


def _run(arguments: Sequence[str], project: str | None, output: Path) -> None:
    """An import gives the session to the project that it runs in, so it runs in the session's own."""
    program = shutil.which("opencode")
    if not (program and project and Path(project).is_dir()):
        raise BetterCompactError(
            f"To compact it takes `opencode` on the PATH, and the folder {project}. Restore those."
        )
    try:
        with output.open("wb") as file:
            quiet = subprocess.DEVNULL
            subprocess.run(
                [program, *arguments],
                cwd=project,
                stdin=quiet,
                stdout=file,
                stderr=quiet,
                timeout=_ANSWER_SECONDS,
                check=True,
            )
    except subprocess.SubprocessError:
        raise BetterCompactError(f"`opencode {arguments[0]}` failed. Check that OpenCode starts.") from None
