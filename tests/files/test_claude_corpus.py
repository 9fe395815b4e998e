"""Every recorded Claude Code file compacts, loses nothing, and comes back."""

import pytest

from better_compact.core.history import Kind
from better_compact.files.reading import read_session
from better_compact.hosts.claude_code.format import is_prompt
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore
from support import corpus
from support.closed import cli, compact, contents, items, typed


@pytest.mark.parametrize("name", corpus.names("claude-code/*") + corpus.names("odd/cc-*"))
@pytest.mark.extended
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
    assert all(item.content in in_view or archive.text(item.ref, EVERYWHERE) == item.content for item in before)
    cli("restore", path)
    assert path.read_bytes() == original


def test_with_no_flag_at_most_two_fifths_of_the_large_sessions_are_left(tmp_path):
    names = [name for name in corpus.names("claude-code/*") if isinstance(name, str)] or pytest.skip("no corpus")
    before = after = 0
    for path in (corpus.unpack(name, tmp_path) for name in names):
        tokens = sum(item.tokens for item in items(path)) if path.stat().st_size > 1_000_000 else 0
        if tokens > 100_000:
            old = read_session(path).messages
            compact(path)
            new = {line["uuid"] for line in read_session(path).messages}
            # /rewind finds a prompt's code by its uuid.
            assert [line["uuid"] for line in old if is_prompt(line) and line["uuid"] not in new] == []
            before, after = before + tokens, after + sum(item.tokens for item in items(path))
    # The host adds a frame to each message and call, and by its count 0.32 of ours was 0.407.
    assert 0 < after <= 0.305 * before
