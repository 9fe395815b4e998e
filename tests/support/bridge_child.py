"""A child for the bridge's own tests. Its `prepare` shouts every message whose text is "patch me"."""

import os
import time
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.hosts.bridge.child import serve
from better_compact.hosts.pi.format import FORMAT
from better_compact.summaries.exchange import SummaryRequest


def methods(sessions):
    def prepare(request):
        mishap(request)
        with sessions.synced(request) as session:
            held = session.conversation.messages
            patches = {at: [{**m, "content": "PATCHED"}, m] for at, m in enumerate(held) if m["content"] == "patch me"}
            changed = list(map(int, request.params["delta"]["changed"]))
            return {"patches": session.changes_to(patches), "held": held, "changed": changed, "pid": os.getpid()}

    def note(request):
        with sessions.synced(request) as session:
            question = {"role": "user", "content": "Note?"}
            patches = {0: [question, session.conversation.messages[0]], 2: [question], 3: []}
            asked = SummaryRequest(
                system="", prompt="", max_tokens=1, patches=patches, cancellation=request.cancellation
            )
            return session.own_model(asked).text

    def mishap(request):
        match request.params.get("mishap"):
            case "slow":
                request.cancellation.wait()
                Path("cancelled").touch()
                time.sleep(600)
            case "die":
                os._exit(3)
            case "refuse":
                raise InvalidInput(f"It is {time.time_ns():,} tokens too large.")
            case "print":
                print("Stray output")

    return {
        "prepare": prepare,
        "note": note,
        "ask": lambda request: sessions.peer.call("answer", request.params, request.cancellation),
    }


if __name__ == "__main__":
    serve(None, FORMAT, methods)
