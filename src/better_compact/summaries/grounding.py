"""Takes out of a summary the paths, refs and quoted errors that its source does not contain."""

import re

from better_compact.core.refs import REF
from better_compact.summaries.exchange import Rejected
from better_compact.summaries.summary import ERRORS, FILES, Point, Summary

_OMITTED = "(omitted)"
_QUOTE = re.compile(r"`([^`]+)`|\"([^\"]+)\"|“([^”]+)”|(?<!\w)'([^']+)'(?!\w)")
_SOUNDS_LIKE_ERROR = re.compile(
    r"error|exception|fail|panic|fatal|denied|refused|not found|no such|cannot|undefined|timed out|fault", re.IGNORECASE
)
_PATH_LIKE = re.compile(r"(?:\b[A-Za-z]:(?=\\))?[\w~.@+/\\-]*[\w/]", re.ASCII)
_ROOTED = re.compile(r"(?:~|\.{1,2}|[A-Za-z]:)?[/\\]+\w")
_EXTENSION = re.compile(r"\w\.[A-Za-z]\w{0,7}$")
_FILE_NAME = re.compile(
    r"\w\.(?:c|cc|cfg|conf|cpp|cs|css|csv|dart|env|exs?|go|h|hpp|html|ini|ipynb|java|[cm]?jsx?|jsonc?|jsonl|kt|lock|log"
    r"|lua|md|php|proto|pyi?|rb|rs|rst|scala|scss|sh|sql|svelte|swift|tf|toml|tsx?|txt|vue|xml|ya?ml|zig)$"
)


def grounded(summary: Summary, source: str) -> Summary:
    source = " ".join(source.split())
    checked = (Point(point.heading, _checked(point, source)) for point in summary)
    kept = Summary(point for point in checked if point.text)
    if not kept:
        raise Rejected("named only what the steps do not contain")
    return kept


def _checked(point: Point, source: str) -> str:
    if point.heading == ERRORS:
        if _is_quoted(point.text.strip("`\"“”'"), source):
            return point.text
        if not _quotes_only(point.text, source):
            return ""

    def quote(found: re.Match[str]) -> str:
        words = found[0][1:-1]
        return _OMITTED if _SOUNDS_LIKE_ERROR.search(words) and not _is_quoted(words, source) else found[0]

    verdicts = []

    def path(found: re.Match[str]) -> str:
        if not _is_path(found[0], point.heading):
            return found[0]
        verdicts.append(_names(source, found[0].removeprefix("./").rstrip("/")))
        return found[0] if verdicts[-1] else _OMITTED

    text = _PATH_LIKE.sub(path, _QUOTE.sub(quote, point.text))
    if point.heading == FILES and verdicts and not any(verdicts):
        return ""
    return REF.sub(lambda ref: ref[0] if _names(source, ref[0]) else _OMITTED, text)


def _quotes_only(text: str, source: str) -> bool:
    """Whether the point quotes something, all of it truly, and has no message of its own outside the quotes."""
    quotes = [found[0][1:-1] for found in _QUOTE.finditer(text)]
    own_message = re.search(r"(?:error|exception|panic|fatal): *\w", _QUOTE.sub("|", text), re.IGNORECASE)
    return bool(quotes) and not own_message and all(_is_quoted(words, source) for words in quotes)


def _is_quoted(words: str, source: str) -> bool:
    return words.removesuffix("…").removesuffix("...").strip() in source


def _is_path(word: str, heading: str) -> bool:
    if _ROOTED.match(word) or _FILE_NAME.search(word):
        return True
    # Elsewhere a slash is as likely to be prose, as in "read/write".
    has_folder = "/" in word.lstrip("/") or "\\" in word
    return has_folder and (heading == FILES or bool(_EXTENSION.search(word)))


def _names(source: str, name: str) -> bool:
    """Whether `name` stands there whole: "data.py" does not name "a.py"."""
    at = source.find(name)
    while at >= 0:
        before, after = source[at - 1 : at] if name[0].isalnum() else "", source[at + len(name) : at + len(name) + 1]
        if not re.search(r"\w", before + after, re.ASCII):
            return True
        at = source.find(name, at + 1)
    return False
