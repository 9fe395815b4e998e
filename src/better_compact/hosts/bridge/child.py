"""The process that a shim starts."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import better_compact
from better_compact.engine.recall import run_tool_call
from better_compact.errors import BetterCompactError
from better_compact.formats.base import Format
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.bridge.peer import Method, Peer
from better_compact.hosts.bridge.protocol import VERSION, BridgeError, Code, Request
from better_compact.hosts.bridge.sessions import Sessions
from better_compact.store import Store


def serve(shim: Shim, format: Format, methods: Callable[[Sessions], Mapping[str, Method]]) -> None:
    """Answer the shim until it closes the pipe or dies."""
    # Ctrl-C in the host's terminal reaches this process too, and is meant for the host.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    peer = Peer(sys.stdout.buffer)
    sys.stdout = sys.stderr
    release = _release()
    for folder in sys.argv[1:]:
        with suppress(BetterCompactError):
            shim.refresh(Path(folder))
    sessions = Sessions(Store(), format, peer)
    offered = {**common_methods(sessions), **methods(sessions)}
    peer.listen(sys.stdin.buffer, {name: _unless_replaced(method, release) for name, method in offered.items()})
    # Threads that still wait for a side model have nobody left to answer them.
    os._exit(0)


def common_methods(sessions: Sessions) -> dict[str, Method]:
    def recall(request: Request) -> dict[str, Any]:
        project, session = request.maybe("project", str), request.need("session", str)
        arguments = request.maybe("arguments", dict) or {}
        text, pictures = run_tool_call(sessions.store, arguments, project=project, session=session)
        return {"text": text, "images": [{"mimeType": each.media_type, "data": each.data} for each in pictures]}

    return {
        "hello": lambda request: {"protocol": VERSION, "pid": os.getpid()},
        "recall": recall,
        "close": lambda request: sessions.close(request.need("session", str)),
    }


def _unless_replaced(method: Method, release: object) -> Method:
    """Modules are imported on use, so after an upgrade this process would run a mixture of two releases."""

    def guarded(request: Request) -> Any:
        if _release() != release:
            raise BridgeError("Better Compact was upgraded or removed.", Code.RESTART)
        return method(request)

    return guarded


def _release() -> object:
    try:
        status = Path(better_compact.__file__).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
