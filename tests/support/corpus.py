"""Recorded transcripts, kept outside the repository in ../shared/corpus. Tests that need them skip without them."""

import lzma
from pathlib import Path

import pytest

from support.sandbox import REPO

CORPUS = REPO.parent / "shared" / "corpus"


def names(pattern: str = "*/*") -> list:
    """Parameters such as "pi/NAME.jsonl" for the files that match, or one skipped parameter if none does."""
    found = sorted(path.relative_to(CORPUS).as_posix().removesuffix(".xz") for path in CORPUS.glob(f"{pattern}.xz"))
    return found or [pytest.param(pattern, marks=pytest.mark.skip(reason=_absent(pattern)))]


def unpack(name: str, folder: Path) -> Path:
    """Decompress one transcript into `folder`, and return its path."""
    source = CORPUS / f"{name}.xz"
    if not source.exists():
        pytest.skip(_absent(name))
    folder.mkdir(parents=True, exist_ok=True)
    copy = folder / source.stem
    copy.write_bytes(lzma.decompress(source.read_bytes()))
    return copy


def _absent(name: str) -> str:
    return f"no recorded transcript {name} in ../shared/corpus"
