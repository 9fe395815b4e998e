"""What the commands share: options, and text that is safe on a terminal."""

import io
import re
import sys

import click

_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

window = click.option(
    "--window",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="The context window. Default: the model's, else 200000.",
)
ttl = click.option(
    "--ttl",
    type=click.IntRange(1, 10**7),
    metavar="SECONDS",
    help="How long the prompt cache lasts. Default: the session's, else 300.",
)


# Session text on a terminal stays text.


def speak_utf8() -> None:
    """A pipe takes the locale's encoding, which on Windows lacks most characters. A terminal keeps its own."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")


def printable(text: str) -> str:
    """Show control characters, and halves of characters, as escapes."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
