"""The line that Claude Code draws under its prompt. It runs on every redraw, so it imports next to nothing."""

# pathlib alone would take a tenth of the time.
# ruff: noqa: PTH119

import json
import os
import sys
import time
from typing import Any

from better_compact.analysis.usage import count, text
from better_compact.core.ledger import weights_of
from better_compact.core.ledger_text import status_line
from better_compact.hosts.claude_code.status_memo import current_memo, prices_of

_LONGEST_INPUT = 1 << 20
_FOLLOWED_SECONDS = 10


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
    memo = current_memo(session, transcript)
    window = count(facts, "context_window", "context_window_size") or None
    if (last := memo.last) is None:
        return status_line(0, window, None, None, None) if window else ""

    tokens, balance, left = last.tokens + last.output, memo.balance, min(last.at + memo.ttl - time.time(), memo.ttl)
    for cut in (cut for cut in memo.cuts if cut.at > last.at):
        tokens, balance = cut.after, balance.after_cut(cut)
    # Claude Code tells of limits only on a subscription, where the price of a message is no figure of the person's.
    has_limits = bool(facts.get("rate_limits"))
    prices = None if has_limits else prices_of(memo, last, memo.ttl)
    weights = weights_of(memo.cuts, is_subscription=has_limits or memo.is_subscription)
    price = prices.at(tokens) if prices else None
    return status_line(tokens, window, left, price, balance if memo.cuts else None, weights=weights)


def _output_of(command: str, given: bytes) -> bytes:
    """The person's own status line, which Claude Code too would have run in a shell."""
    import subprocess

    try:
        done = subprocess.run(command, shell=True, input=given, stdout=subprocess.PIPE, timeout=_FOLLOWED_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout.rstrip(b"\r\n")
