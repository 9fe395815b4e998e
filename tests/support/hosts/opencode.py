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
