"""The files that OpenCode loads."""

from pathlib import Path

from better_compact.hosts.bridge.installation import Shim
from better_compact.settings.schema import schema_path

SHIM = Shim(
    "better_compact.hosts.opencode.child",
    Path(__file__).with_name("shim"),
    generated={"schema.json": schema_path("opencode").read_text("utf-8")},
)
