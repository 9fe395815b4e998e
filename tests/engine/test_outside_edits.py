"""What the model is told of a file that someone changes after a cut."""

import os
import time

import pytest

from better_compact import Compactor
from better_compact.core import markup
from better_compact.engine.outside_edits import news_since_cut
from better_compact.engine.session import Session
from better_compact.engine.workspace import Folder
from better_compact.formats.detection import format_named
from better_compact.store.folder import FolderStore
from support.steps import edit
from support.views import history_of, lines_in, looks, read_of

LINES = [f"rate_{n} = {n}" for n in range(100)]
MINE = "RATE_IN_PERCENT = 21"


@pytest.fixture
def after(tmp_path):
    """Cuts, gives the file these lines, and returns the notes. The agent's last step wrote line 71."""
    file, text = tmp_path.resolve() / "tax.py", "\n".join(LINES) + "\n"
    file.write_text(text.replace(LINES[70], MINE))
    history = history_of([read_of(file, text), *looks(30), edit(str(file), LINES[70], MINE)])
    sent = Compactor(window=200_000, workspace=tmp_path).prepare(history, "s", force=True).messages
    conversation = Session(FolderStore(), "s", format_named("anthropic")).conversation
    conversation.update(sent)
    kept = conversation.history

    def notes(change, later=()):
        cut_at = time.time()
        if lines := change(file.read_text().splitlines()):
            file.write_text("\n".join(lines) + "\n")
            os.utime(file, (cut_at + 1, cut_at + 1))
        else:
            file.unlink()
        news = news_since_cut(kept, [kept.items[at] for at in later], cut_at, Folder(file.parent))
        return [markup.outside_edit(*each) for each in news.edited]

    return notes


@pytest.mark.parametrize("at", [0, 40, 70, 99, 100])
@pytest.mark.parametrize("replaced", [0, 1])
def test_new_text_is_shown_at_its_place_with_little_else(after, at, replaced):
    (note,) = after(lambda lines: [*lines[:at], "THEIRS = 1", *lines[at + replaced :]])
    (view,) = markup.file_views_in(note)
    assert lines_in(view)[at + 1] == "THEIRS = 1" and len(lines_in(view)) < 12


def test_lines_that_were_removed_are_shown_by_their_neighbours(after):
    (note,) = after(lambda lines: lines[:40] + lines[50:])
    assert f"{LINES[39]}\n{LINES[50]}" in note


def test_a_file_that_is_gone_is_named(after):
    (note,) = after(lambda lines: [])
    assert "tax.py is gone" in note


def test_a_file_that_was_only_saved_again_is_not_mentioned(after):
    assert after(lambda lines: lines) == []


def test_a_file_that_the_host_follows_again_is_left_to_it(after):
    assert after(lambda lines: lines[1:], later=[-1]) == []


def test_a_huge_change_is_shown_in_part(after):
    (note,) = after(lambda lines: ["THEIRS " * 100] * 1_000)
    assert "THEIRS" in note and len(note) < 7_000
