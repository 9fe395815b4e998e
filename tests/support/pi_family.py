"""pi and Oh My Pi with Better Compact installed, and a way to drive either over RPC."""

import json
import subprocess
import threading
import time

from support.model_server import Reply, ToolCall, in_order
from support.sandbox import wait_until
from support.side_model import shaped

TASK = "Read every part, and never rename `parse_row`.\n  Keep this second line as it is."
RECALL = "better_compact_recall"
NOTICE = "[Archive record from Better Compact"

# Moves the host's clock by the seconds in a file, and shortens only our idle timer. Nothing in the product is told.
_CLOCK = """
import { readFileSync } from "node:fs";
if (!globalThis.clockIsMoved) {
  globalThis.clockIsMoved = true;
  const [Real, later] = [Date, setTimeout];
  const now = () => Real.now() + 1000 * Number(readFileSync(%s, "utf8"));
  globalThis.Date = new Proxy(Real, {
    construct: (_, args) => (args.length ? new Real(...args) : new Real(now())),
    get: (_, key) => (key === "now" ? now : Real[key]),
  });
  globalThis.setTimeout = Object.assign((run, delay, ...rest) => {
    if (!String(run).includes("this.check()")) return later(run, delay, ...rest);
    return later(() => (process.getBuiltinModule("fs").appendFileSync(%s, "."), run()), 100);
  }, later);
}
export default () => {};
"""


def install(host, **settings):
    host.sandbox.ours("install", host.program)
    if settings:
        host.sandbox.write(host.config_dir / "better-compact.json", settings)
    return host


def add_extension(host, name, source):
    return host.sandbox.write(host.config_dir / "extensions" / f"{name}.js", source)


def entries(host, kind=None):
    lines = host.session_files()[-1].read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if kind in (None, entry["type"])]


def plans(host):
    return list(host.sandbox.state.glob("plans/*"))


def is_pruned(request):
    return NOTICE in request.text


def worked(host, tokens=45_000, *flags):
    """A finished session of about this size. The server then just says "Done."."""
    task = host.long_task(tokens, step_tokens=6_000)
    host.prompt(TASK, *flags)
    host.server.script = in_order()
    return task


def working(host, tokens=45_000):
    """The same over RPC, with the host left open."""
    rpc = Rpc(host)
    host.long_task(tokens, step_tokens=6_000)
    rpc.prompt(TASK)
    host.server.script = in_order()
    return rpc


def reopened(host):
    """The terminal UI on the session of `worked`. Oh My Pi ignores Enter until it has shown the history."""
    terminal = host.terminal("-c")
    terminal.wait_for("Done.")
    return terminal


def then_recall(task, query):
    """The task, then a search for `query`, then the ref of its first hit."""
    asked = []

    def script(request):
        if not request.is_agent:
            return Reply(shaped(decisions=["Read the parts in order."]))
        answer = Reply("Done.") if asked else task(request)
        if answer.calls or len(asked) == 2:
            return answer
        ref = request.results[-1].text.split()[0]
        asked.append(ToolCall(RECALL, {"ref": ref} if asked else {"query": query}))
        return Reply(calls=asked[-1:])

    return script


class Clock:
    def __init__(self, host):
        self._host, self._offset = host, 0
        self._file, self._ticks = (host.sandbox.write(host.sandbox.root / name, "0") for name in ("clock", "ticks"))
        add_extension(host, "a-clock", _CLOCK % (json.dumps(str(self._file)), json.dumps(str(self._ticks))))

    def advance(self, seconds):
        self._offset += seconds
        self._host.sandbox.write(self._file.with_suffix(".new"), str(self._offset)).replace(self._file)

    def set(self, moment):
        self.advance(round(moment - time.time() - self._offset))

    def wait_for_checks(self):
        """Until the idle timer has fired a few more times, which it does only while it has decided to wait."""
        seen = self._ticks.stat().st_size
        wait_until(lambda: self._ticks.stat().st_size >= seen + 3, describe=lambda: "The idle timer has stopped.")


class Rpc:
    def __init__(self, host, *flags, env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = host.sandbox.start(host.executable, "--mode", "rpc", *flags, env=env, text=True, **pipes)
        self._host, self.events, self.noise, self._ids = host, [], [], 0
        self._end = "agent_settled" if host.program == "pi" else "agent_end"
        threading.Thread(target=self._read, daemon=True).start()
        self.request("get_state")

    def request(self, type, **fields):
        self._ids += 1
        id = str(self._ids)
        self.process.stdin.write(json.dumps({"id": id, "type": type, **fields}) + "\n")
        self.process.stdin.flush()
        (response, *_) = self.wait(lambda: [each for each in self.of("response") if each.get("id") == id])
        assert response["success"], response
        return response.get("data")

    def prompt(self, message, **fields):
        ended = len(self.of(self._end))
        self.request("prompt", message=message, **fields)
        self.wait(lambda: len(self.of(self._end)) > ended)

    def start_over(self, **settings):
        """A new session with these settings of ours, which spares a start of the program."""
        assert self.of("extension_error") == []
        self._host.sandbox.write(self._host.config_dir / "better-compact.json", settings)
        self.request("new_session")
        self.events.clear()
        self._host.server.requests.clear()
        self._host.server.script = in_order()

    def reopen(self):
        """Leaves the session and reads it from its file again."""
        file = self.request("get_state")["sessionFile"]
        self.request("new_session")
        self.request("switch_session", sessionPath=file)

    def command(self, line):
        """What the command told the person."""
        seen = len(self.notices)
        self.request("prompt", message=line)
        return self.wait(lambda: self.notices[seen:])[-1]

    def of(self, type):
        return [event for event in list(self.events) if event.get("type") == type]

    def ui(self, method):
        return [event for event in self.of("extension_ui_request") if event["method"] == method]

    @property
    def notices(self):
        return [event["message"] for event in self.ui("notify")]

    @property
    def status(self):
        shown = [event.get("statusText") for event in self.ui("setStatus") if event["statusKey"] == "better-compact"]
        return shown[-1] if shown else None

    def wait(self, condition):
        return wait_until(condition, 90, lambda: f"{self.noise[-5:]} {self.notices} {self.events[-3:]}"[:3000])

    def close(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0

    def _read(self):
        for line in self.process.stdout:
            try:
                self.events.append(json.loads(line))
            except ValueError:
                self.noise.append(line)
