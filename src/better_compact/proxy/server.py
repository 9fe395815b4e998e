"""Runs the proxy on loopback until it is told to stop."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import uvicorn

from better_compact.errors import InvalidInput
from better_compact.formats.model_table import load_table
from better_compact.hosts.retention import tidy_in_background
from better_compact.proxy.console import Console
from better_compact.proxy.exchange import Proxy
from better_compact.proxy.rewriter import ProxyOptions, Rewriter
from better_compact.proxy.upstream import Upstream
from better_compact.settings import SettingsSource
from better_compact.store import Store, open_store
from better_compact.store.folder import FolderStore
from better_compact.store.leases import Process, end_leases, scratch_home

_LOOPBACK = "127.0.0.1"
_SWITCH_SECONDS = 0.0002


class Listening(NamedTuple):
    port: int
    store: Store
    server: uvicorn.Server
    run: Callable[[], None]


def serve(
    url: str, port: int, options: ProxyOptions, write: Callable[[str], None], timeout: float | None = None
) -> None:
    with suppress(KeyboardInterrupt), listening(url, port, options, write, timeout) as proxy:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # By default a thread that plans holds up every step of every other request for 5 ms.
        sys.setswitchinterval(_SWITCH_SECONDS)
        if isinstance(proxy.store, FolderStore):
            tidy_in_background(proxy.store)
        proxy.run()


@contextmanager
def listening(
    url: str, port: int, options: ProxyOptions, write: Callable[[str], None], timeout: float | None
) -> Iterator[Listening]:
    upstream = Upstream(url, timeout)
    console = Console(write, shadow=options.shadow, as_json=options.json_logs, log=open_store().log)
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(port))
        port = listener.getsockname()[1]
        if upstream.url.host in (_LOOPBACK, "localhost") and upstream.url.port == port:
            raise InvalidInput("The upstream is the proxy itself. Give the provider's URL, or another --port.")
        # Shadow plans are never sent, so they must not be found by a later, real run.
        home = cleanup.enter_context(scratch_home()) if options.shadow else None
        store = open_store(home, None if options.shadow else options.store)
        store.connect()
        if isinstance(store, FolderStore):
            cleanup.callback(end_leases, store, Process.of(os.getpid()))
        load_table()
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
        cleanup.callback(console.sum_up)
        mode = " In shadow: requests go out unchanged." if options.shadow else ""
        own = f"http://{_LOOPBACK}:{port}"
        server = uvicorn.Server(config)

        def run() -> None:
            facts = {"url": own, "upstream": str(upstream.url)}
            console.say(f"Listening on {own} for {upstream.url}.{mode}", "listening", **facts)
            server.run([listener])

        yield Listening(port, store, server, run)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InvalidInput(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
    # Accepted sockets inherit it. Without it, each small write of a stream waits for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
