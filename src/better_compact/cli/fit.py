"""`fit`."""

import json
import logging
from pathlib import Path

import click

from better_compact.cli.terminal import printable
from better_compact.engine.fit import Fitted, fit
from better_compact.engine.fit_config import FitConfig
from better_compact.errors import InvalidInput
from better_compact.files.reading import MessageDocument, MessageLines, SessionFile, read_session, reading_errors
from better_compact.files.writing import write_copy
from better_compact.formats.detection import WIRE_NAMES
from better_compact.settings import SettingsSource
from better_compact.settings.side_model import summarizer_for

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("fit")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--output", "-o", type=_FILE, help="Write here, and not to standard output. It may be FILE itself.")
@click.option(
    "--context-limit", type=click.IntRange(min=1), metavar="N", help="The budget, in place of the configured one."
)
@click.option("--config", "configs", type=_FILE, multiple=True, help="Read this file in place of ochat's.")
@click.option("--format", type=click.Choice(WIRE_NAMES), help="Default: detected.")
@click.option("--no-summaries", is_flag=True, help="Call no side model, even if one is configured.")
@click.option("--json", "as_json", is_flag=True, help="Give the report, on standard error, as JSON.")
def command(
    file: Path,
    output: Path | None,
    context_limit: int | None,
    configs: tuple[Path, ...],
    format: str | None,
    no_summaries: bool,
    as_json: bool,
) -> None:
    """Bring the history in FILE within a hard token budget, or fail and write nothing.

    FILE holds OpenAI Responses items, chat messages or Anthropic messages: as a JSON list, a request body or JSON
    Lines. An item's size is the o200k_base count of its compact JSON, plus eight. The budget is context_limit in
    ochat's context_compaction.json, else 20000.
    """
    logging.getLogger("better_compact").addHandler(_WARNINGS)
    history = _read_history(file)
    loaded = SettingsSource().load()
    for problem in loaded.problems:
        _warn(problem)
    for absent in (path for path in configs if not path.exists()):
        _warn(f"Skipped {absent}: there is no such file.")
    with reading_errors(file):
        fitted = fit(
            history.messages,
            context_limit,
            config=FitConfig.load(configs or None),
            format=format or history.format.name,
            model=history.model,
            summarizer=None if no_summaries else summarizer_for(loaded.settings),
            concurrency=loaded.settings.chosen_preset.summarizer_concurrency,
            session=str(history.path),
        )
    lines = _lines_of(history, fitted) if fitted.report.compacted else history.source.lines
    if output:
        write_copy(output, lines)
    else:
        click.echo(b"".join(lines), nl=False)
    click.echo(json.dumps(fitted.report.as_dict()) if as_json else printable(_account(fitted)), err=True)


def _read_history(path: Path) -> SessionFile:
    file = read_session(path)
    if not (isinstance(file, MessageDocument | MessageLines) and file.format.name in WIRE_NAMES):
        raise InvalidInput(f"{path} is a host's session. Use: better-compact compact FILE --target-tokens N")
    if isinstance(file, MessageLines):
        for number, (line, entry) in enumerate(zip(file.source.lines, file.source.entries, strict=True), 1):
            text = line.decode("utf-8", "ignore")
            if text.encode() != line or (not entry and text.strip("\ufeff \t\r\n")):
                raise InvalidInput(f"Line {number} of {path} is not a JSON object in UTF-8. Nothing was written.")
    return file


def _lines_of(file: SessionFile, fitted: Fitted) -> list[bytes]:
    if isinstance(file, MessageDocument):
        return file.holding(fitted)
    return [file.source.line_of(item) for item in fitted]


def _account(fitted: Fitted) -> str:
    report = fitted.report
    if not report.compacted:
        return f"{report.tokens_before:,} tokens, within the limit of {report.target:,}. Nothing was removed."
    lines = [
        f"{report.tokens_before:,} -> {report.tokens_after:,} tokens, within the limit of {report.target:,}.",
        f"What was removed is in {report.transcript}",
    ]
    if report.summaries or report.summary_spending.calls:
        lines.append(f"Summaries: {report.summaries} ({report.summary_spending}).")
    return "\n".join(lines)


def _warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _warn(record.getMessage())


_WARNINGS = _Warnings()
