"""Every recorded Claude Code file compacts, loses nothing, and comes back."""

import pytest

from better_compact.core.history import Kind
from better_compact.store.folder import FolderStore
from support import corpus
from support.closed import cli, compact, contents, items, typed


@pytest.mark.parametrize("name", corpus.names("claude-code/*") + corpus.names("odd/cc-*"))
def test_it_compacts_both_ways_and_restores(name, tmp_path):
    path = corpus.unpack(name, tmp_path)
    original, before, prompts, records = path.read_bytes(), items(path), typed(path), contents(path, Kind.RECORD)
    for flags in ((), ("--aggressive",)):
        report = compact(path, *flags)
        assert report["format"] == "claude-code"
        assert report["compacted"] or flags or sum(item.tokens for item in before) < 25_000
        assert typed(path) == prompts
        assert set(records) <= set(contents(path, Kind.RECORD))
    in_view, archive = set(contents(path)), FolderStore().archive
    assert all(item.content in in_view or archive.text(item.ref) == item.content for item in before)
    cli("restore", path)
    assert path.read_bytes() == original
