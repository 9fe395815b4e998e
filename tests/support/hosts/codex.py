import json
import shlex
from pathlib import Path

from support.model_server import ToolCall, Tools

from .base import Host


def _shell(command: str) -> ToolCall:
    return ToolCall("exec_command", {"cmd": command, "login": False})


class Codex(Host):
    program = "codex"
    ready_text = "for shortcuts"
    tools = Tools(shell=_shell, read=lambda path: _shell(f"sed -n '1,2000p' {shlex.quote(str(path))}"))

    @property
    def config_dir(self) -> Path:
        return self.sandbox.home / ".codex"

    def session_files(self) -> list[Path]:
        """Oldest first."""
        return self._sessions_under(self.config_dir / "sessions", "**/rollout-*.jsonl")

    def _write_settings(self, url: str, window: int, model: str = "gpt-5.5", settings: str = "") -> None:
        """`settings` is TOML. Other models call their tools from JavaScript, so `tools` does not fit them."""
        self.sandbox.env["FAKE_KEY"] = "dummy"
        self.sandbox.run("git", "init", "--quiet")
        lines = [
            f'model = "{model}"',
            'model_provider = "fake"',
            f"model_context_window = {window}",
            'approval_policy = "never"',
            'sandbox_mode = "workspace-write"',
            "check_for_update_on_startup = false",
            "analytics.enabled = false",
            # The daemon would outlive the test, and plugins are fetched from the network.
            "features.daemon_auto_start = false",
            "features.plugins = false",
            # Answers the terminal UI's offer of a newer model.
            'notice.model_migrations."gpt-5.5" = "gpt-6-sol"',
            "tools.update_plan.enabled = true",
            f'projects.{json.dumps(str(self.sandbox.project))}.trust_level = "trusted"',
            settings,
            "[model_providers.fake]",
            'name = "fake"',
            f'base_url = "{url}/v1"',
            'wire_api = "responses"',
            'env_key = "FAKE_KEY"',
        ]
        self.sandbox.write(self.config_dir / "config.toml", "\n".join(lines) + "\n")

    def _prompt_arguments(self, text, flags, resume):
        return ["exec", *flags, *(["resume", "--last"] if resume else []), text]
