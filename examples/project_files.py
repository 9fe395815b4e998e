"""The one tool of the examples. It only reads, and only within the current folder."""

from pathlib import Path


def read_file(path: str) -> str:
    """Read a file of the project, or list a folder. Start with "."."""
    target = Path(path).resolve()
    if not target.is_relative_to(Path.cwd()):
        return f"Error: {path} is outside the project."
    try:
        if target.is_dir():
            return "\n".join(sorted(entry.name for entry in target.iterdir())) or "(empty)"
        return target.read_text("utf-8", "replace") or "(empty)"
    except OSError as error:
        return f"Error: {error.strerror}"


READ_FILE = {
    "name": "read_file",
    "description": read_file.__doc__,
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}
