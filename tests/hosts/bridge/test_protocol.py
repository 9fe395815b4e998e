"""The Python end, given lines that no sound shim would send."""

import io
import json
import signal
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from better_compact.hosts.bridge import protocol
from better_compact.hosts.bridge.child import Mirrors, common_methods
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import VERSION, encode
from better_compact.hosts.pi.child import PiService
from better_compact.hosts.pi.format import FORMAT
from better_compact.store.folder import FolderStore
from support import bridge_child
from support.mutations import mutated
from support.pi_messages import steps

FUZZ = settings(max_examples=settings().max_examples * 4)
HELLO = encode(id=99, method="hello")
HISTORY = steps("parser", 2, lines=3)
PREPARE = {
    "session": "s",
    "project": "/nowhere/project",
    "agentDir": "/nowhere/agent",
    "now": 1_000,
    "model": {"provider": "fake", "id": "m", "contextWindow": 70_000, "promptCache": {"short": 300}},
    "compaction": {"reserveTokens": 16_384},
    "delta": {"base": None, "revision": 1, "length": len(HISTORY), "changed": dict(enumerate(HISTORY))},
}


def answers(*lines):
    """To each line in turn, from one child."""
    output = io.BytesIO()
    peer = Peer(output)
    sessions = Mirrors(FolderStore(), FORMAT, peer)
    methods = common_methods(sessions) | PiService(sessions).methods()

    class Input(io.BytesIO):
        def readline(self, size=-1):
            for thread, _ in list(peer._running.values()):
                thread.join(30)
            return super().readline(size)

    peer.listen(Input(b"".join(lines)), methods)
    return [json.loads(line) for line in output.getvalue().splitlines()]


def prepare(**delta):
    return encode(id=1, method="prepare", params={**PREPARE, "delta": PREPARE["delta"] | delta})


def test_shim_of_another_version_is_told_to_restart():
    refused, greeted = answers(b'{"v":%d,"id":7,"method":"hello"}\n' % (VERSION + 1), HELLO)

    assert (refused["id"], refused["error"]["code"]) == (7, "protocol")
    assert "Restart this program" in refused["error"]["message"]
    assert greeted["result"]["protocol"] == VERSION


def test_delta_on_a_history_that_is_not_held_asks_for_all_of_it():
    unknown, whole, next_one, stale = answers(
        prepare(base=1, changed={}), prepare(), prepare(base=1, revision=2, changed={}), prepare(base=1, changed={})
    )

    assert unknown["error"]["code"] == stale["error"]["code"] == "resync"
    assert whole["result"]["patches"] == next_one["result"]["patches"] == {}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (encode(id=1, method="dance"), "does not know"),
        (b'{"v":1,"id":1,"method":"hello","params":' + b"[" * 100_000 + b"\n", "nests too deeply"),
        (encode(id=1, method="hello", params={"a": "x" * 2**21}), "over 1 MB"),
        (prepare(length=99), "do not add up"),
        (prepare(changed={5: HISTORY[0]}), "out of order"),
    ],
    ids=["method", "nesting", "size", "length", "order"],
)
def test_bad_call_is_refused_under_its_id_and_the_next_is_answered(line, cause, monkeypatch):
    monkeypatch.setattr(protocol, "LONGEST_LINE", 2**20)

    refused, greeted = answers(line, b"\r\n", HELLO)

    assert refused["id"] == 1
    assert cause in refused["error"]["message"]
    assert "result" in greeted


@FUZZ
@example(params=PREPARE | {"agentDir": "\ud83d"})
@example(params=PREPARE | {"agentDir": "\0"})
@given(params=mutated(json.loads(json.dumps(PREPARE))))
def test_damaged_call_is_answered_or_refused_in_words_and_spoils_nothing(params):
    first, second = answers(encode(id=1, method="prepare", params=params), prepare())

    assert first["id"] == 1
    assert "Please report" not in json.dumps(first)
    assert second["result"]["patches"] == {}


@FUZZ
@given(at=st.integers(0, 120), junk=st.binary(max_size=4), dropped=st.integers(0, 4))
def test_damaged_bytes_do_not_end_the_child(at, junk, dropped):
    line = prepare()

    *_, greeted = answers(line[:at] + junk + line[at + dropped :], HELLO)

    assert greeted["id"] == 99
    assert "result" in greeted


def test_child_ignores_ctrl_c_and_ends_with_its_input_even_when_busy(sandbox):
    child = sandbox.start(
        sys.executable, bridge_child.__file__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    )
    child.stdin.write(encode(id=1, method="prepare", params={"mishap": "slow"}) + HELLO)
    assert json.loads(child.stdout.readline())["id"] == 99

    child.send_signal(signal.SIGINT)
    child.stdin.close()

    assert child.wait(60) == 0
