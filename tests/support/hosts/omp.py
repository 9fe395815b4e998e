from pathlib import Path

from support.model_server import ToolCall, Tools

from .base import Host
from .pi import provider


class Omp(Host):
    program = "omp"
    ready_text = "scripted"
    tools = Tools(
        shell=lambda command: ToolCall("bash", {"command": command}),
        read=lambda path: ToolCall("read", {"path": str(path)}),
    )

    @property
    def config_dir(self) -> Path:
        return self.sandbox.home / ".omp" / "agent"

    def session_files(self) -> list[Path]:
        """Oldest first."""
        return self._sessions_under(self.config_dir / "sessions", "*/*.jsonl")

    def _write_settings(
        self,
        url: str,
        window: int,
        api: str = "anthropic-messages",
        model_fields: dict | None = None,
        settings: dict | None = None,
    ) -> None:
        # Without `auth`, tool names go out with an underscore in front. JSON is valid YAML.
        fake = provider(url, window, api, **(model_fields or {})) | {"auth": "apiKey"}
        self.sandbox.write(self.config_dir / "models.yml", {"providers": {"fake": fake}})
        defaults = {
            "modelRoles": {"default": "fake/scripted"},
            "startup": {"setupWizard": False, "checkUpdate": False},
            "marketplace": {"autoUpdate": "off"},
            # It would look for these model servers on their usual local ports.
            "disabledProviders": ["ollama", "llama.cpp", "lm-studio"],
        }
        self.sandbox.write(self.config_dir / "config.yml", defaults | (settings or {}))

    def _prompt_arguments(self, text, flags, resume):
        return [*(["-c"] if resume else []), *flags, "-p", text]
