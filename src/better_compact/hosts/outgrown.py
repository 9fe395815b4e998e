"""Under plans a history can grow to several windows, and its host alone can then neither send nor summarize it.

So when we step aside, such a session is compacted where its host keeps it.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from better_compact.errors import BetterCompactError, DoesNotFit
from better_compact.files.reading import read_session, reading_errors
from better_compact.files.rewriting import FileOptions
from better_compact.formats.conversation import Conversation
from better_compact.hosts import Host, session_folders
from better_compact.store import LastRequest, SessionRecord
from better_compact.store.folder import FolderStore

_FULL = 0.9
"""Above this share of its window, a history leaves no room for the next step."""


def shrink_outgrown(store: FolderStore, host: Host, *, used_since: float = 0) -> Iterator[str]:
    """Gives a line for the person about each session that needed it. One that fails does not stop the rest."""
    done = set[Path]()
    for record, last, window in _outgrown(store, used_since):
        path = host.session_named(record.trunk or record.id) or _kept_elsewhere(host, record)
        if path is None or path in done:
            continue
        done.add(path)
        try:
            if _shrink(store, host, path, last, window):
                yield f"{path} had outgrown its window. It is compacted now, so that {host.title} alone can open it."
        except (BetterCompactError, OSError) as error:
            retry = f"Then run `better-compact uninstall {host.name}`, which tries again."
            yield f"{path} has outgrown its window, and {host.title} alone cannot open it. {error} {retry}"


def outgrown_sessions(store: FolderStore) -> set[str]:
    """The ids of those that would not fit their windows with every compaction undone."""
    replayed = {record.trunk or record.id for record, _, _ in _outgrown(store, 0)}
    return replayed | {record.id for record in store.sessions.all() if _outgrew_its_cuts(store, record)}


def _outgrew_its_cuts(store: FolderStore, record: SessionRecord) -> bool:
    """A host that stores our cuts shows us no request. Its history fits as it stands, and may not once restored."""
    cuts = store.ledger.cuts(record.id) if record.active and not store.sessions.last_request(record.id) else []
    return bool(cuts) and cuts[-1].after + sum(cut.before - cut.after for cut in cuts) > cuts[-1].limit


def _kept_elsewhere(host: Host, record: SessionRecord) -> Path | None:
    """A person can tell a host to keep a session in any file."""
    path = Path(record.source)
    with suppress(BetterCompactError, OSError):
        if path.is_file() and not any(map(path.is_relative_to, session_folders())):
            return path if read_session(path).format.name == host.name else None
    return None


def _outgrown(store: FolderStore, used_since: float) -> list[tuple[SessionRecord, LastRequest, int]]:
    """By their last requests, the latest first. Their files may have been compacted since."""
    found = []
    for record in store.sessions.all():
        last = store.sessions.last_request(record.id) if record.active else None
        if last and last.at >= used_since and (plan := store.sessions.plan(record.active)):
            window = last.windows[1] or plan.window
            if last.calibration.real(last.sent + plan.tokens_saved) > window * _FULL:
                found.append((record, last, window))
    return sorted(found, key=lambda each: -each[1].at)


def _shrink(store: FolderStore, host: Host, path: Path, last: LastRequest, window: int) -> bool:
    def fits() -> bool:
        file = read_session(path)
        with reading_errors(path):
            tokens = Conversation(file.format, file.messages).history.tokens + file.overhead
        return last.calibration.real(tokens) <= window * _FULL

    if fits():
        return False
    # The usage in the file is that of compacted requests, so a compaction can take the history for smaller than it is.
    for target in (None, window // 2, window // 4):
        host.compact_closed(store, path, FileOptions(window=window, aggressive=True, target_tokens=target))
        if fits():
            return True
    raise DoesNotFit("What cannot be removed is too large. Choose a model with a larger window.")
