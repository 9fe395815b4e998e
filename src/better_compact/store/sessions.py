"""What is remembered of each session: its transcript, its latest plans and its last request."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from better_compact.history.text import to_bytes
from better_compact.plan.model import Plan
from better_compact.store.disk import make_private_folder, open_private, replace_file, store_errors

SESSION_VERSION = 1
PLANS_KEPT = 3
BRANCH_MARK = "~"
"""A session named "ID~more" is one of the conversations, such as a subagent's, that a client calls ID."""
_PULSE_BYTES = 512


class SessionRecord(NamedTuple):
    id: str
    transcript: str
    """The name of its transcript, which a fork shares with its parent."""
    project: str
    source: str = ""
    """The host's file for the session, where there is one."""
    plans: tuple[str, ...] = ()
    """Newest first. The older ones serve when the conversation is wound back."""
    active: str = ""
    copies: tuple[str, ...] = ()
    """Other files that hold its refs."""

    def held_by(self, file: str) -> "SessionRecord":
        """With `file` as its source, or among its copies while the source is still there."""
        files = [*(path for path in (self.source, *self.copies) if path and Path(path).exists()), file]
        source, *copies = dict.fromkeys(files)
        return self._replace(source=source, copies=tuple(copies))


class Pulse(NamedTuple):
    """The last request. Losing it costs one chance to cut for free, and the calibration."""

    at: float
    model: str
    sent: int
    """Our estimate of what was sent."""
    calibration: tuple[float, ...]


def key_of(session: str) -> str:
    """A file name for any id."""
    legible = re.sub(r"[^A-Za-z0-9]+", "-", session).strip("-")[:8] or "session"
    return f"{legible}-{blake2b(to_bytes(session), digest_size=6).hexdigest()}"


class Sessions:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "sessions"
        self.plan_folder = home / "plans"

    def get(self, session: str) -> SessionRecord | None:
        return _record_in(self.folder / f"{key_of(session)}.json")

    def all(self) -> Iterator[SessionRecord]:
        return filter(None, map(_record_in, sorted(self.folder.glob("*.json"))))

    def unreadable(self) -> list[Path]:
        return [path for path in sorted(self.folder.glob("*.json")) if _record_in(path) is None]

    def put(self, record: SessionRecord, plan: Plan | None = None) -> SessionRecord:
        """Store the record, with `plan` as its active plan if given. Neither is flushed: both can be made again."""
        key, dropped = key_of(record.id), tuple[str, ...]()
        with store_errors(self._home):
            if plan:
                name = f"{plan.digest}.{key}.{blake2b(plan.serialized, digest_size=4).hexdigest()}"
                make_private_folder(self.plan_folder)
                replace_file(self.plan_folder / name, zlib.compress(plan.serialized, 1), durable=False)
                names = tuple(dict.fromkeys((name, *record.plans)))
                record, dropped = record._replace(plans=names[:PLANS_KEPT], active=name), names[PLANS_KEPT:]
            make_private_folder(self.folder)
            data = json.dumps({"version": SESSION_VERSION, **record._asdict()}).encode()
            replace_file(self.folder / f"{key}.json", data, durable=False)
            for name in dropped:
                (self.plan_folder / name).unlink(missing_ok=True)
        return record

    def plan(self, name: str) -> Plan | None:
        """None for a plan that is gone or damaged."""
        try:
            return Plan.parse(zlib.decompress((self.plan_folder / name).read_bytes()))
        except (OSError, ValueError, zlib.error):
            return None

    def plans_for(self, digests: Iterable[str]) -> Iterator[Plan]:
        """Any session's plans for content with one of these hashes. This is how a fork finds its parent's."""
        if self.plan_folder.is_dir():
            wanted = set(digests)
            with store_errors(self._home):
                names = [path.name for path in self.plan_folder.iterdir() if path.name.partition(".")[0] in wanted]
            yield from filter(None, map(self.plan, names))

    def pulse(self, session: str) -> Pulse | None:
        try:
            fields = _fields_in(self.folder / f"{key_of(session)}.pulse")
            return Pulse(float(fields["at"]), fields["model"], int(fields["sent"]), tuple(fields["calibration"]))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put_pulse(self, session: str, pulse: Pulse) -> None:
        data = json.dumps({"version": SESSION_VERSION, **pulse._asdict()}).encode()
        with store_errors(self._home):
            make_private_folder(self.folder)
            # Overwritten in place: this happens on every request, and a rename can cost a flush.
            descriptor = open_private(f"{self.folder}/{key_of(session)}.pulse", os.O_WRONLY | os.O_CREAT)
            try:
                os.write(descriptor, data.ljust(_PULSE_BYTES))
            finally:
                os.close(descriptor)


def _fields_in(path: Path) -> dict[str, Any]:
    fields = json.loads(path.read_bytes())
    if not isinstance(fields, dict) or fields.pop("version", None) != SESSION_VERSION:
        raise ValueError("unknown version")
    return fields


def _record_in(path: Path) -> SessionRecord | None:
    try:
        fields = _fields_in(path)
        return SessionRecord(**{**fields, "plans": tuple(fields["plans"]), "copies": tuple(fields.get("copies", ()))})
    except (OSError, ValueError, KeyError, TypeError):
        return None
