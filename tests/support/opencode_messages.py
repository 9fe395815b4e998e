"""Made-up messages in OpenCode's shape."""

import json
from itertools import count

from hypothesis import strategies as st

SESSION = "ses_0000000000010000000000000a"
MODEL = {"providerID": "fake", "modelID": "scripted"}
_numbers = count(1)


def filler(seed, lines):
    return "\n".join(f"row {line} of part {seed} holds the value {seed * 7919 + line}" for line in range(lines))


def text(words, **more):
    return {"type": "text", "text": words, **more}


def reasoning(words, **metadata):
    return {"type": "reasoning", "text": words, "time": {"start": 1, "end": 2}, "metadata": metadata}


def tool(name, output, *, state=None, **arguments):
    done = {"status": "completed", "output": output, "title": "", "metadata": {}, "time": {"start": 1, "end": 2}}
    state = {**done, "input": arguments, **(state or {})}
    return {"type": "tool", "tool": name, "callID": f"call_{next(_numbers)}", "state": state}


def user(*parts, **info):
    return _message({"role": "user", "model": MODEL, **info}, parts)


def assistant(*parts, **info):
    tokens = {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}}
    usual = {"role": "assistant", "parentID": "msg_0", "mode": "build", "finish": "stop", "cost": 0, "tokens": tokens}
    return _message({**usual, **MODEL, "path": {"cwd": "/p", "root": "/p"}, **info}, [{"type": "step-start"}, *parts])


def native_compaction(summary, tail=None):
    marker = user({"type": "compaction", "auto": True, **({"tail_start_id": tail["info"]["id"]} if tail else {})})
    return [marker, assistant(text(summary), summary=True, parentID=marker["info"]["id"])]


def export(messages):
    info = {"id": SESSION, "slug": "made-up", "projectID": "global", "directory": "/p", "title": "Made up"}
    return {"info": {**info, "version": "1.19.5", "time": {"created": 1, "updated": 2}}, "messages": messages}


@st.composite
def damaged(draw, sample):
    """A copy with one value, at any depth, removed or replaced by one of another type."""
    copy = json.loads(json.dumps(sample))
    holder, key = draw(st.sampled_from(list(_places(copy))))
    junk = draw(st.sampled_from([..., None, True, -1, 1e308, "", "x\ud83d", [], [1], {}, {"a": {}}]))
    if junk is ...:
        del holder[key]
    else:
        holder[key] = junk
    return copy


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _message(info, parts):
    number = next(_numbers)
    info = {"id": f"msg_{number:026}", "sessionID": SESSION, "agent": "build", "time": {"created": number}, **info}
    ids = {"sessionID": SESSION, "messageID": info["id"]}
    parts = [text(part) if isinstance(part, str) else part for part in parts]
    return {"info": info, "parts": [{"id": f"prt_{next(_numbers):026}", **ids, **part} for part in parts]}
