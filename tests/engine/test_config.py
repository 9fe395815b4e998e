"""ochat's configuration file."""

import math
import os
from pathlib import Path

import pytest

from better_compact import FitConfig


@pytest.fixture
def first(throwaway_home):
    return written(throwaway_home / ".config/ochat/context_compaction.json", '{"context_limit": 111}')


@pytest.fixture
def second(throwaway_home):
    return written(throwaway_home / ".ochat/context_compaction.json", '{"relevance_filtering": true}')


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_defaults_read_no_file(first):
    assert FitConfig() == FitConfig(context_limit=20_000, relevance_filtering=False, relevance_threshold=0.5)


def test_missing_files_give_the_defaults_in_silence(caplog):
    assert FitConfig.load() == FitConfig()
    assert not caplog.records


def test_first_file_wins_whole(first, second):
    assert FitConfig.load() == FitConfig(context_limit=111)


def test_xdg_config_home_takes_the_place_of_dot_config(first, second, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert FitConfig.load() == FitConfig(relevance_filtering=True)

    written(tmp_path / "ochat/context_compaction.json", '{"relevance_threshold": 1}')
    assert FitConfig.load() == FitConfig(relevance_threshold=1)

    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    assert FitConfig.load() == FitConfig(context_limit=111)


def test_explicit_paths_replace_the_search(first, second, tmp_path):
    assert FitConfig.load([tmp_path / "absent", str(second), first]) == FitConfig(relevance_filtering=True)
    assert FitConfig.load(second) == FitConfig(relevance_filtering=True)
    assert FitConfig.load([]) == FitConfig()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unknown_keys_and_windows_habits_are_accepted(first, encoding, caplog):
    first.write_bytes('\r\n{\r\n "context_limit": 5,\r\n "später": [null]\r\n}\r\n'.encode(encoding))

    assert FitConfig.load() == FitConfig(context_limit=5)
    assert not caplog.records


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not plain JSON"),
        (b'{"context_limit": 5} // small', "comments"),
        (b"[]", "must hold an object"),
        (b'{"context_limit": 5, "context_limit": 5}', "duplicate key 'context_limit'"),
        (b'{"other": 1, "other": 2}', "duplicate key 'other'"),
        (b'{"context_limit": 0}', "context_limit must be a positive integer, not 0"),
        (b'{"context_limit": 5.5}', "positive integer"),
        (b'{"context_limit": "5"}', "positive integer"),
        (b'{"context_limit": true}', "positive integer"),
        (b'{"context_limit": null}', "positive integer"),
        (b'{"relevance_filtering": 1}', "true or false"),
        (b'{"relevance_threshold": 1.01}', "from 0 to 1"),
        (b'{"relevance_threshold": 1e999}', "from 0 to 1"),
        (b'{"relevance_threshold": NaN}', "not a finite number"),
        (b'{"note": "\xe9"}', "UTF-8"),
        pytest.param(b"[" * 500_000, "nests too deeply", id="deep"),
        pytest.param(b" " * 1_000_001, "at most", id="large"),
    ],
)
def test_bad_file_is_skipped_with_its_cause(first, second, content, cause, caplog):
    first.write_bytes(content)

    assert FitConfig.load() == FitConfig(relevance_filtering=True)
    (warning,) = caplog.messages
    assert str(first) in warning
    assert cause in warning


@pytest.mark.parametrize(
    ("make", "cause"),
    [(Path.mkdir, "plain file"), (os.mkfifo, "plain file"), (lambda path: path.symlink_to(path), "cannot be read")],
)
def test_unreadable_file_is_skipped_with_its_cause(first, second, make, cause, caplog):
    first.unlink()
    make(first)

    assert FitConfig.load() == FitConfig(relevance_filtering=True)
    assert cause in caplog.text


def test_constructed_configuration_can_be_checked():
    assert FitConfig(1, True, 0).is_valid()
    assert not FitConfig(context_limit=-1).is_valid()
    assert FitConfig(relevance_threshold=math.nan).problems() == [
        "relevance_threshold must be a number from 0 to 1, not nan"
    ]
