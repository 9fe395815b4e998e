"""The commands that read the same in every host: the cap on the context, and pins."""

import re
from contextlib import suppress
from pathlib import PurePath

from better_compact.core.policy import LEAST_MAX_TOKENS
from better_compact.core.text import one_line
from better_compact.engine.session import Session
from better_compact.errors import InvalidInput
from better_compact.settings import SettingsSource

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([km]?)")
_UNITS = {"": 1, "k": 1_000, "m": 1_000_000}


def cap_in(text: str) -> int | None:
    """As people type it: 150000, 150,000, 150k or off."""
    given = re.sub(r"[,_\s]", "", text.lower())
    if given == "off":
        return None
    if size := _SIZE.fullmatch(given):
        return round(float(size[1]) * _UNITS[size[2]])
    raise InvalidInput(f"Give a number of tokens from {LEAST_MAX_TOKENS:,}, such as 150k, or off. Nothing was changed.")


def cap_text(cap: int | None) -> str:
    return f"{cap:,}" if cap else "off"


def max_tokens(source: SettingsSource, text: str) -> str:
    """With no `text`, says what the cap is."""
    done = "To change it, give a number of tokens, such as 150k, or off."
    if text.strip():
        cap = cap_in(text)
        done = f"Saved in {source.save('max_tokens', cap)}."
        if cap is None and (other := source.load().origins.get("max_tokens")):
            done += f" That cap is from {other.path}."
    return f"maxTokens is {cap_text(source.load().settings.max_tokens)}. {done}"


def pin(session: Session, text: str, *, keep: bool) -> str:
    """With no `text`, says what is pinned."""
    if not (name := name_in(text, session.record.project)):
        return f"{pins_text(session.record.pins)} Name a ref or a file to {'pin' if keep else 'unpin'} it."
    pinned = pins_text(session.pin(name, keep=keep))
    if not keep:
        return pinned
    if name.startswith("bc:"):
        return f"{pinned} Its text is in view from the next request on."
    return f"{pinned} What the agent has read or written of that file is kept at each cut from now on."


def name_in(text: str, project: str | None) -> str:
    """Hosts complete a file's name after an @, and quote one with spaces. Calls may name it from the project on."""
    name = text.strip().removeprefix("@").strip("\"'").removeprefix("./")
    with suppress(ValueError):
        return PurePath(name).relative_to(project).as_posix() if project else name
    return name


def pins_text(pins: tuple[str, ...]) -> str:
    return f"Pinned: {one_line(', '.join(pins), 1_000)}." if pins else "Nothing is pinned."
