"""Puts a shim where its host loads it, pinned to this interpreter, and checks that it reaches Python."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from better_compact import __version__
from better_compact.engine.recall import TOOL_DESCRIPTION, TOOL_NAME, TOOL_PARAMETERS
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.hosts import Finding
from better_compact.hosts.bridge.protocol import decode, encode
from better_compact.hosts.programs import ask, own_command
from better_compact.settings.jsonc import edit_file

_CLIENT = Path(__file__).with_name("shim")
FALLBACK = ("better-compact", "--plugin")
"""Found on the PATH when the pinned interpreter has moved. The child's module follows."""
_PIN = "installed.mjs"
_PIN_OPENING = "// Written by `better-compact install`.\nexport default "


@dataclass(frozen=True)
class Shim:
    """The files are copied, so that the host still starts when the package has moved or gone."""

    child: str
    """The module that calls `child.serve`."""
    source: Path
    """The folder of the host's own `.mjs` files."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of `installed.mjs`, for what the shim must know before Python runs."""
    generated: Mapping[str, str] = field(default_factory=dict)
    """Further files, such as a package.json, by name."""
    shared: Path | None = None
    """A folder of modules that several hosts' shims import."""

    def install(self, folder: Path) -> bool:
        """True if anything changed."""
        if not self.is_installed(folder) and any(folder.glob("[!.]*")):
            raise InvalidInput(f"{folder} holds something else. Nothing was changed. Move it away and retry.")
        return any([_write(folder / name, text) for name, text in self._files(folder).items()])  # noqa: C419

    def uninstall(self, folder: Path) -> bool:
        """True if it was there. Files that are not ours stay."""
        if not self.is_installed(folder):
            return False
        for name in reversed(self._files(folder)):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
        return True

    def is_installed(self, folder: Path) -> bool:
        return (folder / _PIN).is_file()

    def refresh(self, folder: Path) -> None:
        """Bring a copy that runs this interpreter up to this release, for the host's next start."""
        if _pinned_command(folder) == self.command(folder):
            self.install(folder)

    def check(self, folder: Path, host: str) -> list[Finding]:
        """Starts the pinned interpreter as the shim would."""
        remedy = f"Run `better-compact install {host}`."
        command = _pinned_command(folder)
        if command is None:
            return [Finding(f"The plugin in {folder} is missing or damaged.", remedy)]
        if missing := [name for name in self._files(folder) if not (folder / name).is_file()]:
            return [Finding(f"The plugin in {folder} lacks {', '.join(missing)}.", remedy)]
        # Without the folder, the child leaves the copy as it is.
        if fault := _fault_in(command[:-1]):
            spare = _pinned_command(folder, "fallback")
            if spare and (program := shutil.which(spare[0])) and not _fault_in([program, *spare[1:]]):
                return [Finding(f"The plugin cannot reach Python at {command[0]}, and uses {program} instead.")]
            return [Finding(f"The plugin cannot reach Python at {command[0]}: {fault}", remedy)]
        # A copy that another interpreter runs belongs to that one's release.
        if command == self.command(folder) and (stale := self._differing(folder)):
            return [Finding(f"The plugin in {folder} differs from this release in {', '.join(stale)}.", remedy)]
        return [Finding(f"The plugin in {folder} reaches Python at {command[0]}.")]

    def command(self, folder: Path) -> list[str]:
        return own_command(str(folder), module=self.child)

    def _differing(self, folder: Path) -> list[str]:
        return [name for name, text in self._files(folder).items() if (folder / name).read_bytes() != text.encode()]

    def _files(self, folder: Path) -> dict[str, str]:
        recall = {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": TOOL_PARAMETERS}
        commands = {"command": self.command(folder), "fallback": [*FALLBACK, self.child]}
        pin = json.dumps({"version": __version__, **commands, "recall": recall, **self.constants}, indent=2)
        modules = [path for each in (_CLIENT, self.shared, self.source) if each for path in sorted(each.glob("*.mjs"))]
        return {
            _PIN: f"{_PIN_OPENING}{pin}\n",
            **{path.name: path.read_text("utf-8") for path in modules},
            **self.generated,
        }


def _write(path: Path, text: str) -> bool:
    return edit_file(path, lambda _: text)


def _pinned_command(folder: Path, key: str = "command") -> list[str] | None:
    try:
        python, *arguments = json.loads((folder / _PIN).read_text("utf-8").removeprefix(_PIN_OPENING))[key]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return [python, *arguments]


def _fault_in(command: list[str]) -> str:
    answer = ask(command, encode(id=1, method="hello").decode())
    with suppress(BetterCompactError):
        if "result" in decode(answer.output.encode()):
            return ""
    return answer.last_words or "it speaks another protocol."
