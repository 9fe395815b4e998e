"""The installed copy of the plugin. It loads from Claude Code's `skills` folder, with no change to any setting."""

import json
import os
import shlex
import shutil
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.hosts.claude_code.sessions import config_folder
from better_compact.hosts.programs import own_command
from better_compact.settings.jsonc import edit_file, read_file

PLUGIN = Path(__file__).with_name("plugin")
NAME = "better-compact"
_MANIFEST, _SERVERS, _LAUNCHER = ".claude-plugin/plugin.json", ".mcp.json", f"bin/{NAME}"
_SHIPPED = (_MANIFEST, "hooks/*", "commands/*")
_LAUNCHING = """\
#!/bin/sh
# The plugin that was installed: {release}
[ -x {python} ] && exec {command} "$@"
# That Python has moved. This file is on the PATH too, and a relative folder there would be the project's.
set -f
IFS=:
for folder in $PATH; do
  program=$folder/better-compact
  case $folder in /*) [ -x "$program" ] && [ ! "$program" -ef "$0" ] && exec "$program" "$@" ;; esac
done
echo {python} "is gone, and no better-compact is on the PATH" >&2
exit 127
"""


def folder() -> Path:
    return config_folder() / "skills" / NAME


def exists() -> bool:
    try:
        return read_file(folder() / _MANIFEST).get("name") == NAME
    except InvalidInput:
        return (folder() / _LAUNCHER).is_file()


def write() -> bool:
    """Returns whether anything changed."""
    changed = [name for name, text in _files().items() if _write(folder() / name, text)]
    (folder() / _LAUNCHER).chmod(0o700)
    return bool(changed)


def remove() -> None:
    # Claude Code writes these two into a plugin's folder when it loads it.
    shutil.rmtree(folder() / ".claude-plugin/types", ignore_errors=True)
    for name in ("tsconfig.json", *reversed(_files())):
        (folder() / name).unlink(missing_ok=True)
        with suppress(OSError):
            (folder() / name).parent.rmdir()
    with suppress(OSError):
        folder().rmdir()


def refresh(*, is_broken: bool = False) -> bool:
    """Brings the copy up to this release, and returns whether there is such a copy.

    A copy that another interpreter runs belongs to that one's release. One of this release keeps the person's changes,
    unless it `is_broken`.
    """
    with suppress(OSError, ValueError, InvalidInput):
        launcher = (folder() / _LAUNCHER).read_text("utf-8")
        if shlex.join(own_command()) in launcher:
            if is_broken or _release() not in launcher:
                write()
            return True
    return False


def is_current() -> bool:
    paths = {folder() / name: text for name, text in _shipped().items()}
    return all(path.is_file() and path.read_bytes() == text.encode() for path, text in paths.items())


def pinned_command() -> list[str] | None:
    """How the copy starts us. None if it is damaged."""
    try:
        server = read_file(folder() / _SERVERS)["mcpServers"]["archive"]
        return [server["command"], *server["args"][:-1]]
    except (LookupError, TypeError, InvalidInput):
        return None


def _shipped() -> dict[str, str]:
    paths = (path for pattern in _SHIPPED for path in sorted(PLUGIN.glob(pattern)))
    return {path.relative_to(PLUGIN).as_posix(): path.read_text("utf-8") for path in paths}


def _release() -> str:
    """A version number would not tell one commit's plugin from the next."""
    return blake2b(json.dumps(_shipped()).encode(), digest_size=8).hexdigest()


def _files() -> dict[str, str]:
    """The shipped plugin, pinned to this interpreter. The host puts `bin` on its shell's PATH."""
    command = own_command()
    servers = read_file(PLUGIN / _SERVERS)
    program = [str(folder() / _LAUNCHER)] if os.name == "posix" else command
    servers["mcpServers"]["archive"] = {"command": program[0], "args": [*program[1:], "mcp"]}
    return {
        **_shipped(),
        _SERVERS: json.dumps(servers, indent=2) + "\n",
        _LAUNCHER: _LAUNCHING.format(python=shlex.quote(command[0]), command=shlex.join(command), release=_release()),
    }


def _write(path: Path, text: str) -> bool:
    return edit_file(path, lambda _: text)
