"""What the status line finds slowly, kept for each session: the prices, our cuts, and how far the file has been read.

Only a new model or a new cut loads the store and the table of prices. A memo holds figures and no text of the session,
and is made again if it is lost.
"""

# pathlib alone would take a tenth of the time.
# ruff: noqa: PTH110, PTH111, PTH113, PTH116, PTH118, PTH123

import json
import os
import time
from contextlib import suppress
from typing import NamedTuple

from better_compact.analysis.usage import Reply
from better_compact.core.ledger import Balance, Cut, Refetched, Request, settle
from better_compact.core.ledger_text import memo_of
from better_compact.core.prices import LONG_TTL, SHORT_TTL, Prices, Tier, Use
from better_compact.hosts.claude_code.subscription import has_subscription
from better_compact.hosts.claude_code.usage import reply_in

_VERSION = 2
_TAIL_BYTES = 1 << 16
_MEMO_SECONDS = 30 * 86_400


class Memo(NamedTuple):
    ledger: str = ""
    """The file of the session's cuts."""
    ledger_size: int = -1
    cuts: tuple[Cut, ...] = ()
    prices: dict[str, list[Prices]] = {}  # noqa: RUF012
    """By model and speed, for a short and for a long cache. Empty where they are not known."""
    offset: int = 0
    """`last` and `balance` are of the transcript up to here."""
    last: Reply | None = None
    ttl: int = SHORT_TTL
    balance: Balance = Balance()
    is_subscription: bool = False


def current_memo(session: str, transcript: str) -> Memo:
    path = _memo_path(session)
    known = memo = _read_memo(path)
    with suppress(OSError, ValueError):
        memo = _caught_up(memo, session, transcript)
    if memo != known:
        with suppress(OSError):
            _write_memo(path, memo)
    return memo


def _caught_up(memo: Memo, session: str, transcript: str) -> Memo:
    if not os.path.isfile(transcript):
        return memo
    with open(transcript, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(memo.offset - 1, 0))
        was_rewritten = memo.offset and file.read(1) != b"\n"
        if was_rewritten or _size_of(memo.ledger) != memo.ledger_size:
            memo = _afresh(session, memo.prices)
        # With no cuts to account for, the last reply is all that is needed.
        start, reach = memo.offset, size if memo.cuts else _TAIL_BYTES
        while True:
            file.seek(begin := max(start, size - reach))
            whole = file.read(size - begin).rpartition(b"\n")[0]
            replies = _main_replies(whole)
            if any(reply.written for reply in replies) or begin == start:
                break
            reach *= 8
    if memo.cuts and not memo.offset:
        got_long_cache = any(reply.written_long for reply in replies)
        memo = memo._replace(is_subscription=has_subscription(got_long_cache=got_long_cache))
    for reply in replies:
        memo = _after(memo, reply._replace(other_rounds=()))
    return memo._replace(offset=begin + len(whole) + 1) if whole else memo


def _main_replies(data: bytes) -> list[Reply]:
    replies = []
    for line in (line for line in data.split(b"\n") if b'"usage"' in line):
        with suppress(ValueError, RecursionError):
            entry = json.loads(line.decode("utf-8-sig", "replace"))
            if type(entry) is dict and (reply := reply_in(entry)) and not reply.thread:
                replies.append(reply)
    return replies


def _after(memo: Memo, reply: Reply) -> Memo:
    last = memo.last
    if last and reply.id == last.id:
        return memo._replace(last=reply._replace(at=last.at))
    if _priced_as(reply) not in memo.prices:
        memo = memo._replace(prices={**memo.prices, _priced_as(reply): _listed_prices(reply)})
    ttl, is_cold = reply.ttl or memo.ttl, not last or reply.at - last.at > memo.ttl
    request = Request(reply.at, reply.tokens, is_cold, prices_of(memo, reply, ttl), reply.output)
    cuts = [cut for cut in memo.cuts if not last or cut.at > last.at]
    return memo._replace(last=reply, ttl=ttl, balance=settle(cuts, [request], memo.balance, last.tokens if last else 0))


def _priced_as(reply: Reply) -> str:
    return f"{reply.model} {reply.speed}"


def prices_of(memo: Memo, reply: Reply, ttl: int) -> Prices | None:
    both = memo.prices.get(_priced_as(reply))
    return both[ttl == LONG_TTL] if both else None


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _afresh(session: str, prices: dict[str, list[Prices]]) -> Memo:
    from better_compact.store import default_home
    from better_compact.store.folder import FolderLedger

    ledger = FolderLedger(default_home().expanduser().absolute())
    path = str(ledger.path_of(session))
    return Memo(path, _size_of(path), tuple(ledger.cuts(session)), prices)


def _listed_prices(reply: Reply) -> list[Prices]:
    from better_compact.formats.model_table import list_prices

    short, long = (list_prices(reply.model, ttl, reply.speed) for ttl in (SHORT_TTL, LONG_TTL))
    return [short, long] if short and long else []


def _memo_path(session: str) -> str:
    home = os.path.expanduser(os.environ.get("BETTER_COMPACT_HOME") or "~/.better-compact")
    return os.path.join(home, memo_of(session))


def _read_memo(path: str) -> Memo:
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        if fields["version"] != _VERSION:
            return Memo()
        prices = {
            model: [Prices(tuple(Tier(**tier) for tier in tiers)) for tiers in both]
            for model, both in fields["prices"].items()
        }
        return Memo(
            ledger=str(fields["ledger"]),
            ledger_size=int(fields["ledger_size"]),
            cuts=tuple(
                Cut(**cut | {"refetched": Refetched(*cut["refetched"]), "note": Use(*cut["note"])})
                for cut in fields["cuts"]
            ),
            prices=prices,
            offset=int(fields["offset"]),
            last=fields["last"] and Reply(**fields["last"])._replace(other_rounds=()),
            ttl=int(fields["ttl"]),
            balance=Balance.from_data(fields["balance"]),
            is_subscription=bool(fields["is_subscription"]),
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return Memo()


def _write_memo(path: str, memo: Memo) -> None:
    fields: dict[str, object] = {
        **memo._asdict(),
        "version": _VERSION,
        "cuts": [cut._asdict() for cut in memo.cuts],
        "prices": {
            model: [[tier._asdict() for tier in prices.tiers] for prices in both] for model, both in memo.prices.items()
        },
        "last": memo.last and memo.last._asdict(),
        "balance": memo.balance.as_data(),
    }
    if not os.path.exists(path):
        _make_room(path)
    # Overwritten in place: a reader that finds it torn works everything out again.
    with open(path, "w", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(json.dumps(fields))


def _make_room(path: str) -> None:
    from pathlib import Path

    from better_compact.store.disk import make_private_folder

    make_private_folder(folder := Path(path).parent)
    for old in folder.iterdir():
        if old.stat().st_mtime < time.time() - _MEMO_SECONDS:
            old.unlink()
