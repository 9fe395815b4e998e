"""Made-up messages as OpenCode 2 stores them."""

import base64
from itertools import count

MODEL = {"providerID": "fake", "id": "scripted"}
_numbers = count(1)


def message(kind, **fields):
    number = next(_numbers)
    return {"id": f"msg_{number:026}", "type": kind, "time": {"created": number}, **fields}


def user(text, **fields):
    return message("user", text=text, **fields)


def file(name, content, mime="text/plain"):
    source = {"type": "uri", "uri": f"file:///p/{name}"}
    return {"name": name, "mime": mime, "source": source, "data": base64.b64encode(content.encode()).decode()}


def tool(name, *texts, error=None, **arguments):
    state = {"status": "completed", "input": arguments, "content": [{"type": "text", "text": text} for text in texts]}
    if error:
        state = {"status": "error", "input": arguments, "error": {"type": "tool.execution", "message": error}}
    return {"type": "tool", "id": f"call_{next(_numbers)}", "name": name, "executed": False, "state": state}


def assistant(*content, usage=0, **fields):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    tokens = {"input": 0, "output": 1, "reasoning": 0, "cache": {"read": usage, "write": 0}}
    return message("assistant", **{"model": MODEL, "content": content, "tokens": tokens, **fields})


def native_compaction(summary, **fields):
    return message("compaction", status="completed", reason="auto", summary=summary, **fields)


def export(messages):
    return {"info": {"id": "ses_made_up", "title": "Made up", "location": {"directory": "/p"}}, "messages": messages}
