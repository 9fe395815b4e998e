"""What every host must do with a hand-over note."""

from support.model_server import NOTE, Fault, Reply
from support.model_server.request import digest


def failures(call):
    """Answers that are no note, by the words that tell the person so."""
    return {
        "Scripted fault": Fault(400),
        "was empty": Reply(" "),
        "far too long": Reply(" ".join(digest(n)[:6] for n in range(900))),
        "call of a tool": Reply(NOTE, calls=[call]),
    }


def assert_read_from_the_cache(server, asked):
    last = next(each for each in reversed(server.requests[: server.requests.index(asked)]) if each.is_agent)
    settings = [{key: each.body.get(key) for key in ("model", "thinking", "reasoning")} for each in (last, asked)]
    assert settings[0] == settings[1]
    assert asked.text.startswith(last.text) and asked.usage.cache_read == last.tokens


def assert_handed_over(server):
    """Each note was read from the cache, and stands once in the request after it."""
    assert server.note_requests and server.refusals == []
    for asked in server.note_requests:
        assert_read_from_the_cache(server, asked)
        following = next(each for each in server.requests[server.requests.index(asked) :] if each.is_agent)
        assert following.text.count(NOTE) == 1 and following.tokens < asked.tokens
    assert not any("[Hand-over request" in each.text for each in server.agent_requests)
