import json
import os
from pathlib import Path

from support.model_server import ToolCall, Tools

from .base import MAX_OUTPUT, Host

SEES_PICTURES = {"input": ["text", "image"], "output": ["text"]}


class OpenCode(Host):
    program = "opencode"
    ready_text = "Ask anything"
    tools = Tools(
        shell=lambda command: ToolCall("bash", {"command": command, "description": "Run a command"}),
        read=lambda path: ToolCall("read", {"filePath": str(path)}),
    )

    @property
    def config_dir(self) -> Path:
        return self.sandbox.home / ".config" / "opencode"

    @property
    def database(self) -> Path:
        return self.sandbox.home / ".local/share/opencode/opencode.db"

    def use_settings(self, **settings) -> Path:
        """Better Compact's settings for OpenCode."""
        return self.sandbox.write(self.config_dir / "better-compact.json", settings)

    def add_model(self, provider: str, *, sdk: str = "@ai-sdk/anthropic", **model) -> tuple[str, str]:
        """One more provider, whose model is like the first but for these fields."""
        config = json.loads((path := self.config_dir / "opencode.json").read_text())
        first = config["provider"]["fake"]
        config["provider"][provider] = first | {"npm": sdk, "models": {"scripted": first["models"]["scripted"] | model}}
        config["enabled_providers"].append(provider)
        self.sandbox.write(path, config)
        return provider, "scripted"

    def skip_plugin_install(self, config_dir: Path) -> None:
        """Make a config folder look installed. Otherwise, with a plugin there, startup waits for npm."""
        (config_dir / "node_modules").mkdir(parents=True, exist_ok=True)
        lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        self.sandbox.write(config_dir / "package-lock.json", lock)

    def _write_settings(
        self,
        url: str,
        window: int,
        sdk: str = "@ai-sdk/anthropic",
        model: str = "scripted",
        settings: dict | None = None,
    ) -> None:
        """`sdk` may also be @ai-sdk/openai-compatible (chat) or @ai-sdk/openai (Responses)."""
        self.sandbox.env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"}
        # Reading its catalog of other providers' models would take half of each start.
        self.sandbox.env["OPENCODE_MODELS_PATH"] = str(self.sandbox.write(self.sandbox.root / "catalog.json", {}))
        fake = {
            "npm": sdk,
            "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
            "models": {
                "scripted": {
                    "id": model,
                    "reasoning": True,
                    "attachment": True,
                    "modalities": SEES_PICTURES,
                    "limit": {"context": window, "output": MAX_OUTPUT},
                }
            },
        }
        defaults = {"model": "fake/scripted", "provider": {"fake": fake}, "enabled_providers": ["fake"]}
        self.sandbox.write(self.config_dir / "opencode.json", defaults | (settings or {}))
        self.skip_plugin_install(self.config_dir)

    def _prompt_arguments(self, text, flags, resume):
        return ["run", text, *(["-c"] if resume else []), *flags]


class OpenCode2(OpenCode):
    """It reads version 1's configuration. Each run gets a server of its own, since the shared one would outlive it."""

    program = "opencode2"
    tools = Tools(
        shell=lambda command: ToolCall("shell", {"command": command}),
        read=lambda path: ToolCall("read", {"path": str(path)}),
    )

    def __init__(self, sandbox, server):
        super().__init__(sandbox, server)
        (sandbox.root / "bin").mkdir(exist_ok=True)
        (sandbox.root / "bin" / "opencode").symlink_to(self.executable)
        sandbox.env["PATH"] = os.pathsep.join([str(sandbox.root / "bin"), sandbox.env["PATH"]])
        sandbox.env["OPENCODE_DISABLE_FREE_MODELS"] = "1"

    def skip_plugin_install(self, config_dir: Path) -> None:
        """Version 2 installs nothing for a local plugin."""

    def terminal(self, *flags, **options):
        return super().terminal("--standalone", *flags, **options)

    def _prompt_arguments(self, text, flags, resume):
        return [*super()._prompt_arguments(text, flags, resume), "--standalone"]
