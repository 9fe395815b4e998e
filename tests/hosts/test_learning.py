"""A gateway's name for a model tells nothing of its rules or its window. Its signatures and its refusals do."""

import base64
import io

import pytest

from better_compact.formats import apply_patches
from better_compact.formats.authorship import signer_of
from better_compact.hosts.bridge.child import Mirrors
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.opencode import child as opencode
from better_compact.hosts.opencode.format import FORMAT as OPENCODE
from better_compact.hosts.pi.child import PiService
from better_compact.hosts.pi.format import FORMAT as PI
from better_compact.store.folder import FolderStore
from support import opencode_messages, pi_messages
from support.steps import log

STALE = "messages: Invalid `signature` in `thinking` block. The block is bound to a different conversation prefix."


def signed_by(name):
    return base64.b64encode(b"\x08\x02" + b"2%c%s8\x01" % (len(name), name.encode()) + bytes(300)).decode()


class Pi:
    format, model = PI, {"provider": "fake", "id": "scripted", "contextWindow": 40_000}

    def __init__(self, folder):
        self.folder, self.sessions = str(folder), Mirrors(FolderStore(), self.format, Peer(io.BytesIO()))

    def prepare(self, request):
        return PiService(self.sessions).prepare(request)

    def history(self, signature):
        messages = [pi_messages.user("Go")]
        for n in range(12):
            thought = {"type": "thinking", "thinking": f"Thought {n}", "thinkingSignature": signature}
            messages += [pi_messages.assistant(thought, pi_messages.call(f"c{n}", command=f"./job {n}"))]
            messages += [pi_messages.result(f"c{n}", log(n, 250))]
        return messages

    def refused(self):
        return [pi_messages.assistant(stopReason="error", errorMessage=STALE), pi_messages.user("Again")]

    def sent(self, history, **more):
        delta = {"revision": 1, "length": len(history), "changed": {str(at): each for at, each in enumerate(history)}}
        places = {"session": "s", "project": self.folder, "agentDir": self.folder}
        patches = self.prepare(Request({**places, "now": 1, "model": self.model, "delta": delta, **more}))["patches"]
        return repr(apply_patches(history, {at: [m or history[at] for m in patch] for at, patch in patches.items()}))


class OpenCode(Pi):
    format, model = OPENCODE, {"provider": "fake", "id": "scripted", "limit": {"context": 40_000, "output": 4_000}}

    def prepare(self, request):
        return opencode.methods(self.sessions)["prepare"](request)

    def history(self, signature):
        made = opencode_messages
        thoughts = (made.reasoning(f"Thought {n}", anthropic={"signature": signature}) for n in range(12))
        calls = (made.tool("bash", log(n, 250), command=f"./job {n}") for n in range(12))
        return [made.user("Go"), *map(made.assistant, thoughts, calls)]

    def refused(self):
        error = {"name": "APIError", "data": {"message": STALE}}
        return [opencode_messages.assistant(error=error), opencode_messages.user("Again")]


@pytest.fixture(params=[Pi, OpenCode])
def host(request, tmp_path):
    return request.param(tmp_path)


@pytest.mark.parametrize(("signer", "thinking_stays"), [("claude-opus-5-5", False), ("claude-opus-4-7", True)])
def test_signature_tells_whether_the_model_binds_its_thinking(host, signer, thinking_stays):
    sent = host.sent(host.history(signed_by(signer)))

    assert "Archive record" in sent and ("Thought 11" in sent) == thinking_stays


def test_refusal_of_stale_thinking_is_not_repeated(host):
    history = host.history("opaque")
    assert "Thought 11" in host.sent(history)

    assert "Thought 11" not in host.sent([*history, *host.refused()])


def test_limit_that_a_refusal_names_is_kept(host):
    host.model = {**host.model, "contextWindow": 900_000, "limit": {"context": 900_000}}
    host.sent(history := host.history("opaque"), refusal="prompt is too long: 45000 tokens > 30000 maximum")
    host.sent(history)

    assert FolderStore().sessions.last_request("s").windows == (900_000, 30_000)


@pytest.mark.parametrize("signature", ["", "not base64!", "é" * 8, base64.b64encode(bytes(99)).decode()])
def test_other_signatures_name_nobody(signature):
    assert signer_of(signature) == "" and signer_of(signed_by("claude-fable-5")) == "claude-fable-5"
