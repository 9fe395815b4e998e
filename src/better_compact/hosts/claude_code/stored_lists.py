"""The lists that a record's refs recall, as the plugin stores them in the session's file.

The file keeps every line that a cut replaced. With these too, it holds all that is needed to make its archive again.
"""

from collections.abc import Iterable

from better_compact.core.plan import Plan
from better_compact.core.refs import listed_in
from better_compact.formats import Message
from better_compact.store import Store
from better_compact.store.lineage import text_within

_ROW_NAME = "better-compact.lists"
_ROW_CHARACTERS = 30_000
"""The host takes 100,000 in a row, and may count a character twice or escape it."""
_END = "\n\n"
"""No list has an empty line."""


def lists_of(plan: Plan | None) -> list[str]:
    return [*(fold.ref for fold in plan.folds), plan.removed_ref] if plan else []


def row_data(store: Store, transcript: str, refs: Iterable[str]) -> list[str]:
    """The text of each row that the lists with these refs take, with the lists within them."""
    waiting, whole = list(refs), ""
    while waiting:
        if text := text_within(store, waiting.pop(), [transcript]):
            whole += text + _END
            waiting += (ref for ref, about in listed_in(text).items() if about.startswith("list of "))
    return [whole[at : at + _ROW_CHARACTERS] for at in range(0, len(whole), _ROW_CHARACTERS)]


def lists_in(lines: Iterable[Message]) -> list[str]:
    rows = (row for line in lines if type(row := line.get("pluginRow")) is dict and "copyOf" not in line)
    return "".join(str(row.get("data")) for row in rows if row.get("name") == _ROW_NAME).split(_END)[:-1]
