"""What side models have written, by the hash of what they were shown, so that nothing is paid for twice."""

import json
from pathlib import Path

from better_compact.store.disk import make_private_folder, replace_file, store_errors

SUMMARY_VERSION = 1


class StoredSummaries:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "summaries"

    def get(self, key: str) -> str | None:
        """None for one that is missing, damaged or of a later version: it can be written again."""
        return _fields_in(self.folder / f"{key}.json").get("text")

    def put(self, key: str, text: str, transcript: str) -> None:
        data = json.dumps({"version": SUMMARY_VERSION, "transcript": transcript, "text": text}).encode()
        with store_errors(self._home):
            make_private_folder(self.folder)
            replace_file(self.folder / f"{key}.json", data, durable=False)

    def files_of(self, transcript: str) -> list[Path]:
        """What was written about this transcript, to be erased with it."""
        return [path for name, path in self.by_transcript() if name == transcript]

    def by_transcript(self) -> list[tuple[str, Path]]:
        return [(str(_fields_in(path).get("transcript", "unknown")), path) for path in self.folder.glob("*")]


def _fields_in(path: Path) -> dict[str, str]:
    try:
        fields = json.loads(path.read_bytes())
        return fields if fields["version"] == SUMMARY_VERSION and isinstance(fields["text"], str) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
