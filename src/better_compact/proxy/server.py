"""Runs the proxy on loopback until it is told to stop."""

import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress

import uvicorn

from better_compact.errors import InvalidInput
from better_compact.proxy.app import Proxy
from better_compact.proxy.console import Console
from better_compact.proxy.rewriter import ProxyOptions, Rewriter
from better_compact.proxy.upstream import Upstream
from better_compact.settings import SettingsSource
from better_compact.store import open_store

_LOOPBACK = "127.0.0.1"
_SWITCH_SECONDS = 0.0002


def serve(url: str, port: int, options: ProxyOptions, write: Callable[[str], None]) -> None:
    upstream = Upstream(url)
    console = Console(write, shadow=options.shadow, as_json=options.json_logs, log=open_store().log)
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        listener = cleanup.enter_context(_listen(port))
        port = listener.getsockname()[1]
        if upstream.url.host in (_LOOPBACK, "localhost") and upstream.url.port == port:
            raise InvalidInput("The upstream is the proxy itself. Give the provider's URL, or another --port.")
        # Shadow plans are never sent, so they must not be found by a later, real run.
        home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="better-compact-")) if options.shadow else None
        store = open_store(home, None if options.shadow else options.store)
        store.connect()
        config = uvicorn.Config(
            Proxy(upstream, Rewriter(store, SettingsSource(), options, console, upstream.url.host), console),
            interface="asgi3",
            lifespan="off",
            ws="none",
            # Its access log would show a key in a query.
            access_log=False,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=600,
            timeout_graceful_shutdown=5,
        )
        # By default a thread that plans holds up every step of every other request for 5 ms.
        sys.setswitchinterval(_SWITCH_SECONDS)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(console.sum_up)
        mode = " In shadow: requests go out unchanged." if options.shadow else ""
        own = f"http://{_LOOPBACK}:{port}"
        console.say(f"Listening on {own} for {upstream.url}.{mode}", "listening", url=own, upstream=str(upstream.url))
        uvicorn.Server(config).run([listener])


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InvalidInput(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
    # Accepted sockets inherit it. Without it, each small write of a stream waits for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
