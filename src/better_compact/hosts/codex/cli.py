"""`better-compact codex`: compacting a closed session, or running Codex behind the proxy."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from better_compact.cli import printable
from better_compact.cli.closed_sessions import max_tokens, reopen, show, with_settings
from better_compact.core.policy import PRESETS
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.hosts import ask, own_command
from better_compact.hosts.codex.host import SUMMARIZES_AT, WINDOW
from better_compact.hosts.codex.sessions import codex_home, find_session, wait_for_release
from better_compact.store.folder import FolderStore

# `better-compact codex --run`: Codex behind a proxy that lasts as long as it does.

_SYSTEM_CONFIG = Path("/etc/codex/config.toml")
_API, _CHATGPT = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
_OUT_OF_REACH = ("--oss", "--remote", "--cloud")
_ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+")


class Route(NamedTuple):
    """Where Codex would send its requests."""

    key: str
    """The setting that moves them."""
    upstream: str
    window: int | None
    """Where Codex would summarize, if its settings bring that forward. A larger window is cut to the model's."""


def run_wrapped(arguments: Sequence[str], proxy_flags: Sequence[str], say: Callable[[str], None]) -> int:
    """Returns Codex's exit status. The proxy's words wait until Codex has left the screen."""
    program = shutil.which("codex")
    if not program:
        raise InvalidInput("`codex` is not on the PATH. Install it: npm install -g @openai/codex")
    route = route_of(arguments, lambda: _usual_upstream(program))
    window = ["--window", str(route.window)] if route.window else []
    with _proxy(["--upstream", route.upstream, *window, *proxy_flags], say) as address:
        # Codex drops the overrides before a subcommand if any follow it, and the last for a key wins.
        at = max((end for end, _ in _values_of(arguments, "-c", "--config")), default=0)
        ours = ["-c", f'{route.key}="{address}"']
        # The shared background server would outlive the proxy.
        codex = subprocess.Popen([program, "--no-daemon", *arguments[:at], *ours, *arguments[at:]])
        signal.signal(signal.SIGTERM, lambda *_: codex.terminate())
        status = codex.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def _proxy(flags: Sequence[str], say: Callable[[str], None]) -> Iterator[str]:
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
        rest = reader.submit(proxy.stdout.readlines)
        try:
            yield address[0]
        finally:
            proxy.terminate()
            for line in rest.result():
                if line.startswith(("Warning", "Saved")):
                    say(f"Better Compact: {line.strip()}")


# Codex's settings, as far as they say where its requests go.


def route_of(arguments: Sequence[str], usual_upstream: Callable[[], str]) -> Route:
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
    shares = {"model_context_window": SUMMARIZES_AT, "model_auto_compact_token_limit": 1}
    limits = (int(settings[name] * share) for name, share in shares.items() if isinstance(settings.get(name), int))
    return Route(key, upstream, min((each for each in limits if 0 < each < WINDOW * SUMMARIZES_AT), default=None))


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


# The command.


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """All that follows --run is Codex's."""
        if "--run" not in args:
            return super().parse_args(ctx, args)
        at = args.index("--run")
        rest = super().parse_args(ctx, args[:at])
        ctx.params["run"] = args[at + 1 + (args[at + 1 : at + 2] == ["--"]) :]
        return rest


@click.command("codex", cls=_Command)
@click.argument("session", metavar="[ID]", required=False)
@click.option("--resume", is_flag=True, help="Reopen the session afterwards.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records.")
@click.option(
    "--keep-tokens", type=click.IntRange(0, 10**9), metavar="N", help="Leave the last N tokens raw. Default: 25000."
)
@click.option("--preset", type=click.Choice(list(PRESETS)), help="How deeply to cut. Default: your setting.")
@max_tokens
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--run", flag_value=True, default=None, help="Run Codex through a proxy, with the arguments that follow.")
def command(
    session: str | None,
    resume: bool,
    aggressive: bool,
    keep_tokens: int | None,
    preset: str | None,
    max_tokens: int | None,
    dry_run: bool,
    as_json: bool,
    run: list[str] | None,
) -> None:
    """Compact a closed Codex session: the one with this ID, else this folder's newest.

    Its file is only added to, so its forks stay valid. `restore ID` undoes it.
    With --run, compact a live one instead.
    """
    if run is not None:
        if session or resume or aggressive or dry_run or as_json or keep_tokens is not None:
            raise click.UsageError("Only --preset and --max-tokens go before --run. Put Codex's arguments after it.")
        flags = ["--preset", preset] if preset else []
        flags += ["--max-tokens", str(max_tokens)] if max_tokens else []
        sys.exit(run_wrapped(run, flags, lambda line: click.echo(printable(line), err=True)))
    path = find_session(session, Path.cwd())
    options = with_settings(
        FileOptions(aggressive=aggressive, keep_tokens=keep_tokens, max_tokens=max_tokens, dry_run=dry_run), preset
    )
    if not dry_run:
        wait_for_release(path, lambda line: click.echo(line, err=True))
    done = compact_file(FolderStore(), path, options)
    show(done, options, as_json=as_json)
    carry_on = ["codex", "resume", done.file.session]
    if resume and not dry_run:
        reopen(carry_on, done.file.project, "CODEX_HOME")
    elif not as_json and (resume or done.written):
        click.echo(printable(f"To carry on: {shlex.join(carry_on)}"))
