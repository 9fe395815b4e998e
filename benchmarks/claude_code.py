"""The real Claude Code: the bill of a long turn, and what it sends of recorded sessions once they have been cut."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import Measurement, Skipped
from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from better_compact.formats.model_table import list_prices
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore

STEPS, WINDOW, PROMPT = 90, 1_000_000, "Read all the parts."
MOST_OF_THE_BILL, MOST_FOR_NOTES = 0.7, 0.03
MOST_LEFT = {(): 0.4, ("--aggressive",): 1 / 3}
_LARGE_BYTES, _LARGE_TOKENS = 1_000_000, 100_000
_SECONDS = 1_200


def measure() -> list[Measurement]:
    return [*bills(), *closed_sessions(), *open_sessions()]


def bills() -> list[Measurement]:
    """At list prices, output included, on the default model and with default settings."""
    (bare, _), (unnoted, _), (noted, detail) = (_long_turn(ours) for ours in (None, {"handover": False}, {}))
    return [
        Measurement(
            f"{STEPS} steps", noted / bare, MOST_OF_THE_BILL, "of the bare bill", f"{detail}, bare ${bare:.2f}"
        ),
        Measurement("what notes add", (noted - unnoted) / bare, MOST_FOR_NOTES, "of the bare bill"),
    ]


def closed_sessions() -> list[Measurement]:
    """Each is compacted and resumed twice over. The figures are of the large ones."""
    sent = Counter[object]()
    with _host(model="claude-opus-4-6[1m]") as host:
        for path in _adopted(host):
            original = path.read_bytes()
            before = _message_tokens(_resumed(host, path, "Go on")) if len(original) > _LARGE_BYTES else 0
            tokens: dict[object, int] = {"before": before}
            for flags in MOST_LEFT:
                path.write_bytes(original)
                shutil.rmtree(host.sandbox.state, ignore_errors=True)
                tokens[flags] = _compacted_and_resumed(host, path, flags, "First follow-up")
                _compacted_and_resumed(host, path, flags, "Second follow-up")
            sent.update(tokens if before > _LARGE_TOKENS else {})
    return [
        Measurement(" ".join(["better-compact claude", *flags]), sent[flags] / sent["before"], most, "of the messages")
        for flags, most in MOST_LEFT.items()
    ]


def open_sessions() -> list[Measurement]:
    """Every fourth is cut by the plugin. It must lose nothing, and resume as it stood."""
    sent = Counter[str]()
    with _host(model="claude-opus-4-6[1m]") as host:
        from support.claude_plugin import Running, install, next_request
        from support.closed import contents, items, typed

        install(host, {"automatic": False}, window=WINDOW, model="claude-opus-4-6[1m]")
        for path in _adopted(host, every=4):
            prompts, calls = typed(path), [item for item in items(path) if item.kind is Kind.CALL]
            running = Running(host, "--resume", path.stem)
            before = running.say("One.")
            running.say("/compact")
            after = running.say("Two.")
            running.close()
            # The host words some tools differently in print mode.
            live, resumed = (
                [each.identity for each in request.blocks if each.kind != "tool"]
                for request in (after, next_request(host))
            )
            assert resumed[: len(live)] == live and all(prompt.strip() in after.text for prompt in prompts), path
            in_view, archive = set(contents(path)), FolderStore(host.sandbox.state).archive
            assert all(call.content in in_view or archive.text(call.ref, EVERYWHERE) == call.content for call in calls)
            sent.update(before=_message_tokens(before), after=_message_tokens(after))
    return [Measurement("/compact", sent["after"] / sent["before"], MOST_LEFT[()], "of the messages")]


@contextmanager
def _host(**options: Any) -> Iterator[Any]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from support.hosts import ClaudeCode
    from support.model_server import FULL_NOTE, ModelServer, Reply
    from support.sandbox import HOSTS_BIN, Sandbox

    if not (HOSTS_BIN / ClaudeCode.program).exists():
        raise Skipped("Claude Code is not installed: run `make hosts`")
    with ModelServer() as server, Sandbox() as sandbox:
        server.note = Reply(FULL_NOTE)
        yield ClaudeCode(sandbox, server).configure(window=WINDOW, **options)


def _long_turn(settings: dict[str, Any] | None) -> tuple[float, str]:
    """With no `settings`, the plugin is not installed."""
    with _host() as host:
        from support.claude_plugin import archived, boundaries, install, quoted
        from support.model_server import Reply, prefix_changes

        server = host.server
        server.anthropic.binds_thinking = True
        if settings is not None:
            install(host, settings, recall=True, window=WINDOW)
        del host.sandbox.env["ANTHROPIC_MODEL"], host.sandbox.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"]
        task = host.long_task(10**7)
        server.script = lambda asked: Reply("Done.") if asked.is_agent and len(task.calls) == STEPS else task(asked)
        host.prompt(PROMPT, timeout=_SECONDS)
        cuts, last = len(boundaries(host.session_files()[-1])), server.agent_requests[-1]
        if settings is not None:
            assert len(prefix_changes(server.agent_requests)) == cuts and quoted(last, "user") == [PROMPT]
            assert len(server.note_requests) == (cuts if settings.get("handover", True) else 0)
            assert not server.summary_requests and not server.refusals
            reachable = "\n".join([last.text, *archived(last, host.sandbox.state).values()])
            assert all(fact in reachable for fact in task.facts)
        return sum(_price(request) for request in server.requests if request.usage), f"{cuts} cuts"


def _price(request: Any) -> float:
    usage, prices = request.usage, list_prices(request.body["model"], 300)
    assert prices
    price, fresh = prices.at(request.tokens), usage.input - usage.cache_read - usage.cache_write
    cached = usage.cache_read * price.read + usage.cache_write * price.write
    return float(fresh * price.input + cached + usage.output * price.output)


def _adopted(host: Any, every: int = 1) -> Iterator[Path]:
    """Recorded sessions, each in turn as the host's only one."""
    from support import corpus
    from support.closed import project_folder

    if not corpus.CORPUS.is_dir():
        raise Skipped("there is no corpus in ../shared/corpus")
    folder = project_folder(host.config_dir, host.sandbox.project)
    folder.mkdir(parents=True)
    for name in corpus.names("claude-code/*")[::every]:
        path = corpus.unpack(name, host.sandbox.root)
        yield (path := path.rename(folder / f"{read_session(path).session}.jsonl"))
        assert not host.server.refusals and not host.server.summary_requests, name
        host.server.requests.clear()
        path.unlink()


def _resumed(host: Any, path: Path, prompt: str) -> Any:
    earlier = len(host.server.agent_requests)
    host.run("-p", prompt, "--resume", path.stem)
    return host.server.agent_requests[earlier]


def _compacted_and_resumed(host: Any, path: Path, flags: tuple[str, ...], prompt: str) -> int:
    """The host must send what we read in the file."""
    from support.closed import items, typed

    prompts = typed(path)
    host.sandbox.ours("claude", path.stem, *flags)
    read, request = items(path), _resumed(host, path, prompt)
    assert [call.raw["id"] for call in request.calls] == [item.part.call_id for item in read if item.result], path
    ours = (item.body.text for item in read if item.kind is Kind.RECORD or "bc:" in item.body.text)
    sent = request.text
    assert all(text.strip() in sent for text in (*prompts, *ours)), path
    return _message_tokens(request)


def _message_tokens(request: Any) -> int:
    system = sum("x-anthropic-billing" not in part["text"] for part in request.body["system"])
    return sum(block.tokens for block in request.blocks[len(request.body["tools"]) + system :])
