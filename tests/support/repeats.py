"""What the proxy and the frameworks must show of a hand-over note, at the scripted server."""

from support.model_server import NOTE, Fault, Hang, Reply, ToolCall, prefix_changes

FAILURES = {
    "refusal": (Fault(400), "400"),
    "empty": (Reply(" "), "was empty"),
    "overlong": (Reply(NOTE * 100), "far too long"),
    "cut off": (Reply(NOTE, cut_off=True), "was cut off"),
    "call": (Reply(NOTE, [ToolCall("Bash", {})]), "was a call of a tool"),
    "hang": (Hang(), "no reply in"),
}
"""Each answer, with words of the reason that is given for it."""


def assert_handed_over(server):
    """Each note's request is the one before it and a question, and the note alone is in those that follow."""
    assert server.note_requests and server.refusals == []
    for asking in server.note_requests:
        last, _, following = server.requests[server.requests.index(asking) - 1 :][:3]
        assert prefix_changes([last, asking]) == []
        assert len(asking.blocks) == len(last.blocks) + 1
        assert asking.usage.cache_read == last.tokens
        assert _settings_of(asking) == _settings_of(last)
        assert following.text.count(NOTE) == 1
        assert not any(NOTE in block.text for block in following.blocks if block.role == "assistant")
    assert not any("[Hand-over request" in request.text for request in server.agent_requests)


def _settings_of(request):
    return {
        key: value for key, value in request.body.items() if key not in ("messages", "input") and "stream" not in key
    }
