"""What hosts put around a tool's own output, and how they say that they have left some of it out."""

import json

from better_compact.core.patterns import regex

EDGE = 300
"""Hosts put their remarks within this many characters of either end."""

_FRAME = regex(
    r"\A(?:Command: (?s:.{0,20000}?)\n(?=Chunk ID: ))?"
    r"(?:(?:Chunk ID|Wall time|Process (?:exited|running)|Original token|Exit code|Total output lines).*\n)+Output:\n"
    r"|\AScript (?:completed|failed|running.*)\n.*\nOutput:\n\n?"
    r"|\ACommand running in background with ID: [\w-]+\.? ?"
)
_TRAILER = regex(
    r"(?:\n+Wall time: [\d.]+ seconds|\n*Shell cwd was reset to .+|\. You will be notified when it completes.*)\Z"
)
_NO_OUTPUT = regex(r"\((?:no output|\w+ completed with no output)\)")
_NOT_SHOWN = regex(
    r"unchanged since|<persisted-output>|\[superseded|\[archived|content cleared|output (?:was )?(?:saved|too large)"
    r"|\A\W*(?:file (?:is |has |was )?(?:unchanged|not (?:changed|been modified)|already)"
    r"|(?:\w+ )?already read|wasted call)"
    r'|"status": ?"unchanged"'
)
_CUT_SHORT = regex(r'truncated(?!": ?false)|showing lines|more lines|lines? omitted|use offset')
"""Both are for lower-case text: to ignore case would make them several times slower."""
_CUT_IN_THE_MIDDLE = regex(r"(?:tokens|chars|characters|lines) truncated")
_JSON_FRAMES = {"output": {"exit_code", "metadata", "chunk_id"}, "content": {"total_lines"}}
"""The key of the output, and keys beside it that show the object to be a host's."""


def edges(text: str) -> str:
    return text if len(text) <= 2 * EDGE else f"{text[:EDGE]}\n{text[-EDGE:]}"


def is_not_shown(output: str) -> bool:
    """Whether a remark stands in for the output."""
    return bool(_NOT_SHOWN.search(output[:EDGE].lower()))


def is_cut_short(output: str) -> bool:
    return bool(_CUT_SHORT.search(edges(output).lower()))


def has_a_gap(output: str) -> bool:
    return " truncated" in output and bool(_CUT_IN_THE_MIDDLE.search(output))


def without_command(output: str) -> str:
    """Some releases of Codex repeat the command, however long, before they say how it ended."""
    if output.startswith("Command: ") and (start := output.find("\nChunk ID: ")) >= 0:
        return output[start + 1 :]
    return output


def without_usage(report: str) -> str:
    """Claude Code ends a subagent's report with what that subagent used."""
    rest, mark, _ = report.rpartition("\n<usage>")
    return rest if mark and report.rstrip().endswith("</usage>") else report


def unframed(output: str) -> str:
    output = without_command(output)
    if frame := _FRAME.match(output):
        output = output[frame.end() :]
    if trailer := _TRAILER.search(output, max(len(output) - EDGE, 0)):
        output = output[: trailer.start()]
    return "" if _NO_OUTPUT.fullmatch(output) else _out_of_json(output)


def _out_of_json(output: str) -> str:
    if not output.startswith("{") or not any(f'"{key}"' in output[:EDGE] for key in _JSON_FRAMES):
        return output
    try:
        fields = json.JSONDecoder().raw_decode(output)[0]
    except (ValueError, RecursionError):
        return output
    inner = (fields.get(key) for key, marks in _JSON_FRAMES.items() if marks & fields.keys())
    return next((text for text in inner if isinstance(text, str)), output)
