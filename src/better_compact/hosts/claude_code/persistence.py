"""Whether a running Claude Code saves its session. Neither its plugin API nor its requests say, so its process does."""

import glob
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple

import psutil

from better_compact.core.text import to_bytes
from better_compact.errors import Warnings
from better_compact.hosts.claude_code.running import is_registered, pids_of
from better_compact.hosts.claude_code.sessions import config_folder, projects_folder
from better_compact.hosts.programs import own_command
from better_compact.store.folder import FolderStore
from better_compact.store.leases import UNSEEN, Lease, Process, end_leases, hold, holds_any

_FLAG, _VARIABLE = "--no-session-persistence", "CLAUDE_CODE_SKIP_PROMPT_HISTORY"
_POLL_SECONDS = 0.05


class Running(NamedTuple):
    process: Process
    saves_nothing: bool

    def branch_name(self, agent: str | None) -> str:
        """A run that saves nothing can resume a saved session. What it adds is archived apart, under this name."""
        return blake2b(to_bytes(f"{self.process} {agent}"), digest_size=6).hexdigest()


def calling_host() -> Running:
    """The one that started this process, whose environment has the variables of its settings too."""
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        while parent and not is_registered(parent.pid):
            parent = parent.parent()
        if parent:
            return Running(Process.of(parent.pid), _saves_nothing(parent.cmdline(), os.environ))
    return Running(UNSEEN, _saves_nothing([], os.environ))


def hold_for(host: Running, store: FolderStore, lease: Lease) -> None:
    """The host gives its plugins little time as it exits, and none if it is killed. So a process of ours waits too."""
    needs_watcher = host.saves_nothing and host.process != UNSEEN and not holds_any(store, host.process)
    hold(store, lease)
    if needs_watcher:
        command = own_command(str(store.home), json.dumps(host.process), module=__name__)
        quiet = subprocess.DEVNULL
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, cwd=store.home, start_new_session=True)


def _watch(store: FolderStore, host: Process) -> None:
    while not host.has_ended:
        time.sleep(_POLL_SECONDS)
    with Warnings(store.log).surviving():
        end_leases(store)


def lease_behind_proxy(session: str, conversation: str) -> Lease | None:
    """None for a session of another machine, or of another configuration folder."""
    lease = None
    for pid in pids_of(session, [config_folder()]):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if _saves_nothing(process.cmdline(), process.environ()):
                return Lease(conversation, Process.of(pid))
            lease = Lease(conversation, Process.of(pid), (str(projects_folder()), f"*/{glob.escape(session)}.jsonl"))
    return lease


def _saves_nothing(arguments: Sequence[str], environment: Mapping[str, str]) -> bool:
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return _FLAG in flags or environment.get(_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


if __name__ == "__main__":
    _watch(FolderStore(sys.argv[1]), Process(*json.loads(sys.argv[2])))
