"""OpenCode's `{info, parts}` messages, as its transform hook and its exports hold them."""

from better_compact.formats.opencode.messages import OpenCodeFormat

FORMAT = OpenCodeFormat()
