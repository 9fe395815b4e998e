"""Driving the real Claude Code with the plugin."""

import base64
import json
import re
import subprocess
import threading

from better_compact.core.markup import NOTICE_OPENING
from better_compact.core.refs import REF
from better_compact.hosts.claude_code import record
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore
from support.model_server import Reply, ToolCall, in_order
from support.sandbox import NO_HOSTS, wait_until
from support.warm_hook import use_warm_hook

PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}
STUB = "[archived"
PRUNED = "and archived the rest"
LIGHT, ONLY_WHEN_ASKED = {"preset": "light"}, {"automatic": False}
PATIENCE = 120
STREAMING = ("-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose")


class Running:
    """One process that takes message after message, as under an editor."""

    def __init__(self, host, *flags):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server, self._process = host.server, host.sandbox.start(host.executable, *STREAMING, *flags, **pipes)
        self.told = self.mode = ""

    def say(self, words):
        """Returns the latest request, once the turn or the command has ended well."""
        self._process.stdin.write(message(text(words)))
        self._process.stdin.flush()
        events = self._events()
        while True:
            event = next(events)
            self.told += f"{event['result']}\n" if event["type"] == "result" and words.startswith("/") else ""
            assert not event.get("is_error"), event
            # A resumed session can begin with an empty result of its own.
            if event["type"] == "result" and (event["result"] or words.startswith("/")):
                return next(reversed(self._server.agent_requests), None)

    def hear(self, words):
        """Waits for the end of a compaction that a command has queued, and for the plugin's line about it."""
        next(event for event in self._events() if event["type"] == "result")
        return self.wait_for(words)

    def wait_for(self, words):
        while words not in self.told:
            next(self._events())
        return self.told

    def _events(self):
        while True:
            watchdog = threading.Timer(PATIENCE, self._process.kill)
            watchdog.start()
            line = self._process.stdout.readline()
            watchdog.cancel()
            assert line, f"Claude Code has exited, or fell silent. It had told: {self.told}"
            event = json.loads(line)
            self.told += f"{event['text']}\n" if event.get("subtype") == "ui_log" else ""
            self.mode = event.get("permissionMode", self.mode)
            yield event

    def set_mode(self, mode):
        request = {"subtype": "set_permission_mode", "mode": mode}
        self._process.stdin.write(
            json.dumps({"type": "control_request", "request_id": mode, "request": request}) + "\n"
        )
        self._process.stdin.flush()

    def close(self):
        self._process.communicate(timeout=60)


def message(*content):
    return json.dumps({"type": "user", "message": {"role": "user", "content": list(content)}}) + "\n"


def text(words):
    return {"type": "text", "text": words}


def install(host, ours=None, *, recall=False, warm=True, **options):
    """`ours` are Better Compact's settings. The server for `recall` takes three times as long to start as the host.

    Without `warm`, the plugin stays just as it is installed, and each of its calls starts Python.
    """
    host.starts_our_mcp_server = recall
    host.configure(**options)
    if ours:
        use_settings(host, **ours)
    host.sandbox.ours("install", "claude-code", env=NO_HOSTS)
    if warm:
        use_warm_hook(host.sandbox, host.config_dir / "skills/better-compact")
    return host


def side_plugin(sandbox, source):
    """The flags that load a second plugin, which stands in for time or for the host's world."""
    folder = sandbox.root / "side"
    sandbox.write(folder / ".claude-plugin/plugin.json", {"name": "side"})
    sandbox.write(folder / "hooks/hooks.json", {"modules": ["./index.mjs"]})
    sandbox.write(folder / "hooks/index.mjs", source)
    return "--plugin-dir", folder


def use_settings(host, **settings):
    host.sandbox.write(host.sandbox.state / "settings.json", {"claudeCode": settings})


def work(host, tokens, prompt="Read all the parts.", *flags, **options):
    """One headless turn that grows the history to `tokens`."""
    task = host.long_task(tokens, step_tokens=6_000)
    host.prompt(prompt, *flags, **options)
    return task


def next_request(host, prompt="What now?", *flags):
    """What the newest session sends when it is resumed."""
    host.server.script = in_order()
    host.prompt(prompt, *flags, resume=True)
    return host.server.agent_requests[-1]


def _may_hold_a_record(request):
    """In auto permission mode it is the result of a call."""
    return [*request.user_texts, *(each.text for each in request.results if record.read(each.text) is not None)]


def notices(request):
    return re.findall(rf"{re.escape(NOTICE_OPENING)}.*", "\n".join(_may_hold_a_record(request)))


def is_pruned(request):
    return len(notices(request)) == 1 and bool(refs_in(request))


def refs_in(request):
    """Those of stubs and records, and not the notice's own."""
    return [ref for line in request.text.splitlines() if NOTICE_OPENING not in line for ref in REF.findall(line)]


def archived(request, home):
    """By ref, all that is any number of recalls away from the request."""
    archive, found, waiting = FolderStore(home).archive, {}, REF.findall(request.text)
    for ref in waiting:
        if ref not in found and len(ref) > 20:
            found[ref] = archive.text(ref, EVERYWHERE)
            waiting += REF.findall(found[ref])
    return found


def ref_of_fact(request, home, fact):
    return next(ref for ref, text in archived(request, home).items() if fact in text)


def quoted(request, label):
    """What the record in the request gives as the user's, the assistant's and so on."""
    pieces = [piece for text in _may_hold_a_record(request) for piece in record.read(text) or ()]
    return [piece.text for piece in pieces if piece.label == label]


def asides(server):
    """Requests for a summary, the host's own and ours. A title is neither."""
    return [request for request in server.requests if request.is_summary or "Files and symbols" in request.text]


def boundaries(path):
    return [entry for entry in map(json.loads, path.read_bytes().splitlines()) if "compactMetadata" in entry]


def leave_for_ages(path):
    path.write_text(re.sub(r'"timestamp":"\d{4}', '"timestamp":"2025', path.read_text()))


def picture(host):
    path = host.sandbox.project / "dot.png"
    path.write_bytes(base64.b64decode(PICTURE))
    return path


def then(host, first, tokens):
    """These replies, and after them a long task."""
    task, waiting = host.long_task(tokens, step_tokens=6_000), list(first)
    host.server.script = lambda request: waiting.pop(0) if waiting and request.is_agent else task(request)
    return task


def delegating(host, first, kind, tokens):
    """These replies, and then a subagent with a long task."""
    task = host.long_task(tokens, step_tokens=6_000)
    agent = calling("Agent", description="Read", prompt="Subtask.", subagent_type=kind, run_in_background=False)
    main = in_order(*first, agent)
    host.server.script = lambda request: (task if is_subagents(request) else main)(request)
    return task


def is_subagents(request):
    return any("Subtask." in each for each in request.user_texts)


def shell(command):
    return ToolCall("Bash", {"command": command})


def calling(name, **arguments):
    return Reply(calls=[ToolCall(name, arguments)])


def writing(path, content):
    return calling("Write", file_path=str(path), content=content)


def rewind_list(terminal, command="/rewind"):
    """Each entry of /rewind, with what it says of the code."""
    terminal.submit(command)

    def entries():
        listed = terminal.capture().rpartition("the point before…")[2].rpartition("(current)")[0]
        lines = [line for line in (each.strip(" ❯") for each in listed.splitlines()) if line]
        # What it says of the code is drawn a moment later.
        is_whole = len(lines) % 2 == 0 and all(re.search(r"No code|\+\d|-\d", line) for line in lines[1::2])
        return list(zip(lines[::2], lines[1::2], strict=True)) if is_whole else []

    return wait_until(entries, 60, terminal.capture)


def leave(terminal):
    terminal.press("Escape")
    wait_until(lambda: "the point before…" not in terminal.capture())
    terminal.submit("/exit")
    wait_until(lambda: terminal.has_exited, 60, terminal.capture)
