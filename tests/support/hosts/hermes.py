import json
from pathlib import Path

from support.model_server import ToolCall, Tools

from .base import Host


class Hermes(Host):
    program = "hermes"
    ready_text = "/help for commands"
    tools = Tools(
        shell=lambda command: ToolCall("terminal", {"command": command}),
        read=lambda path: ToolCall("read_file", {"path": str(path)}),
    )

    @property
    def config_dir(self) -> Path:
        return self.sandbox.home / ".hermes"

    def _write_settings(self, url: str, window: int, api: str = "chat_completions", model: str = "scripted") -> None:
        # Hermes fetches lists of models and looks for updates. The scripted server refuses to tunnel those.
        self.sandbox.env |= {"HTTPS_PROXY": self.server.url, "HERMES_DISABLE_LAZY_INSTALLS": "1"}
        base_url = url if api == "anthropic_messages" else f"{url}/v1"
        provider = {"name": "fake", "base_url": base_url, "api_key": "dummy", "api_mode": api}
        config = {
            "model": {"provider": "custom:fake", "default": model, "context_length": window},
            "custom_providers": [provider],
            "security": {"tirith_enabled": False},
            "memory": {"nudge_interval": 0},
            "skills": {"creation_nudge_interval": 0},
        }
        lines = (f"{key}: {json.dumps(value)}\n" for key, value in config.items())
        self.sandbox.write(self.config_dir / "config.yaml", "".join(lines))

    def _prompt_arguments(self, text, flags, resume):
        return ["chat", "--quiet", *flags, *(["--continue"] if resume else []), "--query", text]
