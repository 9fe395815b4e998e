"""The files that OpenCode loads."""

from pathlib import Path

from better_compact.hosts.bridge.installation import Shim
from better_compact.settings.schema import schema_path

RECALL_TOOL = "better_compact_recall"
"""Of two plugins' tools with one name, OpenCode keeps the last."""

SHIM = Shim(
    "better_compact.hosts.opencode.child",
    Path(__file__).with_name("shim"),
    constants={"recallName": RECALL_TOOL},
    generated={"schema.json": schema_path("opencode").read_text("utf-8")},
)
