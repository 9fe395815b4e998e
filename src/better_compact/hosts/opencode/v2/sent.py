"""What OpenCode 2 sends the model for each message that it stores.

Its hooks are shown a request's `{role, content}` messages, and the shim puts those under the key `sent` of the stored
message that they came from. A command and a closed session have only stored messages, so `sent` is worked out here.
Both ways must give the same history, since a plan is found by its content.
"""

import base64
from collections.abc import Iterator
from urllib.parse import urlsplit
from urllib.request import url2pathname

from better_compact.formats import Message
from better_compact.formats.blocks import Block, text_of

ORIGIN = "origin"
"""The key under which a block says where it came from: an index into the content, the skills or the files."""
CAPTION = "Attached file: "

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def sent_for(message: Message) -> list[Message]:
    if "sent" in message:
        sent: list[Message] = message["sent"]
        return sent
    match message["type"]:
        case "assistant":
            return _step(message)
        case "user":
            return [{"id": message["id"], "role": "user", "content": list(_prompt(message))}]
        case "system":
            return [{"role": "system", "content": [_text(text_of(message))]}]
        case "compaction" if message["status"] == "completed" and "messages" in (message.get("native") or {}):
            return list(message["native"]["messages"])
    text = _user_text(message)
    return [] if text is None else [{"id": message["id"], "role": "user", "content": [_text(text)]}]


def _user_text(message: Message) -> str | None:
    match message["type"]:
        case "synthetic" | "skill":
            return text_of(message)
        case "location-switched":
            return f"The working directory has been changed to {message['location']['directory']}."
        case "shell" if not (message.get("metadata") or {}).get("background"):
            ran = f"Command:\n{message['command']}\n\nOutput:\n{(message.get('output') or {}).get('output', '')}"
            return f"The following shell command was executed by the user:\n\n{ran}"
        case "compaction" if message["status"] == "completed":
            return f"{text_of(message, 'summary')}\n\n{(message.get('metadata') or {}).get('recent', '')}".strip()
    return None


def _prompt(message: Message) -> Iterator[Block]:
    for at, skill in enumerate(message.get("skills") or ()):
        if "text" in skill:
            yield {**_text(text_of(skill)), ORIGIN: ["skills", at]}
    if text_of(message):
        yield {**_text(message["text"]), ORIGIN: ["text", 0]}
    for at, file in enumerate(message.get("files") or ()):
        for block in _attached(file):
            yield {**block, ORIGIN: ["files", at]}


def _attached(file: Block) -> Iterator[Block]:
    uri = file["source"].get("uri")
    path = url2pathname(urlsplit(uri).path) if uri and uri.startswith("file:") else None
    if file["mime"] in _MEDIA_TYPES:
        if path:
            yield _text(CAPTION + path)
        source = {"type": "base64", "data": file["data"], "mediaType": file["mime"]}
        yield {"type": "media", "media": {"source": source}, "filename": file.get("name")}
        return
    if file["mime"] == "text/plain":
        lines = [CAPTION + (file.get("name") or uri or "inline attachment")]
    elif file["mime"] == "application/x-directory":
        lines = [f"Attached directory: {path or file.get('name') or uri or 'directory'}"]
    else:
        return
    if "description" in file:
        lines.append(f"Description: {file['description']}")
    if file["data"] or file["mime"] == "text/plain":
        lines += ["", base64.b64decode(file["data"]).decode(errors="replace")]
    yield {**_text("\n\n" + "\n".join(lines)), "metadata": {"attachment": {"name": file.get("name"), **file}}}


def _step(message: Message) -> list[Message]:
    """A provider's notes go back only to the model that wrote them. The shim names the next model under `sentTo`."""
    blocks = message["content"]
    reader = message.get("sentTo") or message["model"]
    has_notes = "error" not in message and all(reader[key] == message["model"][key] for key in ("providerID", "id"))
    thoughts = [block for block in blocks if block["type"] == "reasoning"]
    has_reasoning = "error" not in message and all("completed" in each["time"] for each in thoughts if "time" in each)
    said, results = list[Block](), list[Message]()
    for at, block in enumerate(blocks):
        if block["type"] == "tool":
            call, result = ({**each, ORIGIN: at} if each else None for each in _call_and_result(block))
            said += filter(None, (call, result if block.get("executed") else None))
            if result and not block.get("executed"):
                results.append({"role": "tool", "content": [result]})
            continue
        notes = {"providerMetadata": {"native": block["native"]}} if has_notes and "native" in block else {}
        is_sent = has_reasoning and (block["text"] or notes) if block["type"] == "reasoning" else block["text"]
        if is_sent:
            said.append({"type": block["type"], "text": block["text"], **notes, ORIGIN: at})
    return [{"id": message["id"], "role": "assistant", "content": said}, *results]


def _call_and_result(block: Block) -> tuple[Block, Block | None]:
    state = block["state"]
    shared = {"id": block["id"], "name": block["name"], "providerExecuted": block.get("executed")}
    call = {"type": "tool-call", **shared, "input": state["input"]}
    if state["status"] == "completed":
        result = {"type": "content", "value": state["content"]}
    elif state["status"] == "error":
        result = {"type": "error", "value": {"error": state["error"], "content": state.get("content") or []}}
    else:
        return call, None
    return call, {"type": "tool-result", **shared, "result": result}


def _text(text: str) -> Block:
    return {"type": "text", "text": text}
