"""JSON schemas of the settings files, for editors. `make docs` rewrites them."""

import json
from pathlib import Path
from typing import Any

from better_compact.settings.files import CLAUDE_CODE, GLOBAL, OPENCODE, PI, VERSION, Layout
from better_compact.settings.model import ABOUT, RULES, Settings

SCHEMAS: dict[str, tuple[str, list[Layout]]] = {
    "settings": ("Better Compact's global settings", [GLOBAL, CLAUDE_CODE]),
    "pi": ("Better Compact's settings for pi and Oh My Pi", [PI]),
    "opencode": ("Better Compact's settings for OpenCode", [OPENCODE]),
}


def schema_path(name: str) -> Path:
    return Path(__file__).with_name("schemas") / f"{name}.schema.json"


def schema_text(name: str) -> str:
    title, layouts = SCHEMAS[name]
    schema: dict[str, Any] = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": title,
        "type": "object",
        "allowComments": True,
        "allowTrailingCommas": True,
        "properties": {"version": {"description": "The version of this file's format.", "const": VERSION}},
    }
    for layout in layouts:
        for setting, dotted in layout.items():
            *sections, key = dotted.split(".")
            holder = schema
            for section in sections:
                holder = holder["properties"].setdefault(section, {"type": "object", "properties": {}})
            default = {} if (value := getattr(Settings, setting)) is None else {"default": value}
            holder["properties"][key] = {"description": ABOUT[setting], **RULES[setting].schema, **default}
    return json.dumps(schema, indent=2) + "\n"


def write_schemas() -> None:
    for each in SCHEMAS:
        schema_path(each).write_text(schema_text(each))
