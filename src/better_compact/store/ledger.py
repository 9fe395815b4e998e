"""The ledger of cuts: its two stored formats, and how a folder and a replay keep it."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from better_compact.core.glance import memo_of
from better_compact.core.ledger import Balance, Cut
from better_compact.store import Ledger, key_of
from better_compact.store.disk import make_private_folder, open_private, store_errors

_BALANCE_BYTES = 256
_DAMAGE = (KeyError, TypeError, OverflowError, RecursionError)


def encode_cut(cut: Cut) -> bytes:
    sizes = {"before": cut.before, "after": cut.after, "fixed": cut.fixed, "limit": cut.limit}
    return json.dumps({"version": 1, "at": cut.at, "reason": cut.reason, **sizes, "spent": cut.spent}).encode()


def decode_cut(data: bytes) -> Cut:
    """Raises ValueError for anything but a version that it knows, as `decode_balance` does."""
    try:
        fields = _version_1(data)
        before, after, fixed, limit = (int(fields[name]) for name in ("before", "after", "fixed", "limit"))
        return Cut(float(fields["at"]), str(fields["reason"]), before, after, fixed, limit, float(fields["spent"]))
    except _DAMAGE as error:
        raise ValueError(f"it is damaged ({error!r})") from error


def encode_balance(balance: Balance) -> bytes:
    sizes = {"unsent": balance.unsent, "spared": balance.spared, "fixed": balance.fixed, "limit": balance.limit}
    return json.dumps({"version": 1, "saved": balance.saved, **sizes, "is_rewriting": balance.is_rewriting}).encode()


def decode_balance(data: bytes) -> Balance:
    try:
        fields = _version_1(data)
        unsent, spared, fixed, limit = (int(fields[name]) for name in ("unsent", "spared", "fixed", "limit"))
        return Balance(float(fields["saved"]), unsent, spared, fixed, limit, bool(fields["is_rewriting"]))
    except _DAMAGE as error:
        raise ValueError(f"it is damaged ({error!r})") from error


def _version_1(data: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(data)
    if fields["version"] != 1:
        raise ValueError("it was written by a later release")
    return fields


class FolderLedger(Ledger):
    """Its files lie beside the session's record, and are erased with it."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "sessions"

    def path_of(self, session: str) -> Path:
        """The file of its cuts, which only ever grows."""
        return self.folder / f"{key_of(session)}.cuts"

    def cuts(self, session: str) -> list[Cut]:
        cuts = []
        for line in self._read(session, "cuts").splitlines():
            with suppress(ValueError):
                cuts.append(decode_cut(line))
        return cuts

    def add(self, session: str, cut: Cut) -> None:
        # The line break comes first, so that a line that a crash has torn takes no other with it.
        self._write(session, "cuts", b"\n" + encode_cut(cut), os.O_APPEND)

    def balance(self, session: str) -> Balance | None:
        try:
            return decode_balance(self._read(session, "balance"))
        except ValueError:
            return None

    def put_balance(self, session: str, balance: Balance) -> None:
        # Overwritten in place: this happens on every request, and a rename can cost a flush.
        self._write(session, "balance", encode_balance(balance).ljust(_BALANCE_BYTES))

    def erase(self, session: str) -> None:
        own = self.path_of(session)
        with store_errors(self._home):
            for path in (own, own.with_suffix(".balance"), self._home / memo_of(session)):
                path.unlink(missing_ok=True)

    def _read(self, session: str, suffix: str) -> bytes:
        try:
            return (self.folder / f"{key_of(session)}.{suffix}").read_bytes()
        except OSError:
            return b""

    def _write(self, session: str, suffix: str, data: bytes, flags: int = 0) -> None:
        with store_errors(self._home):
            make_private_folder(self.folder)
            descriptor = open_private(f"{self.folder}/{key_of(session)}.{suffix}", os.O_WRONLY | os.O_CREAT | flags)
            try:
                os.write(descriptor, data)
            finally:
                os.close(descriptor)


class ScratchLedger(Ledger):
    def __init__(self) -> None:
        self._cuts: defaultdict[str, list[Cut]] = defaultdict(list)
        self._balances: dict[str, Balance] = {}

    def cuts(self, session: str) -> list[Cut]:
        return list(self._cuts[session])

    def add(self, session: str, cut: Cut) -> None:
        self._cuts[session].append(cut)

    def balance(self, session: str) -> Balance | None:
        return self._balances.get(session)

    def put_balance(self, session: str, balance: Balance) -> None:
        self._balances[session] = balance

    def erase(self, session: str) -> None:
        self._cuts.pop(session, None)
        self._balances.pop(session, None)
