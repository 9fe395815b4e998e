from pathlib import Path

from support.model_server import ToolCall, Tools

from .base import MAX_OUTPUT, Host


def provider(url: str, window: int, api: str, **model: object) -> dict:
    """A provider with one model, as pi and Oh My Pi both spell it."""
    limits = {"contextWindow": window, "maxTokens": MAX_OUTPUT}
    return {
        "baseUrl": url if api == "anthropic-messages" else f"{url}/v1",
        "api": api,
        "apiKey": "dummy",
        "models": [{"id": "scripted", "reasoning": True, "input": ["text", "image"], **limits, **model}],
    }


class Pi(Host):
    program = "pi"
    ready_text = "scripted"
    tools = Tools(
        shell=lambda command: ToolCall("bash", {"command": command}),
        read=lambda path: ToolCall("read", {"path": str(path)}),
    )

    @property
    def config_dir(self) -> Path:
        return self.sandbox.home / ".pi" / "agent"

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
        """`api` may also be openai-completions or openai-responses."""
        self.sandbox.env["PI_OFFLINE"] = "1"
        fake = provider(url, window, api, **{"promptCache": {"short": 300}, **(model_fields or {})})
        self.sandbox.write(self.config_dir / "models.json", {"providers": {"fake": fake}})
        defaults = {"defaultProvider": "fake", "defaultModel": "scripted"}
        self.sandbox.write(self.config_dir / "settings.json", defaults | (settings or {}))

    def _prompt_arguments(self, text, flags, resume):
        return [*(["-c"] if resume else []), *flags, "-p", text]
