"""`better-compact codex --run`: Codex behind a proxy that sends its requests where Codex would have."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.hosts.codex.host import SUMMARIZES_AT, WINDOW
from better_compact.hosts.codex.sessions import codex_home
from better_compact.hosts.programs import ask, own_command

_SYSTEM_CONFIG = Path("/etc/codex/config.toml")
_API, _CHATGPT = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
_OUT_OF_REACH = ("--oss", "--remote", "--cloud")
_PRINTS_LINES = frozenset({"exec", "e", "review"})
"""Otherwise Codex draws the whole screen, and a line of ours would garble it."""
_ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+")
_ROUTING_SECONDS = 60
_ACCOUNT_QUESTION = (
    {
        "id": "greeting",
        "method": "initialize",
        "params": {"clientInfo": {"name": "better-compact", "version": "1"}, "capabilities": {"experimentalApi": True}},
    },
    {"method": "initialized"},
    {"id": "account", "method": "account/read", "params": {}},
)
_WITHOUT_THE_PROXY = "Plain `codex` works as ever, and `better-compact codex` compacts its session once it is closed."


class Routing(NamedTuple):
    """Where a ChatGPT workspace is served."""

    origin: str
    override: str
    """The region that Codex names in a header of each request, or "NO_CONSTRAINT"."""


class Route(NamedTuple):
    """Where Codex would send its requests."""

    key: str
    """The setting that moves them."""
    upstream: str
    window: int | None
    """Where Codex would summarize, if its settings bring that forward. A larger window is cut to the model's."""


def run_wrapped(arguments: Sequence[str], proxy_flags: Sequence[str], say: Callable[[str], None]) -> int:
    """Returns Codex's exit status. The proxy's warnings wait until Codex has left the screen."""
    program = shutil.which("codex")
    if not program:
        raise InvalidInput("`codex` is not on the PATH. Install it: npm install -g @openai/codex")
    route = route_of(arguments, lambda: _usual_upstream(program), lambda flags: _workspace_routing(program, flags))
    window = ["--window", str(round(route.window / SUMMARIZES_AT))] if route.window else []
    folder = [".", *(value for _, value in _values_of(arguments, "-C", "--cd"))][-1]
    flags = ["--upstream", route.upstream, f"--workspace={folder}", *window, *proxy_flags]
    with _proxy(flags, say, prints_lines=not _PRINTS_LINES.isdisjoint(_flags(arguments))) as address:
        # Codex drops the overrides before a subcommand if any follow it, and the last for a key wins.
        at = max((end for end, _ in _values_of(arguments, "-c", "--config")), default=0)
        ours = ["-c", f'{route.key}="{address}"']
        # The shared background server would outlive the proxy.
        codex = subprocess.Popen([program, "--no-daemon", *arguments[:at], *ours, *arguments[at:]])
        signal.signal(signal.SIGTERM, lambda *_: codex.terminate())
        status = codex.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def _proxy(flags: Sequence[str], say: Callable[[str], None], *, prints_lines: bool) -> Iterator[str]:
    def rest() -> Iterator[str]:
        for line in proxy.stdout or ():
            if prints_lines and line.rstrip().endswith("is writing its hand-over note"):
                say("Better Compact: the model is writing its hand-over note.")
            yield line

    # Ctrl-C is Codex's to answer. The proxy inherits the mask, and Codex does not inherit the handler.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    proxy = subprocess.Popen(
        own_command("proxy", "--port", "0", *flags),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    with proxy, ThreadPoolExecutor(1) as reader:
        assert proxy.stdout
        said = ""
        for said in proxy.stdout:
            if said.startswith("Listening") and (address := _ADDRESS.search(said)):
                break
        else:
            raise BetterCompactError(f"The proxy did not start. {said.strip().removeprefix('Error: ')}")
        lines = reader.submit(list, rest())
        try:
            yield address[0]
        finally:
            proxy.terminate()
            for line in lines.result():
                if line.startswith(("Warning", "Saved")):
                    say(f"Better Compact: {line.strip()}")


def route_of(
    arguments: Sequence[str], usual_upstream: Callable[[], str], routing: Callable[[list[str]], Routing | None]
) -> Route:
    """`routing` asks Codex, under the flags that it is given, where the ChatGPT workspace is served."""
    if flag := next((each for each in _flags(arguments) if each.partition("=")[0] in _OUT_OF_REACH), None):
        raise InvalidInput(f"With {flag.partition('=')[0]}, Codex's requests cannot be led through the proxy.")
    profiles = [codex_home() / f"{name}.config.toml" for _, name in _values_of(arguments, "-p", "--profile")]
    settings: dict[str, Any] = {}
    for path in (_SYSTEM_CONFIG, codex_home() / "config.toml", *profiles[-1:]):
        settings |= _leaves(_read(path))
    for _, override in _values_of(arguments, "-c", "--config"):
        key, _, value = override.partition("=")
        settings |= _leaves({key.strip(): _value(value.strip())})
    provider = settings.get("model_provider", "openai")
    key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    upstream = settings.get(key) or (usual_upstream() if provider == "openai" else None)
    if not isinstance(upstream, str):
        raise InvalidInput(f"Codex's provider {provider!r} has no address to lead through the proxy. Set {key}.")
    backend = str(settings.get("chatgpt_base_url") or _CHATGPT)
    if _is_chatgpt(upstream, backend):
        flags = ["-c", f"chatgpt_base_url={json.dumps(backend)}"] if "chatgpt_base_url" in settings else []
        upstream = _routed(upstream, routing([*flags, "-c", 'model_provider="openai"']))
    shares = {"model_context_window": SUMMARIZES_AT, "model_auto_compact_token_limit": 1}
    limits = (int(settings[name] * share) for name, share in shares.items() if isinstance(settings.get(name), int))
    return Route(key, upstream, min((each for each in limits if 0 < each < WINDOW * SUMMARIZES_AT), default=None))


def _is_chatgpt(upstream: str, backend: str) -> bool:
    try:
        host, path = urlsplit(upstream)[1:3]
        return f".{host}".endswith(".chatgpt.com") or (host == urlsplit(backend).netloc and "/backend-api" in path)
    except ValueError:
        return False


def _routed(upstream: str, routing: Routing | None) -> str:
    """Codex applies a workspace's data residency only to ChatGPT's own address, and not to the proxy's."""
    if routing is None:
        return upstream
    if routing.override != "NO_CONSTRAINT" or not routing.origin.startswith("https://"):
        raise InvalidInput(
            f"Your ChatGPT workspace has data residency ({routing.override}), and Codex does not mark its requests "
            f"for that behind a proxy. Nothing was sent. {_WITHOUT_THE_PROXY}"
        )
    return routing.origin.rstrip("/") + urlsplit(upstream).path


def _workspace_routing(program: str, flags: list[str]) -> Routing | None:
    """None for a login that has no workspace."""
    command, pipe = [program, "app-server", *flags], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0) as server:
        assert server.stdin and server.stdout
        timer = threading.Timer(_ROUTING_SECONDS, server.terminate)
        timer.start()
        try:
            # It ends with its input, which therefore stays open until it has answered.
            server.stdin.write("".join(f"{json.dumps(each)}\n" for each in _ACCOUNT_QUESTION).encode())
            answer = next(each for each in map(json.loads, server.stdout) if each.get("id") == "account")
            found = answer["result"].get("workspaceRouting")
            return Routing(found["backendOrigin"], found["accountRoutingOverride"]) if found else None
        except (OSError, ValueError, LookupError, StopIteration):
            raise InvalidInput(
                "Codex did not say where your ChatGPT workspace keeps its data, so nothing was sent. Check the "
                f"network and `codex login status`, and retry. {_WITHOUT_THE_PROXY}"
            ) from None
        finally:
            timer.cancel()
            server.terminate()


def _usual_upstream(program: str) -> str:
    if os.environ.get("CODEX_API_KEY"):
        return _API
    answer = ask([program, "login", "status"])
    if answer.failed:
        raise InvalidInput("Codex is not logged in. Run `codex login` first.")
    return _CHATGPT if "ChatGPT" in answer.output + answer.last_words else _API


def _flags(arguments: Sequence[str]) -> Sequence[str]:
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def _values_of(arguments: Sequence[str], short: str, long: str) -> Iterator[tuple[int, str]]:
    """Each value of a flag, with the index of the argument after it."""
    flags = _flags(arguments)
    for at, each in enumerate(flags):
        if each in (short, long):
            yield from ((at + 2, value) for value in flags[at + 1 : at + 2])
        elif each.startswith((short, f"{long}=")):
            yield at + 1, each.removeprefix(long if each.startswith(long) else short).removeprefix("=")


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}. Correct it and retry.") from None


def _value(text: str) -> Any:
    """As in Codex, what is not TOML is a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text.strip("\"'")


def _leaves(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in table.items():
        leaves |= _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return leaves
