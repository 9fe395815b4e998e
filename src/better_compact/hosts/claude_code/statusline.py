"""The line that Claude Code draws under its prompt. It runs on every redraw, so it imports next to nothing.

A memo for each session holds what is slow to find: the model's prices, our cuts, and how far the file has been read.
Only a new model or a new cut loads the store and the table of prices.
"""


# pathlib alone would take a tenth of the time.
# ruff: noqa: PTH110, PTH111, PTH113, PTH116, PTH118, PTH119, PTH123

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

from better_compact.analysis.usage import Reply, count, text
from better_compact.core.ledger import Balance, Cut, Refetched, Request, settle, weights_of
from better_compact.core.ledger_text import memo_of, status_line
from better_compact.core.prices import LONG_TTL, SHORT_TTL, Prices, Tier, Use
from better_compact.hosts.claude_code.subscription import has_subscription
from better_compact.hosts.claude_code.usage import reply_in

_VERSION = 2
_LONGEST_INPUT = 1 << 20
_TAIL_BYTES = 1 << 16
_MEMO_SECONDS = 30 * 86_400
_FOLLOWED_SECONDS = 10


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


def draw(follow: str | None = None) -> None:
    """From the JSON that Claude Code writes to standard input. `follow` is a command whose output goes first."""
    given = sys.stdin.buffer.read(_LONGEST_INPUT)
    try:
        facts = json.loads(given.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        facts = None
    if type(facts) is not dict:
        sys.exit("Claude Code runs this with JSON on standard input. To add it: better-compact statusline --install")
    lines = [_output_of(follow, given) if follow else b"", _line(facts).encode()]
    sys.stdout.buffer.write(b"\n".join(filter(None, lines)) + b"\n")


def _line(facts: dict[str, Any]) -> str:
    transcript = text(facts.get("transcript_path"))
    session = text(facts.get("session_id")) or os.path.basename(transcript).removesuffix(".jsonl")
    path = _memo_path(session)
    known = memo = _read_memo(path)
    with suppress(OSError, ValueError):
        memo = _caught_up(memo, session, transcript)
    if memo != known:
        with suppress(OSError):
            _write_memo(path, memo)
    window = count(facts, "context_window", "context_window_size") or None
    if (last := memo.last) is None:
        return status_line(0, window, None, None, None) if window else ""

    tokens, balance, left = last.tokens + last.output, memo.balance, min(last.at + memo.ttl - time.time(), memo.ttl)
    for cut in (cut for cut in memo.cuts if cut.at > last.at):
        tokens, balance = cut.after, balance.after_cut(cut)
    # Claude Code tells of limits only on a subscription, where the price of a message is no figure of the person's.
    has_limits = bool(facts.get("rate_limits"))
    prices = None if has_limits else _prices_of(memo, last, memo.ttl)
    weights = weights_of(memo.cuts, is_subscription=has_limits or memo.is_subscription)
    price = prices.at(tokens) if prices else None
    return status_line(tokens, window, left, price, balance if memo.cuts else None, weights=weights)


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
    request = Request(reply.at, reply.tokens, is_cold, _prices_of(memo, reply, ttl), reply.output)
    cuts = [cut for cut in memo.cuts if not last or cut.at > last.at]
    return memo._replace(last=reply, ttl=ttl, balance=settle(cuts, [request], memo.balance, last.tokens if last else 0))


def _priced_as(reply: Reply) -> str:
    return f"{reply.model} {reply.speed}"


def _prices_of(memo: Memo, reply: Reply, ttl: int) -> Prices | None:
    both = memo.prices.get(_priced_as(reply))
    return both[ttl == LONG_TTL] if both else None


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


# What is slow.


def _afresh(session: str, prices: dict[str, list[Prices]]) -> Memo:
    from better_compact.store import default_home
    from better_compact.store.folder import FolderLedger

    ledger = FolderLedger(default_home().expanduser().absolute())
    path = str(ledger.path_of(session))
    return Memo(path, _size_of(path), tuple(ledger.cuts(session)), prices)


def _listed_prices(reply: Reply) -> list[Prices]:
    from better_compact.formats.models import list_prices

    short, long = (list_prices(reply.model, ttl, reply.speed) for ttl in (SHORT_TTL, LONG_TTL))
    return [short, long] if short and long else []


def _output_of(command: str, given: bytes) -> bytes:
    """The person's own status line, which Claude Code too would have run in a shell."""
    import subprocess

    try:
        done = subprocess.run(command, shell=True, input=given, stdout=subprocess.PIPE, timeout=_FOLLOWED_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout.rstrip(b"\r\n")


# The memo's file. It holds figures and no text of the session, and is made again if it is lost.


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
