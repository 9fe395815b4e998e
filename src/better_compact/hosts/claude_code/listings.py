"""Claude Code's lists of skills and agents, as the model reads them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from better_compact.core.descriptions import ELLIPSIS, short_line
from better_compact.core.unused import Sort

SORT_OF: dict[str, Sort] = {"skill_listing": "skill", "agent_listing_delta": "agent"}
"""By the type of the attachment."""
BROUGHT = "[Better Compact: the full descriptions of shortened entries that may bear on this prompt]"
_LEGEND = f"An entry with {ELLIPSIS} is shortened. It is called like any other."

# A description can run over several lines. What may be something else is left out of the entry, and so stays whole.
_ENTRY = {
    "skill": re.compile(
        r"^- (?P<name>\S+?)(?: \([^\n()]*\))?(?:: (?P<about>.*(?:\n(?!- \S+(?:: |$| \()).+)*))?$", re.M
    ),
    "agent": re.compile(r"^- (?P<name>[^\n]+?): (?P<about>(?s:.*?)) \(Tools: .*\)$", re.M),
}


def descriptions_in(sort: Sort, text: str) -> dict[str, str]:
    return {entry["name"]: entry["about"] or "" for entry in _ENTRY[sort].finditer(text)}


def entries_in(sort: Sort, text: str) -> dict[str, str]:
    return {entry["name"]: entry[0] for entry in _ENTRY[sort].finditer(text)}


def listed_in(payload: Mapping[str, Any]) -> str:
    """Older releases store the host's own words, and newer ones what we made of them."""
    lines = payload.get("addedLines") or [payload.get("content")]
    return "\n".join(line for line in lines if isinstance(line, str)) if isinstance(lines, list) else ""


def shortened(sort: Sort, text: str, names: Collection[str]) -> str:
    """To do this twice changes nothing more. The host asks again with what it has stored."""

    def shorten(entry: re.Match[str]) -> str:
        if entry["name"] not in names or not entry["about"]:
            return entry[0]
        start, stop = entry.span("about")
        return text[entry.start() : start] + short_line(entry["about"]) + text[stop : entry.end()]

    if _LEGEND in text or (short := _ENTRY[sort].sub(shorten, text)) == text:
        return text
    return f"{short.rstrip()}\n\n{_LEGEND}"


def note_of(descriptions: Mapping[str, str]) -> str:
    return "\n".join([BROUGHT, *(f"- {name}: {about}" for name, about in descriptions.items())])
