"""`better-compact claude`: compacting a closed session, at once or on exit."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from better_compact.cli import printable
from better_compact.cli.closed_sessions import max_tokens, reopen, show, with_settings
from better_compact.core.options import PRESETS
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.files.reading import read_session
from better_compact.files.rewriting import Compaction, FileOptions, compact_file
from better_compact.hosts import own_command
from better_compact.hosts.claude_code.arguments import flags_in, lasting
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.sessions import config_folder, find_session, open_in, resume_arguments
from better_compact.store import key_of
from better_compact.store.disk import LockHeld, locked
from better_compact.store.folder import FolderStore

VARIABLE = "BETTER_COMPACT_WRAPPER"
"""The wrapper's pid, a colon, and its folder."""
_POLL_SECONDS = 0.25
_COMMAND = re.compile(
    r"<command-name>/better-compact:compact</command-name>(?:\s*<command-args>(.*)</command-args>)?", re.S
)

_SIGNALLED = 128


class Queue:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = {**os.environ, VARIABLE: f"{os.getpid()}:{folder}"}

    def take(self) -> list[str]:
        """The sessions that were queued, the latest last."""
        notes = sorted(self._folder.iterdir(), key=os.path.getmtime)
        for note in notes:
            note.unlink()
        return [note.name for note in notes]


@contextmanager
def wrapper_queue() -> Iterator[Queue]:
    with tempfile.TemporaryDirectory(prefix="better-compact-") as folder:
        yield Queue(Path(folder))


def enqueue(session: str) -> str:
    """Returns a line for the person."""
    host = open_in(session, [config_folder()]) if re.fullmatch(r"[\w-]{1,100}", session) else None
    if host is None:
        raise InvalidInput(
            f"Session {session} is not open, so nothing was queued. Run: better-compact claude {session}"
        )
    if folder := _wrapper_of(host):
        (folder / session).touch()
        return "Queued. Type /exit: the session is then compacted and reopened."
    subprocess.Popen(
        own_command("claude", "--when-closed", session),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return (
        f"Queued. Type /exit, give it a few seconds, then run: claude --resume {session}. "
        "`better-compact claude --run` starts a Claude Code that is reopened for you."
    )


@contextmanager
def once_closed(home: Path, session: str) -> Iterator[bool]:
    """Waits for the session to close. Gives False at once where another process is waiting for it already."""
    with ExitStack() as held:
        try:
            held.enter_context(locked(home / "waiting" / f"{key_of(session)}.lock", wait=0))
        except LockHeld:
            yield False
            return
        while open_in(session, [config_folder()]):
            time.sleep(_POLL_SECONDS)
        yield True


def instructions_in(path: Path) -> str:
    """What was typed after the command. It comes from the file, so that it never passes through a shell."""
    texts = (part.text for entry in reversed(read_session(path).messages) for part in FORMAT.parts(entry))
    found = next(filter(None, map(_COMMAND.search, texts)), None)
    return (found and found[1]) or ""


def _wrapper_of(host: int) -> Path | None:
    """A Claude Code that was started from within another inherits the variable, and is not the wrapper's."""
    import psutil

    pid, _, folder = os.environ.get(VARIABLE, "").partition(":")
    for parent in psutil.Process(host).parents() if folder and Path(folder).is_dir() else ():
        if str(parent.pid) == pid:
            return Path(folder)
        if (config_folder() / "sessions" / f"{parent.pid}.json").exists():
            break
    return None


def run_wrapped(arguments: Sequence[str], compact: Callable[[str], Compaction | None]) -> int:
    """Returns Claude Code's last exit status. `compact` gives None for a failure, and that session reopens as it is."""
    found = shutil.which("claude")
    if not found:
        raise InvalidInput("`claude` is not on the PATH. Install Claude Code, or add its folder to PATH.")
    program, kept, folder = str(Path(found).absolute()), lasting(arguments), None
    flags = flags_in(kept)
    with wrapper_queue() as queue:
        while True:
            status = _run_in_front([program, *arguments], queue.environment, folder)
            queued = {session: compact(session) for session in queue.take()}
            # A run that was stopped, or had only one prompt to answer, is not to be carried on.
            if not queued or status or flags & {"-p", "--print"}:
                return status
            session, done = queued.popitem()
            model = done.file.model if done and "--model" not in flags else None
            arguments = [*resume_arguments(session, model, done.report.tokens_after if done else 0), *kept]
            project = done and done.file.project
            folder = project if project and Path(project).is_dir() else folder


def _run_in_front(command: list[str], environment: Mapping[str, str], folder: str | None) -> int:
    with subprocess.Popen(command, env=environment, cwd=folder) as child:
        # Ctrl-C reaches the child by itself, and is meant for it.
        before = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
        for number in (signal.SIGTERM, *([signal.SIGHUP] if os.name == "posix" else [])):
            before[number] = signal.signal(number, lambda received, _: child.send_signal(received))
        try:
            status = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return _SIGNALLED - status if status < 0 else status


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """All that follows --run is Claude Code's, --resume and --help too. So is all that follows --."""
        own = next((at + (word == "--run") for at, word in enumerate(args) if word in ("--run", "--")), len(args))
        ctx.meta[__name__] = args[own + 1 :] if args[own : own + 1] == ["--"] else args[own:]
        return super().parse_args(ctx, args[:own])


@click.command("claude", cls=_Command)
@click.argument("session", metavar="[ID]", required=False)
@click.option("--resume", is_flag=True, help="Reopen the session afterwards.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records, behind a boundary.")
@click.option("--from-backup", is_flag=True, help="Start again from the original, with the turns added since.")
@click.option(
    "--keep-tokens", type=click.IntRange(0, 10**9), metavar="N", help="Leave the last N tokens raw. Default: 25000."
)
@click.option("--preset", type=click.Choice(list(PRESETS)), help="How deeply to cut. Default: your setting, or light.")
@max_tokens
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--run",
    is_flag=True,
    help="Start Claude Code with the arguments that follow. A session queued by /better-compact:compact is compacted "
    "on exit and reopened.",
)
# The plugin's own calls.
@click.option("--hook", is_flag=True, hidden=True)
@click.option("--queue", is_flag=True, hidden=True)
@click.option("--when-closed", is_flag=True, hidden=True)
def command(
    session: str | None,
    resume: bool,
    aggressive: bool,
    from_backup: bool,
    keep_tokens: int | None,
    preset: str | None,
    max_tokens: int | None,
    dry_run: bool,
    as_json: bool,
    run: bool,
    hook: bool,
    queue: bool,
    when_closed: bool,
) -> None:
    """Compact a closed Claude Code session: the one with this ID, else this folder's newest.

    Your prompts and the replies stay, and old work goes to the archive. `restore ID` undoes it. Flags after -- go to
    Claude Code when --resume reopens the session.
    """
    options = FileOptions(
        aggressive=aggressive, from_backup=from_backup, keep_tokens=keep_tokens, max_tokens=max_tokens, dry_run=dry_run
    )
    passed_on = click.get_current_context().meta[__name__]
    if hook:
        from better_compact.hosts.claude_code.hook import answer

        click.echo(answer(sys.stdin.buffer))
    elif run:
        if session or resume or as_json:
            raise click.UsageError("ID, --resume and --json do not go before --run. Use: --run --resume ID")
        sys.exit(run_wrapped(passed_on, partial(_compact_queued, options, preset)))
    elif queue or when_closed:
        _queue(session or "", options, is_waiter=when_closed)
    else:
        if passed_on and not resume:
            raise click.UsageError("What follows -- is for Claude Code, which only --resume starts.")
        options = with_settings(options, preset, in_claude_code=True)
        _compact(find_session(session, Path.cwd()), options, passed_on, resume=resume, as_json=as_json)


def _queue(session: str, options: FileOptions, *, is_waiter: bool) -> None:
    if not is_waiter:
        click.echo(printable(enqueue(session)))
        return
    with once_closed(FolderStore().home, session) as is_ours:
        if is_ours:
            _compact_queued(options, None, session)


def _compact_queued(options: FileOptions, preset: str | None, session: str) -> Compaction | None:
    try:
        path = find_session(session, Path.cwd())
        options = with_settings(replace(options, instructions=instructions_in(path)), preset, in_claude_code=True)
        done = compact_file(FolderStore(), path, options)
    except BetterCompactError as error:
        click.echo(printable(f"Not compacted: {error}"), err=True)
        return None
    show(done, options)
    return done


def _compact(path: Path, options: FileOptions, passed_on: list[str], *, resume: bool, as_json: bool) -> None:
    done = compact_file(FolderStore(), path, options)
    show(done, options, as_json=as_json)
    names_model = any(word.partition("=")[0] == "--model" for word in passed_on)
    model = None if names_model else done.file.model
    arguments = [*resume_arguments(path.stem, model, done.report.tokens_after), *passed_on]
    if resume and not options.dry_run:
        reopen(["claude", *arguments], done.file.project, "CLAUDE_CONFIG_DIR")
    elif not as_json and (resume or done.written):
        click.echo(printable(f"To carry on: {shlex.join(['claude', *arguments])}"))
