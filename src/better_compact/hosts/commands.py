"""The commands that a person types in a session. Each host spells them in its own way, and shows the answer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from better_compact.core.host_state import HostState
from better_compact.core.ledger import Account
from better_compact.core.options import PRESETS
from better_compact.core.policy import Reason
from better_compact.core.text import one_line
from better_compact.core.timing import Moment
from better_compact.engine.outcome import Outcome
from better_compact.engine.session import Session
from better_compact.engine.status import Status
from better_compact.hosts import settings_dialog, status_text
from better_compact.settings import SettingsSource
from better_compact.summaries.exchange import Cancellation, Transport


class Command(NamedTuple):
    arguments: str
    about: str
    choices: tuple[str, ...] = ()
    """What a host can offer to complete the arguments with."""


COMMANDS = {
    "compact": Command("", "Compact now, losing nothing"),
    "status": Command("", "Show the context, the cache, and what the cuts have saved"),
    "show": Command("", "Show what the last cut removed and kept, and the agent's note"),
    "undo": Command("", "Take back the last cut, and keep the turns since"),
    "pause": Command("", "Start no cut in this session"),
    "resume": Command("", "Let cuts start again in this session"),
    "search": Command("WORDS|REF", "Search what has left this session's context"),
    "context": Command("", "Show where the tokens are"),
    "pin": Command("[REF|FILE]", "Keep a ref or a file in view through every cut"),
    "unpin": Command("REF|FILE", "Let a pinned ref or file go"),
    "preset": Command("[NAME]", "Choose when and how deeply to compact", (*PRESETS, "custom")),
    "max-tokens": Command("[N|off]", "Cap the context, as in 150k", ("off", "100k", "150k", "200k", "400k")),
    "automatic": Command("[on|off]", "Choose whether to compact without being asked", ("on", "off")),
    "settings": Command("", "List Better Compact's settings"),
    "help": Command("", "List Better Compact's commands"),
}
_NO_REQUEST_YET = "This session has sent no request since it was opened."
_SETTINGS = {"preset": "preset", "max-tokens": "max_tokens", "automatic": "automatic"}


class Answer(NamedTuple):
    text: str
    outcome: Outcome | None = None
    """What the command has made of the next request, if it changed that."""


@dataclass(frozen=True, kw_only=True)
class Commands:
    """One session, as a command finds it. A mistake in a command raises InvalidInput."""

    session: Session
    source: SettingsSource
    host: HostState | None
    """None until the host has told us of its model."""
    spelling: Callable[[str], str]
    """How the person types the command of this name."""
    project: str | None = None
    refusal: str = ""
    """Why the person's settings allow no cut here, even on request."""
    is_busy: bool = False
    """A cut that is asked for during a run waits for its next request."""
    own_model: Transport | None = None
    """Repeats the last request for a hand-over note."""
    wait: float = 0
    """Seconds that a cut gives its summaries."""
    cancellation: Cancellation | None = None
    rewrites: bool = False
    """Whether the host stores what a cut returns, so that no plan is replayed."""
    account: Callable[[Status], Account] = lambda status: status.account
    """Completes the ledger, for a host whose requests we do not see."""

    def run(self, name: str, arguments: str = "") -> Answer:
        name, arguments = name.lower(), arguments.strip()
        if name in _SETTINGS:
            return Answer(settings_dialog.change(self.source, _SETTINGS[name], arguments))
        if name not in COMMANDS:
            return Answer(f"There is no subcommand {one_line(name, 40)!r}.\n\n{self._help('').text}")
        command: Callable[[str], Answer] = getattr(self, f"_{name}")
        return command(arguments)

    def _compact(self, _: str) -> Answer:
        if self.refusal:
            return Answer(self.refusal)
        if self.host is None or self.is_busy:
            self.session.controls.queue_cut()
            return Answer("Compacting before the next request.")
        outcome = self.session.prepare(
            self.host,
            Reason.MANUAL,
            moment=Moment.MESSAGE,
            own_model=self.own_model,
            wait=self.wait,
            cancellation=self.cancellation,
        )
        return Answer(status_text.compacted(outcome.report) or status_text.nothing_to_cut(outcome.report), outcome)

    def _status(self, _: str) -> Answer:
        def text(status: Status) -> str:
            account, loaded = self.account(status), self.source.load()
            return status_text.status(status, loaded, account, refusal=self.refusal, rewrites=self.rewrites)

        return self._about_the_context(text)

    def _show(self, _: str) -> Answer:
        return self._about_the_context(lambda status: status_text.last_cut(status, rewrites=self.rewrites))

    def _undo(self, _: str) -> Answer:
        if self.host is None:
            return Answer(_NO_REQUEST_YET)
        if self.is_busy:
            return Answer("The agent is at work. Stop it or let it finish, and then undo.")
        outcome = self.session.prepare(self.host, Reason.UNDO, moment=Moment.MESSAGE)
        return Answer(status_text.undone(outcome.report), outcome)

    def _pause(self, _: str) -> Answer:
        self.session.controls.pause()
        unless = "unless you ask for one or the window is full"
        return Answer(f"Paused. No cut starts in this session until {self.spelling('resume')}, {unless}.")

    def _resume(self, _: str) -> Answer:
        self.session.controls.pause(is_paused=False)
        return Answer("Resumed. Cuts follow your settings again.")

    def _search(self, arguments: str) -> Answer:
        if not arguments:
            return Answer(f"Say what to look for, as in: {self.spelling('search')} connection refused")
        return Answer(status_text.printable(self.session.controls.search(arguments)))

    def _context(self, _: str) -> Answer:
        return self._about_the_context(status_text.context)

    def _about_the_context(self, text: Callable[[Status], str]) -> Answer:
        if self.host is None:
            return Answer(_NO_REQUEST_YET)
        return Answer(text(self.session.status(self.host)))

    def _pin(self, arguments: str) -> Answer:
        controls = self.session.controls
        if not (name := name_in(arguments, self.project)):
            return Answer(f"{pins_text(controls.pins)} Name a ref or a file to pin it.")
        return Answer(f"{pins_text(controls.pin(name))} What the agent has read of it is in view from now on.")

    def _unpin(self, arguments: str) -> Answer:
        controls = self.session.controls
        if not (name := name_in(arguments, self.project)):
            return Answer(f"{pins_text(controls.pins)} Name a ref or a file to unpin it.")
        return Answer(pins_text(controls.pin(name, keep=False)))

    def _settings(self, _: str) -> Answer:
        return Answer(settings_dialog.as_text(self.source))

    def _help(self, _: str) -> Answer:
        usages = {f"{self.spelling(name)} {each.arguments}".strip(): each.about for name, each in COMMANDS.items()}
        width = max(map(len, usages))
        return Answer(
            "\n".join(
                [
                    "Better Compact keeps the conversation, and moves old work to an archive.\n",
                    *(f"{usage:<{width}}  {about}" for usage, about in usages.items()),
                    "\nThe model sees none of these. It gets archived content back with its recall tool.",
                ]
            )
        )


def name_in(text: str, project: str | None) -> str:
    """Hosts complete a file's name after an @, and quote one with spaces. Calls may name it from the project on."""
    name = text.strip().removeprefix("@").strip("\"'").removeprefix("./")
    with suppress(ValueError):
        return PurePath(name).relative_to(project).as_posix() if project else name
    return name


def pins_text(pins: tuple[str, ...]) -> str:
    return f"Pinned: {one_line(', '.join(pins), 1_000)}." if pins else "Nothing is pinned."
