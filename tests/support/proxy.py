"""The real `better-compact proxy` in a sandbox, and conversations to send through it."""

import json
import re
import tempfile
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

from better_compact import Compactor
from better_compact.proxy import server as proxy_server
from support.model_server import Reply, ToolCall
from support.model_server.client import post
from support.sandbox import invoke, wait_until
from support.steps import chores

TOOLS = {
    "anthropic": [{"name": "Bash", "description": "Run a command", "input_schema": {"type": "object"}}],
    "openai-chat": [{"type": "function", "function": {"name": "Bash", "parameters": {"type": "object"}}}],
    "openai-responses": [{"type": "function", "name": "Bash", "parameters": {"type": "object"}}],
}


def reachable_from(text, home):
    """`text`, and all that is behind the refs that can be followed from it."""
    texts, seen, recall = [text], set(), Compactor(home=home).recall
    for each in texts:
        fresh = set(re.findall(r"bc:\d{18}", each)) - seen
        seen |= fresh
        texts += map(recall, fresh)
    return "\n".join(texts)


def ask(proxy, method, target, body=None, headers=None):
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=60)) as connection:
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        return response, response.read()


class RunningProxy:
    def __init__(self, sandbox, upstream, *flags, env=None):
        self._sandbox, self._upstream, self._flags, self._env = sandbox, upstream, flags, env
        self._start(0)

    @property
    def output(self):
        return self._log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def restart(self):
        """After a kill, on the same port."""
        self.process.kill()
        self.process.wait()
        self._start(self.port)

    def _start(self, port):
        self._log = Path(tempfile.mkdtemp(dir=self._sandbox.root)) / "proxy.log"
        command = ["better-compact", "proxy", "--upstream", self._upstream, "--port", port, *self._flags]
        with self._log.open("wb") as log:
            self.process = self._sandbox.start(*map(str, command), stdout=log, stderr=log, env=self._env)
        found = wait_until(lambda: re.search(r"Listening on (\S+:(\d+)) ", self.output), 90, lambda: self.output)
        self.url, self.port = found[1], int(found[2])


class ThreadedProxy:
    """The same command on a thread of this process, which saves a second of imports."""

    def __init__(self, upstream, *flags):
        self._arguments = ["proxy", "--upstream", upstream, *flags]
        self._start(0)

    @property
    def output(self):
        return "".join(f"{line}\n" for line in self._lines)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self._open.close()

    def restart(self):
        self.stop()
        self._start(self.port)

    def _start(self, port):
        with mock.patch.object(proxy_server, "serve") as serve:
            assert invoke(*self._arguments, "--port", port).exit_code == 0
        url, port, options, _, timeout = serve.call_args.args
        self._lines, self._open = [], ExitStack()
        listening = proxy_server.listening(url, port, options, self._lines.append, timeout)
        self.port, _, self._server, run = self._open.enter_context(listening)
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)


class Talk:
    """A client that keeps its whole raw history, and sends it each time."""

    def __init__(self, dialect, prompt="Run every job.", *, seed=0, **fields):
        self.dialect = dialect()
        self.history = [*self.dialect.opening(), *self.dialect.prompt(prompt)]
        self.fields = {"model": self.dialect.model, "tools": TOOLS[self.dialect.format], **fields}
        self.outputs = []
        self.seed = seed

    def work(self, steps, lines=60):
        """Add steps of about 14 tokens a line."""
        for step in chores(steps, lines=lines, start=self.seed * 1_000 + len(self.outputs)):
            (call,), call_id = step.calls, f"call_{len(self.outputs)}"
            reply = Reply(calls=[ToolCall(call.name, call.arguments, call_id)])
            self.history += self.dialect.reply(self.dialect.request([]), reply)
            self.history += self.dialect.results([(call_id, call)])
            self.outputs.append(call.output)
        return self

    def send(self, proxy, **options):
        return post(proxy.url, self.dialect.format, self.history, **(self.fields | options))

    def body(self, **fields):
        return json.dumps({self.dialect.history_key: self.history, **self.fields, **fields}).encode()
