from pathlib import Path

from support.model_server import ToolCall, Tools

from .base import Host

API_KEY = "dummy"


class ClaudeCode(Host):
    program = "claude"
    ready_text = "for shortcuts"
    tools = Tools(
        shell=lambda command: ToolCall("Bash", {"command": command, "description": "Run a command"}),
        read=lambda path: ToolCall("Read", {"file_path": str(path)}),
    )

    starts_our_mcp_server = True

    @property
    def config_dir(self) -> Path:
        return self.sandbox.home / ".claude"

    def session_files(self) -> list[Path]:
        """Oldest first."""
        return self._sessions_under(self.config_dir / "projects", "*/*.jsonl")

    def _write_settings(
        self, url: str, window: int, model: str = "claude-sonnet-4-5", settings: dict | None = None
    ) -> None:
        self.sandbox.env |= {
            "ANTHROPIC_API_KEY": API_KEY,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_MODEL": model,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # A suggestion request looks like an agent request, and would use up a scripted reply.
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
            # Below 100,000 the host does not follow this, and compacts when the server refuses.
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(window),
        }
        permissions = {"allow": ["Read", "Bash", "Edit", "Write"], "defaultMode": "default"}
        # Drawing the spinner would take most of a terminal test's processor time.
        usual = {"permissions": permissions, "prefersReducedMotion": True, "spinnerTipsEnabled": False}
        self.sandbox.write(self.config_dir / "settings.json", usual | (settings or {}))
        # The answers to the questions that the terminal UI asks on a first start.
        project = {"hasTrustDialogAccepted": True}
        project |= {} if self.starts_our_mcp_server else {"disabledMcpServers": ["plugin:better-compact:archive"]}
        first_start = {
            "hasCompletedOnboarding": True,
            "hasSeenAutoDefaultNudge": True,
            "customApiKeyResponses": {"approved": [API_KEY], "rejected": []},
            "projects": {str(self.sandbox.project): project},
        }
        self.sandbox.write(self.sandbox.home / ".claude.json", first_start)

    def _prompt_arguments(self, text, flags, resume):
        return ["-p", text, *(["--continue"] if resume else []), *flags]
