import pytest

from better_compact.hosts.claude_code.wrapper import once_closed
from better_compact.store.disk import LockHeld, locked


def test_a_lock_keeps_another_out_until_it_is_let_go(tmp_path):
    path = tmp_path / "new" / "a.lock"
    with locked(path), pytest.raises(LockHeld), locked(path, wait=0):
        pass
    with locked(path, wait=0):
        assert path.stat().st_mode & 0o077 == 0


def test_only_one_process_waits_for_a_session_to_close(tmp_path):
    with once_closed(tmp_path, "a") as first, once_closed(tmp_path, "a") as second, once_closed(tmp_path, "b") as other:
        assert (first, second, other) == (True, False, True)
