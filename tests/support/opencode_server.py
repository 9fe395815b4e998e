"""One `opencode serve`, for tests of several turns. Each start of OpenCode takes seconds."""

import re
import signal

import httpx2

from support.sandbox import wait_until


class Served:
    def __init__(self, opencode):
        log = opencode.sandbox.root / "serve.log"
        with log.open("wb") as output:
            command = opencode.executable, "serve", "--hostname", "127.0.0.1", "--port", "0", "--print-logs"
            self.process = opencode.sandbox.start(*command, stdout=output, stderr=output)
        self._log = log
        url = wait_until(
            lambda: re.search(r"listening on (http://127\.0\.0\.1:\d+)\n", self.log), 120, lambda: self.log
        )
        self.http = httpx2.Client(base_url=url[1], timeout=240, trust_env=False)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        response = self.http.post(path, json=body).raise_for_status()
        return response.json() if response.content else None

    def new_session(self, **body):
        return self.post("/session", **{"title": "A test", **body})["id"]

    def say(self, session, text, *, wait=True, **body):
        """The last reply's message."""
        route = "message" if wait else "prompt_async"
        return self.post(f"/session/{session}/{route}", parts=[{"type": "text", "text": text}], **body)

    def messages(self, session):
        return self.get(f"/session/{session}/message")

    def command(self, session, words=""):
        """What /better-compact showed in the session, if anything."""
        before = len(self.messages(session))
        self.http.post(f"/session/{session}/command", json={"command": "better-compact", "arguments": words})
        added = self.messages(session)[before:]
        return "".join(part["text"] for message in added for part in message["parts"] if part.get("ignored"))

    def kill(self):
        self.http.close()
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
