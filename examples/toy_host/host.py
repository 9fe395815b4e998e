"""What `install`, `uninstall` and `doctor` need. The registry finds it as `HOST` in this module."""

from pathlib import Path

from better_compact.hosts import Finding, Host

LOADER = "from toy_host.plugin import register\n"


class Toy(Host):
    name = program = "toy"
    title = "Toy"
    tested_version = "1.0.0"

    def install(self) -> list[str]:
        self._plugin.parent.mkdir(parents=True, exist_ok=True)
        self._plugin.write_text(LOADER)
        return [f"Installed Better Compact for Toy in {self._plugin}."]

    def uninstall(self) -> list[str]:
        self._plugin.unlink(missing_ok=True)
        return ["Removed Better Compact from Toy."]

    def is_installed(self) -> bool:
        return self._plugin.is_file()

    def check(self) -> list[Finding]:
        if self._plugin.read_text() != LOADER:
            return [Finding(f"{self._plugin} was changed.", "Run `better-compact install toy`.")]
        return [Finding(f"Toy loads {self._plugin}.")]

    def session_files(self, project: Path) -> list[Path]:
        return []

    @property
    def _plugin(self) -> Path:
        return Path.home() / ".toy" / "plugins" / "better-compact.py"


HOST = Toy()
