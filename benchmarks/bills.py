"""What a long task in a large window costs on each real host, with default settings, over the bare host's bill."""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, Skipped

STEPS, WINDOW, PROMPT = 100, 1_000_000, "Read-every-part."
PROGRAMS = ("pi", "omp", "opencode", "hermes", "codex")
MOST_OF_THE_BILL, MOST_FOR_NOTES = 0.7, 0.03
_SECONDS = 1_200


def measure() -> list[Measurement]:
    return [figure for program in PROGRAMS for figure in bills(program)]


def bills(program: str) -> list[Measurement]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from support.hosts import Codex, Omp, OpenCode, Pi
    from support.hosts.hermes import Hermes
    from support.model_server import FULL_NOTE, ModelServer, Reply
    from support.sandbox import HOSTS_BIN, Sandbox

    if not (HOSTS_BIN / program).exists():
        raise Skipped(f"{program} is not installed: run `make hosts`")
    kind = next(each for each in (Pi, Omp, OpenCode, Hermes, Codex) if each.program == program)
    with Sandbox() as sandbox, ModelServer() as server:
        # Oh My Pi breaks off a reply that repeats itself, so the words' letters are shuffled.
        chance = random.Random(0)
        note = " ".join("".join(chance.sample(word, len(word))) for word in FULL_NOTE.split())
        server.note = Reply(note)
        host = kind(sandbox, server).configure(window=WINDOW)
        if kind is Codex:
            _allow_the_window(host)
        flags = ("--max-turns", str(2 * STEPS)) if kind is Hermes else ()
        bare = _bill(host, lambda: host.prompt(PROMPT, *flags, timeout=_SECONDS))
        if kind is not Codex:
            sandbox.ours("install", program)

        def run() -> object:
            if kind is Codex:
                return sandbox.run("better-compact", "codex", "--run", "exec", PROMPT, timeout=_SECONDS)
            return host.prompt(PROMPT, *flags, timeout=_SECONDS)

        noted, notes = _bill(host, run) / bare, len(server.note_requests)
        assert note in server.agent_requests[-1].text, "The note was not taken."
        sandbox.write(sandbox.state / "settings.json", {"handover": False})
        unnoted = _bill(host, run) / bare
        assert notes == len(server.note_requests) > 0, "Notes were asked for in neither run, or in both."
    return [
        Measurement(f"{program}, {STEPS} steps", noted, MOST_OF_THE_BILL, "of the bare bill", f"{notes} notes"),
        Measurement(
            f"{program}, its notes", noted - unnoted, MOST_FOR_NOTES, "of the bare bill", f"{unnoted:.3f} without"
        ),
    ]


def _bill(host: Any, run: Callable[[], object]) -> float:
    from support.bills import billed
    from support.model_server import Reply

    server, task, start = host.server, host.long_task(10**9), len(host.server.requests)
    server.script = lambda request: Reply("Done.") if request.is_agent and len(task.calls) == STEPS else task(request)
    bill: float = billed(server, run)
    assert (len(task.calls), task.raw_tokens // 100_000) == (STEPS, 4), "The task did not run to its end."
    assert not server.refusals and not any(request.is_summary for request in server.requests[start:])
    return bill


def _allow_the_window(codex: Any) -> None:
    """Codex cuts a window down to the largest that its catalog allows the model."""
    catalog = json.loads(codex.run("debug", "models", "--bundled").stdout)
    catalog["models"] = [{**model, "max_context_window": WINDOW} for model in catalog["models"]]
    path = codex.sandbox.write(codex.config_dir / "catalog.json", catalog)
    codex.configure(window=WINDOW, settings=f"model_catalog_json = {json.dumps(str(path))}")
