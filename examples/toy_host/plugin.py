"""Turns Toy's one event into a `HostState`, and shows what comes back. `Session` decides everything."""

import sys
import time
from pathlib import Path

from better_compact.core.host_state import TOOL_RECALL_HINT, HostState
from better_compact.core.tokens import overhead_tokens
from better_compact.engine import recall
from better_compact.engine.session import Session
from better_compact.formats import apply_patches
from better_compact.formats.detection import format_named
from better_compact.settings import SettingsSource
from better_compact.store.folder import FolderStore


def register(toy) -> None:
    store, settings = FolderStore(), SettingsSource()
    session = Session(store, toy.session, format_named("openai-chat"), workspace=Path.cwd())

    def before_request(history: list[dict]) -> list[dict]:
        host = HostState(
            window=toy.window,
            model=toy.model,
            now=time.time(),
            overhead=overhead_tokens([definition for definition, _ in toy.tools]),
            usage=toy.usage,
            recall_hint=TOOL_RECALL_HINT,
        )
        loaded = settings.load()
        session.configure(loaded.settings.options, loaded)
        session.conversation.update(history)
        # Whatever fails, the request goes out, under the last valid plan.
        outcome = session.prepare(host)
        for warning in filter(None, (*outcome.report.warnings, outcome.error)):
            print(warning, file=sys.stderr)
        return apply_patches(history, outcome.patches)

    tool = {"name": recall.TOOL_NAME, "description": recall.TOOL_DESCRIPTION, "parameters": recall.TOOL_PARAMETERS}
    toy.tools.append((tool, lambda arguments: recall.answer_tool_call(store, arguments, session=session.id)[0]))
    toy.before_request = before_request
