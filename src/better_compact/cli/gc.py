"""`gc`: list the archives, free old ones, and erase sessions."""

import os
import shlex
import sys
import time
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

import click
from rich.filesize import decimal

from better_compact.cli.options import store_url
from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput, StoreError
from better_compact.files.holdings import former_names, is_archive_of, sessions_of_file, sources_of
from better_compact.hosts.retention import DAY, GRACE_DAYS, HostFiles, State, erase_for_good, files_that_need, free
from better_compact.store import Store, key_of, open_store
from better_compact.store.erasing import conversations_of, relatives_of
from better_compact.store.folder import FolderStore
from better_compact.store.ids import stored_id
from better_compact.store.inventory import Holding, inventory_of

_MOST_NAMED = 5
_SHORTEST_TEXT = 4


@click.command("gc")
@click.option(
    "--older-than",
    "days",
    type=click.IntRange(0, 100_000),
    metavar="DAYS",
    help="Free the copies of deleted sessions, if they have been unused this long.",
)
@click.option(
    "--untracked", is_flag=True, help="With --older-than: also sessions that have no file, such as a proxy's."
)
@click.option("--erase", "session", metavar="ID_OR_FILE", help="Erase this session's archive, even if it is in use.")
@click.option(
    "--erase-text", "text", metavar="TEXT", help="Erase every session that holds this exact text. - asks for it."
)
@click.option("--yes", is_flag=True, help="Erase without asking. It takes only a whole id, a file or a text.")
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@store_url
def gc(
    days: int | None,
    untracked: bool,
    session: str | None,
    text: str | None,
    yes: bool,
    dry_run: bool,
    store: str | None,
) -> None:
    """Show what the store holds. It removes nothing without --older-than, --erase or --erase-text."""
    if sum(each is not None for each in (session, text, days)) > 1:
        raise click.UsageError("Give only one of --erase, --erase-text and --older-than.")
    if untracked and days is None:
        raise click.UsageError("--untracked needs --older-than DAYS.")
    with closing(open_store(url=store)) as opened:
        collector = _Collector(opened, yes, dry_run)
        if session is not None:
            collector.erase_session(session)
        elif text is not None:
            collector.erase_text(_asked_text(is_all_of_input=yes or dry_run) if text == "-" else text)
        elif days is not None:
            collector.free_unused(time.time() - days * DAY, untracked=untracked)
        else:
            collector.show_all()


def _asked_text(*, is_all_of_input: bool) -> str:
    """A key that is typed here stays out of the shell's history."""
    if sys.stdin.isatty():
        return str(click.prompt("The text", hide_input=True))
    return (sys.stdin.read() if is_all_of_input else sys.stdin.readline()).removeprefix("\ufeff").strip()


@dataclass
class _Collector:
    store: Store
    yes: bool
    dry_run: bool
    hosts: HostFiles = field(default_factory=HostFiles)

    def __post_init__(self) -> None:
        self._inventory = inventory_of(self.store)

    def show_all(self) -> None:
        if not (holdings := self._inventory.holdings()):
            click.echo(printable(f"The store in {self._inventory.place} is empty."))
            return
        self._list(f"{self._inventory.place} holds", holdings)
        if isinstance(self.store, FolderStore):
            click.echo(f"\nWhat is gone is freed after {GRACE_DAYS} days, or now with `gc --older-than DAYS`.")
        else:
            click.echo("\n`gc --older-than DAYS --untracked` frees what has no file.")
        click.echo("`gc --erase ID` erases one session.")

    def free_unused(self, unused_since: float, *, untracked: bool) -> None:
        if not self.dry_run:
            self._inventory.forget_last_requests(unused_since)
        if not (holdings := self._inventory.holdings()):
            click.echo(printable(f"The store in {self._inventory.place} is empty."))
            return
        old = {state: list[Holding]() for state in State}
        for holding in holdings:
            if holding.last_used <= unused_since:
                old[self.hosts.state_of(holding)].append(holding)
        due = old[State.GONE] + (old[State.UNTRACKED] if untracked else [])
        swept = free(self.store, {holding.name for holding in due}, self.hosts, dry_run=self.dry_run)
        self._list("Would free" if self.dry_run else "Freed", swept.removable)
        if swept.referred_to:
            self._list("\nKept, because another session refers to it:", swept.referred_to)
        if old[State.ONLY_COPY]:
            self._list("\nKept, because the originals are nowhere else:", old[State.ONLY_COPY])
            click.echo("Their files may have been moved. `gc --erase ID` frees one.")
        if old[State.UNTRACKED] and not untracked:
            click.echo(f"\nKept, with no file to go by: {len(old[State.UNTRACKED]):,}. --untracked frees those too.")

    def erase_text(self, text: str) -> None:
        """No message repeats the text."""
        if len(text.strip()) < _SHORTEST_TEXT:
            raise InvalidInput(f"Give at least {_SHORTEST_TEXT} characters of the text. Nothing was removed.")
        if len(text.splitlines()) > 1:
            raise InvalidInput(
                "Give one line of the text, which no other text has. Hosts number a file's lines, so several lines "
                "would not be found. Nothing was removed."
            )
        if not (names := self._inventory.names_holding(text)):
            click.echo(printable(f"No session in {self._inventory.place} holds that text."))
            return
        holdings = _by_session(self._inventory.holdings())
        doomed = {id: each for id, each in holdings.items() if not names.isdisjoint((each.name, key_of(id)))}
        # A summary can outlive its session's record and transcript.
        unlisted = names.difference(*((each.name, key_of(id)) for id, each in doomed.items()))
        remains = [*doomed.values(), *map(Holding, sorted(unlisted))]
        self._warn_of(remains, self._files_that_need(remains))
        if self._erase([id for id, each in doomed.items() if each.records], remains):
            if self._inventory.names_holding(text):
                raise StoreError("A running session has archived the text again. End that session, and retry.")
            click.echo("Erased. The hosts' own files may still hold the text, and the model's provider has seen it.")

    def erase_session(self, name: str) -> None:
        holdings = _by_session(self._inventory.holdings())
        sessions, file = self._sessions_named(holdings, name)
        needy, hint = list[Path](), ""
        if isinstance(self.store, FolderStore):
            former = former_names(self.store, sessions, file)
            needy = self._files_that_need([holdings[id] for id in (*sessions, *former) if id in holdings])
            needy = [path for path in needy if path != file]
            moved = {(id, path) for id in former for path in needy if is_archive_of(self.store, id, path)}
            if sessions and moved:
                # That name passed to another file, of which this one is only a copy.
                former = [id for id in former if id not in dict(moved)]
                needy = [path for path in needy if path not in {path for _, path in moved}]
            sessions = [*former, *sessions]
            if file and not sessions and (sources := sources_of(self.store, file)):
                hint = f"Its refs lead to {', '.join(sources)}. "
        if not sessions:
            raise _no_session(name, hint)
        doomed = [holdings[id] for id in sessions if id in holdings]
        self._warn_of(doomed, needy)
        self._name_relatives(sessions)
        if self._erase(sessions, doomed):
            click.echo("Erased.")

    def _erase(self, sessions: list[str], doomed: list[Holding]) -> bool:
        question = f"Erase {'them' if len(doomed) > 1 else 'it'} for good?"
        if self.dry_run or not (self.yes or click.confirm(question, abort=True)):
            return False
        erase_for_good(self.store, sessions, doomed)
        return True

    def _files_that_need(self, doomed: Collection[Holding]) -> list[Path]:
        return files_that_need(self.store, doomed, self.hosts) if isinstance(self.store, FolderStore) else []

    def _warn_of(self, doomed: list[Holding], needy: list[Path]) -> None:
        self._list("Would erase" if self.dry_run else "To erase:", doomed)
        if any(self.hosts.state_of(holding) is not State.GONE for holding in doomed):
            click.echo(
                "Its refs will stop working, and a compacted file can no longer be restored. "
                "The host's own copy stays, and a session that goes on is archived again."
            )
        for path in needy:
            consequence = "Its refs will stop working too."
            click.echo(printable(f"{path} is a fork or a copy with no archive of its own. {consequence}"))

    def _sessions_named(self, holdings: dict[str, Holding], name: str) -> tuple[list[str], Path | None]:
        """By a whole id, else by a file, else by the start of an id. A file may be known only by its former names."""
        store = self.store
        for spelling in (name, stored_id(name)):
            ids = conversations_of(store, spelling)
            if any(id in holdings or store.sessions.last_request(id) for id in ids):
                return ids, None
        # `doctor` can name a damaged session only by its key.
        if owners := [id for id in holdings if key_of(id) == name]:
            return owners, None
        file = Path(os.path.realpath(name)) if name and "\0" not in name else None
        for id in (name, str(file)):
            if key_of(id) in holdings:
                return [key_of(id), id], None
        if file and isinstance(store, FolderStore):
            owners = sessions_of_file(store, file)
            if owners or os.path.isfile(file):  # noqa: PTH113
                return [id for owner in owners for id in conversations_of(store, owner)], file
        trunks = {record.id: record.trunk or record.id for holding in holdings.values() for record in holding.records}
        starting = {
            trunk if (trunk := trunks.get(id, id)).startswith(name) else id for id in holdings if id.startswith(name)
        }
        if not (name and starting):
            raise _no_session(name)
        if self.yes or len(starting) > 1:
            shown = ", ".join(sorted(starting)[:_MOST_NAMED]) + (" and more" if len(starting) > _MOST_NAMED else "")
            raise _no_session(name, f"It is only the start of {shown}. Give a whole id. ")
        return conversations_of(store, starting.pop()), None

    def _name_relatives(self, sessions: list[str]) -> None:
        forks, parents = relatives_of(self.store, sessions)
        same_store = "" if isinstance(self.store, FolderStore) else " --store URL"
        for ids, relation in (
            (forks, "Its fork {} keeps a copy"),
            (parents, "It was forked from {}, which keeps its copy"),
        ):
            for id in ids:
                how = f"To erase that too: better-compact gc --erase {shlex.quote(id)}{same_store}"
                click.echo(printable(f"{relation.format(id)} of what came before the fork. {how}"))

    def _list(self, heading: str, holdings: list[Holding]) -> None:
        count = f"{len(holdings)} archive{'' if len(holdings) == 1 else 's'}"
        click.echo(printable(f"{heading} {decimal(sum(holding.size for holding in holdings))} in {count}"))
        for holding in holdings:
            day, state = date.fromtimestamp(holding.last_used), self.hosts.state_of(holding)
            ids = ", ".join(record.id for record in holding.records) or holding.name
            project = holding.records[0].project if holding.records else ""
            click.echo(printable(f"  {day}  {decimal(holding.size):>9}  {state:<9}  {ids}  {project}".rstrip()))


def _by_session(holdings: list[Holding]) -> dict[str, Holding]:
    """An archive that has lost its record goes by its own name."""
    found = {holding.name: holding for holding in holdings if not holding.records}
    return found | {record.id: replace(each, records=[record]) for each in holdings for record in each.records}


def _no_session(name: str, hint: str = "") -> InvalidInput:
    return InvalidInput(
        f"The store has no session {name!r}. Nothing was removed. {hint}`better-compact gc` lists them."
    )
