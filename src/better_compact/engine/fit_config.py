"""The settings of `fit`, from the file that ochat reads."""

import json
import logging
import os
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn, Self

from better_compact.core.text import one_line
from better_compact.summaries.relevance import is_threshold

_NAME = "context_compaction.json"
_LARGEST = 1_000_000


@dataclass(frozen=True)
class FitConfig:
    """Constructing one reads no file and checks nothing."""

    context_limit: int = 20_000
    relevance_filtering: bool = False
    relevance_threshold: float = 0.5

    def is_valid(self) -> bool:
        return not self.problems()

    def problems(self) -> list[str]:
        limit = self.context_limit
        rules = {
            "context_limit": (type(limit) is int and limit > 0, "a positive integer"),
            "relevance_filtering": (isinstance(self.relevance_filtering, bool), "true or false"),
            "relevance_threshold": (is_threshold(self.relevance_threshold), "a number from 0 to 1"),
        }
        return [
            f"{name} must be {wanted}, not {one_line(repr(getattr(self, name)), 40)}"
            for name, (is_met, wanted) in rules.items()
            if not is_met
        ]

    @staticmethod
    def search_paths() -> list[Path]:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return [config / "ochat" / _NAME, Path.home() / ".ochat" / _NAME]

    @classmethod
    def load(cls, paths: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None = None) -> Self:
        """From the first valid file of `paths`, or of the search paths. The defaults if there is none.

        A file that exists and is skipped gets a warning on the `better_compact` logger.
        """
        paths = cls.search_paths() if paths is None else [paths] if isinstance(paths, str | os.PathLike) else paths
        for path in map(Path, paths):
            try:
                document = _document_in(path)
                config = cls(**{each.name: document[each.name] for each in fields(cls) if each.name in document})
                if not (cause := "; ".join(config.problems())):
                    return config
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                cause = f"it cannot be read ({error.strerror})"
            except json.JSONDecodeError as error:
                cause = f"it is not plain JSON, which has no comments or trailing commas ({error})"
            except UnicodeDecodeError:
                cause = "its encoding must be UTF-8"
            except RecursionError:
                cause = "it nests too deeply"
            except ValueError as error:
                cause = str(error)
            logging.getLogger("better_compact").warning("Skipped %s: %s.", path, cause)
        return cls()


def _document_in(path: Path) -> dict[str, Any]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST:
        raise ValueError(f"it must be a plain file of at most {_LARGEST:,} bytes")
    document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats, parse_constant=_refuse)
    if not isinstance(document, dict):
        raise ValueError("it must hold an object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the duplicate key {one_line(key, 40)!r}")
    return dict(pairs)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a finite number")
