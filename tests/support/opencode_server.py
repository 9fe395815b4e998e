"""One server of either version of OpenCode, for tests of several turns. Each start of OpenCode takes seconds."""

import re

import httpx2

from support.closed import output_of
from support.hosts import OpenCode2
from support.model_server import NOTE, Reply, in_order
from support.sandbox import wait_until


def serve(opencode):
    return (Served2 if isinstance(opencode, OpenCode2) else Served1)(opencode)


class _Served:
    def __init__(self, opencode, path="", env=None, auth=None):
        self.host, self.server, self.sandbox = opencode, opencode.server, opencode.sandbox
        self._output = self.sandbox.root / "serve.log"
        with self._output.open("wb") as output:
            command = opencode.executable, "serve", "--hostname", "127.0.0.1", "--port", "0", "--print-logs"
            self.process = self.sandbox.start(*command, stdout=output, stderr=output, env=env)
        address = r"listening on (http://127\.0\.0\.1:\d+)\s"
        url = wait_until(lambda: re.search(address, self._output.read_text()), 120, self._output.read_text)
        self.http = httpx2.Client(base_url=url[1] + path, auth=auth, timeout=240, trust_env=False)

    def get(self, path):
        return self._content(self.http.get(path))

    def post(self, path, **body):
        return self._content(self.http.post(path, json=body))

    def new_session(self, **body):
        return self.post("/session", **{"title": "A test", **body})["id"]

    def children(self):
        return [each for each in self.get("/session") if each.get("parentID")]

    def fork(self, session):
        return self.post(f"/session/{session}/fork")["id"]

    def worked(self, name, session=None, **options):
        """A turn that leaves some 12,000 tokens of output, in the middle of which stands `NAME 0 line 150`."""
        session, shell = session or self.new_session(), self.host.tools.shell
        for n in range(3):
            self.sandbox.write(self.sandbox.project / f"{name}{n}.log", output_of(f"{name} {n}", 300))
        calls = [shell(f"grep line {name}{n}.log") for n in range(3)]
        self.server.script = in_order(Reply("Looking.", calls, "Where to start?"))
        self.say(session, "Look at the logs.", **options)
        return session

    def sent_next(self, session, **options):
        self.server.script = in_order()
        self.say(session, "Go on.", **options)
        return self.server.agent_requests[-1]

    def play(self, scenarios, subtests):
        """Each starts from the default settings, and fails by itself."""
        for scenario in scenarios:
            self.host.use_settings()
            self.server.script, self.server.note = in_order(), Reply(NOTE)
            with subtests.test(scenario.__name__):
                scenario(self)

    def kill(self):
        self.http.close()
        self.process.kill()
        self.process.wait()

    def _content(self, response):
        assert response.is_success, response.text
        return response.json() if response.content else None


class Served1(_Served):
    version, shell_name = 1, "bash"

    @property
    def log(self):
        return self._output.read_text(errors="replace")

    def say(self, session, text, *, wait=True, model=None, **body):
        body |= {"model": {"providerID": model[0], "modelID": model[1]}} if model else {}
        route = "message" if wait else "prompt_async"
        self.post(f"/session/{session}/{route}", parts=[{"type": "text", "text": text}], **body)

    def wait(self, session):
        wait_until(lambda: session not in self.get("/session/status"), 120)

    def interrupt(self, session):
        self.post(f"/session/{session}/abort")

    def messages(self, session):
        return self.get(f"/session/{session}/message")

    def command(self, session, words=""):
        """What /better-compact showed in the session, if anything."""
        before = len(self.messages(session))
        self.http.post(f"/session/{session}/command", json={"command": "better-compact", "arguments": words})
        added = self.messages(session)[before:]
        return "".join(part["text"] for message in added for part in message["parts"] if part.get("ignored"))


class Served2(_Served):
    version, shell_name = 2, "shell"

    def __init__(self, opencode):
        super().__init__(opencode, "/api", {"OPENCODE_PASSWORD": "dummy"}, ("opencode", "dummy"))

    @property
    def log(self):
        ours = self.sandbox.home / ".local/share/opencode/log/better-compact.log"
        return ours.read_text() if ours.exists() else ""

    def say(self, session, text, *, wait=True, model=None, agent=None, **body):
        if model:
            self.post(f"/session/{session}/model", model={"providerID": model[0], "id": model[1]})
        if agent:
            self.post(f"/session/{session}/agent", agent=agent)
        self.post(f"/session/{session}/prompt", text=text, **body)
        if wait:
            self.wait(session)

    def run(self, session, route, **body):
        self.post(f"/session/{session}/{route}", **body)
        self.wait(session)

    def wait(self, session):
        self.post(f"/experimental/session/{session}/wait")

    def interrupt(self, session):
        self.post(f"/session/{session}/interrupt")

    def messages(self, session):
        return self.export(session)["messages"]

    def command(self, session, words=""):
        """With no terminal UI to show it, the answer comes as an error."""
        body = {"name": "better-compact", "text": words}
        return self.http.post(f"/session/{session}/command", json=body).json()["message"]

    def export(self, session):
        return self.get(f"/experimental/session/{session}/export")

    def _content(self, response):
        return (super()._content(response) or {}).get("data")
