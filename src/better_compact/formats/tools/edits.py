"""What a tool that edits files asked for, and whether its answer says that it did so."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import partial
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from better_compact.core.actions import Action, FileEdit, Passage, Verb
from better_compact.core.history import Part
from better_compact.core.patterns import regex
from better_compact.formats.tools.arguments import first_text
from better_compact.formats.tools.output import unframed

OLD_TEXT_KEYS = ("old_string", "oldString", "oldText", "old_str", "old_text")
_NEW_TEXT_KEYS = ("new_string", "newString", "newText", "new_str", "new_text")
_WHOLE_TEXT_KEYS = ("content", "file_text", "contents")
_EVERYWHERE_KEYS = ("replace_all", "replaceAll")
_DRY_RUN = regex(r"dry.?run|preview(?:.?only)?|check.?only|simulate", re.IGNORECASE)
_PLACES_TEXT = regex(r"append|prepend|insert|line|offset|position|range|regex|cell|occurrence|count", re.I)
"""An argument with such a name gives the texts another meaning than the usual one."""
_PLAIN_MODES = ("replace", "write", "rewrite", "overwrite", "create", "str_replace", "w")

_NAME_OR_QUOTE = regex(r"""\[.*#\w{4}\]|\S*[/\\]\S*|\S+\.\w+|`[^`]*`|'[^']*'|"\w+": ?(?:null|"")""")
_DONE = regex(
    r"\b(?:ok|done|success\w*|succeeded|updated|edited|wrote|(?:over|bytes_)?written|created|applied|replaced|saved|patched)\b"
    r"|\A(?:```diff|--- )"
)
_NOT_DONE = regex(
    r"(?:\w+ )?\b0 (?:occ|repl|match|change|edit|file)|(?:error|exception)\b|\b(?:errno|traceback|fail\w*|denied"
    r'|refused|rejected|declined|cancel+ed|aborted|invalid|unable|cannot|dry.?run)\b|"(?:success|ok)": ?false'
)
_HEDGED = regex(r"\b(?:no|not|nothing|never|would|will|if|pending|await\w*)\b|n't\b")
_CHANGED_BY_THE_PERSON = "user modified your proposed changes"
_SNIPPET = regex(r"Here's the result of running `cat -n` on a snippet.*\n")
_NUMBERED_LINE = regex(r" *(\d{1,9})[→\t](.*)")
_OPENING = 300


class _Outcome(Enum):
    MADE = auto()
    NOT_MADE = auto()
    UNKNOWN = auto()


def edits_in_arguments(path: str, arguments: Mapping[str, Any]) -> Iterator[FileEdit]:
    listed = arguments.get("edits")
    for each in listed if isinstance(listed, list) and listed else [arguments]:
        fields = each if isinstance(each, Mapping) else {}
        old = first_text(fields, OLD_TEXT_KEYS)
        new_keys = _NEW_TEXT_KEYS if old else _WHOLE_TEXT_KEYS
        if not any(isinstance(fields.get(key), str) for key in new_keys) or not (old or fields is arguments):
            yield FileEdit(path)
            continue
        is_plain = all(fields.get(key) in (None, *_PLAIN_MODES) for key in ("mode", "command")) and not any(
            _PLACES_TEXT.search(key) and value is not None and value is not False for key, value in fields.items()
        )
        everywhere = any(fields.get(key) in (True, "true") for key in _EVERYWHERE_KEYS)
        yield FileEdit(path, old or None, first_text(fields, new_keys), everywhere, is_certain=is_plain)


def edit_action(subject: str, edits: tuple[FileEdit, ...], call: Part, result: Part | None) -> Action:
    """Many formats have no flag for an error, so an edit counts as made only where its answer says so."""
    if any(value in (True, "true") and _DRY_RUN.fullmatch(key) for key, value in call.arguments.items()):
        return Action(Verb.OTHER, subject, may_write=False)
    changes = tuple(dict.fromkeys(edit.path for edit in edits))
    action = Action(Verb.EDIT, subject, changes=changes, edits=edits, may_write=not edits)
    if result is None:
        return action
    outcome = _Outcome.NOT_MADE if result.failed else _outcome(result.text)
    if outcome is _Outcome.UNKNOWN:
        return replace(action, edits=uncertain(edits))
    if outcome is _Outcome.NOT_MADE:
        return replace(action, failed=True, missed=changes)
    if len(changes) == 1 and _SNIPPET.search(result.text, 0, 1_000):
        return replace(action, passages=partial(_snippet, changes[0], result.text))
    return action


def _snippet(path: str, output: str) -> Iterator[Passage]:
    """The numbered lines around an edit, as they stand after it."""
    lines = _SNIPPET.split(output, 1)[1].split("\n")
    numbered = [found for found in takewhile(bool, map(_NUMBERED_LINE.match, lines)) if found]
    if numbered and int(numbered[-1][1]) - int(numbered[0][1]) == len(numbered) - 1:
        yield Passage(path, max(int(numbered[0][1]), 1), [found[2] for found in numbered])


def uncertain(edits: tuple[FileEdit, ...]) -> tuple[FileEdit, ...]:
    return tuple(edit._replace(is_certain=False) for edit in edits)


def _outcome(output: str) -> _Outcome:
    """By its first line, without what that quotes."""
    opening = unframed(output[: 10 * _OPENING]).strip()[:_OPENING].lower()
    opening = " ".join(opening.partition('"diff"')[0].split()) if opening.startswith("{") else opening
    words = _NAME_OR_QUOTE.sub(" ", opening.partition("\n")[0])
    done, not_done, hedged = _DONE.search(words), _NOT_DONE.search(words), _HEDGED.search(words)
    if not_done:
        return _Outcome.UNKNOWN if done and done.start() < not_done.start() else _Outcome.NOT_MADE
    if hedged and not (done and done.start() < hedged.start()):
        return _Outcome.NOT_MADE if hedged[0] in ("no", "not", "nothing", "n't") else _Outcome.UNKNOWN
    # Some tools answer with nothing, or with the file's name alone.
    is_made = (done or not words.strip()) and _CHANGED_BY_THE_PERSON not in words
    return _Outcome.MADE if is_made else _Outcome.UNKNOWN
