"""Decides who wrote a text: the person, a host, a tool, or the agent in a remark.

Words prove nothing, since anyone can type or print them. So three rules hold in every format:

- Text in the user's role is the person's, unless the message's structure shows that a program added it. Only then do
  that host's `Marks` say what it is.
- A tool's result is the person's only by the host's own mark, or because the agent called a tool that asks them.
- Text in a result that only reads like theirs is kept within a budget, and nothing is claimed of it.
"""

import base64
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from better_compact.core.history import OWN_COMMAND, Kind, Part
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.patterns import regex
from better_compact.core.text import base_name


class Marks(NamedTuple):
    """How one host frames the text that it adds in the user's role."""

    tags: Mapping[str, Kind]
    """Of elements that fill a whole block."""
    openings: Mapping[str, Kind] = {}
    """These have no end, so they count only where the host has said that nobody typed the text."""


CLAUDE_CODE = Marks(
    tags={
        **dict.fromkeys(("system-reminder", "local-command-caveat"), Kind.REMINDER),
        **dict.fromkeys(("ide_opened_file", "ide_selection", "ide_diagnostics", "new-diagnostics"), Kind.EVENT),
        **dict.fromkeys(("local-command-stdout", "local-command-stderr", "bash-stdout", "bash-stderr"), Kind.EVENT),
        **dict.fromkeys(("task-notification", "teammate-message", "user-prompt-submit-hook"), Kind.EVENT),
    },
    openings={"Base directory for this skill: ": Kind.SKILL, "Stop hook feedback:": Kind.EVENT},
)
CODEX = Marks(
    tags={
        **dict.fromkeys(("environment_context", "user_instructions", "recommended_plugins"), Kind.REMINDER),
        **dict.fromkeys(("subagent_notification", "turn_aborted", "user_shell_command"), Kind.EVENT),
        "permissions": Kind.REMINDER,
        "skill": Kind.SKILL,
    },
    openings={"# AGENTS.md instructions": Kind.REMINDER, "Another language model started to solve this": Kind.RECORD},
)
OH_MY_PI = Marks(tags={"system-reminder": Kind.REMINDER})
_ON_THE_WIRE = Marks(tags={**CLAUDE_CODE.tags, "environment_details": Kind.REMINDER, "system_reminder": Kind.REMINDER})
"""A provider's format carries any host's traffic. The last two are those of Cline and of Cursor."""
_BESIDE_RESULTS = _ON_THE_WIRE._replace(openings={"Base directory for this skill: ": Kind.SKILL})
_AFTER_A_PROMPT = ("<bash-std", "<local-command-std", "<environment_details", "<system_reminder")

_FIRST_TAG = regex(r"\s*<([\w-]+)[\s>]")
_SKILL_NAME = regex(r'Base directory for this skill: (.+)|<skill>\n<name>([^<]+)|<skill name="([^"]+)')
_ATTACHED = regex(r'(?:<system-reminder>\n)?Called the Read tool with the following input: \{"\w+": ?"([^"]+)"')
_TODO_REMINDER = regex(r"TodoWrite tool hasn't been used|task tools haven't been used")
_INSTRUCTS = regex(
    r"Contents of [^\n]{1,500}\.md|AGENTS\.md|Instructions from:|[Tt]he user (?:has )?(?:sent|typed|wrote|said)"
    r"|while you were working"
)
_REPEATED = (
    "The user hasn't heard from you in a while",
    "The task tools haven't been used",
    "The TodoWrite tool hasn't been used",
    "<total_tokens>",
)
"""How the system messages start that Claude Code repeats."""
_REPORTS = ("<task-notification>", "<subagent_notification>", "<teammate-message")
_OWN_COMMANDS = ("<bash-stdout>", "<bash-stderr>", "<user_shell_command>")
_RAN_BY_THE_PERSON = "The following tool was executed by the user"
"""OpenCode 1 then gives the person's command as a call of the agent's."""
_ADDED_TO_PROMPTS = ("system-reminder", "system_reminder", "environment_details", "ide_selection", "bash-stdout")

_ASKS_A_PERSON = regex(
    r"(?:ask|prompt)(?:the|a)?(?:user|human)(?:input|question|feedback|response)?s?"
    r"|(?:request|get|waitfor)(?:the|a)?(?:user|human)input"
    r"|askfollowupquestion|human(?:input|question|intheloop|assistance|approval)?"
)
_MAY_REACH_A_PERSON = regex(
    r"(?:request|get|waitfor)(?:the|a)?(?:user|human)(?:question|feedback|response|approval)s?"
    r"|(?:consult|contact|waitfor|\w+with)(?:the|a)?(?:user|human)|(?:request|get)(?:the|a)?human"
)
"""`get_user_feedback` may as well read a shop's reviews, and `get_user` only ever reads a record."""
_MAY_ASK_A_PERSON = regex(
    r"ask\w*|(?:followup|clarifying)?questions?|(?:for)?clarif\w+|elicit\w*"
    r"|(?:user|human)(?:input|feedback|question|response|intheloop|assistance|approval)"
)
CLAUDE_CODE_REFUSAL = regex(
    r"(?:The user doesn't want to proceed|Permission for this tool use was denied)[^\n]{0,400}[Tt]he user said:"
)
OPENCODE_REFUSAL = regex(r"(?:Error: )?The user rejected permission[^\n]{0,400}the following feedback:")
_LANGCHAIN_REFUSAL = regex(r"User rejected the tool call for `[^`\n]{1,200}` with reason: ")
_REFUSALS = (CLAUDE_CODE_REFUSAL, OPENCODE_REFUSAL, _LANGCHAIN_REFUSAL)
_REMINDER_TAGS = ("system-reminder", "system_reminder")
_WORDS_TAGS = ("user_message", "feedback", "steering")
_HERMES_ADDITION = regex(r"\n\[(?:OUT-OF-BAND USER MESSAGE|Subdirectory context discovered)")
_HERMES_MESSAGE = regex(r"^\[OUT-OF-BAND USER MESSAGE.*\[/OUT-OF-BAND USER MESSAGE\]", re.MULTILINE | re.DOTALL)

_NARRATION = b"B\tnarration"
"""A field of the open header of Claude's signature. Reasoning has "thinking" there, or nothing."""
_SIGNER = re.compile(rb"(.)(claude-[ -~]+)", re.DOTALL)
"""A name follows its length."""
_SIGNATURE_HEADER = 400


def prompt(text: str, slot: Any) -> Part:
    """Text in the user's role, of which nothing else is known."""
    if not text.strip():
        return Part(Kind.BLANK, slot)
    if text == _RAN_BY_THE_PERSON:
        return Part(Kind.PROMPT, slot, text, subject=OWN_COMMAND)
    return Part(
        Kind.PROMPT, slot, text, added=tuple(text[start:end] for start, end in _elements(text, _ADDED_TO_PROMPTS))
    )


def by_marks(part: Part, marks: Marks, *, is_untyped: bool = False) -> Part:
    """What a prompt is by a host's marks. `is_untyped` where the host says that the person did not type it."""
    if part.kind is not Kind.PROMPT:
        return part
    text, first = part.text, _FIRST_TAG.match(part.text)
    if first and first[1] in marks.tags and not _without_elements(text, marks.tags).strip():
        return from_host(part, marks.tags[first[1]])
    for opening, kind in marks.openings.items():
        # A skill that the person started ends with the words that they typed after its name.
        if is_untyped and text.startswith(opening) and "\nARGUMENTS:" not in text:
            return from_host(part, kind)
    return part


def in_company(parts: Sequence[Part], marks: Marks = _ON_THE_WIRE) -> Sequence[Part]:
    """The parts of a user's message that has no flags. A person types one text, and only a program adds another."""
    texts = [at for at, part in enumerate(parts) if part.kind is Kind.PROMPT]
    has_results = any(part.kind is Kind.RESULT for part in parts)
    if not texts or not (has_results or len(texts) > 1):
        return parts
    read = [by_marks(part, _BESIDE_RESULTS if has_results else marks, is_untyped=has_results) for part in parts]
    # Hosts put their own text before the person's. So wherever the person may have spoken, the last text is theirs.
    may_have_spoken = not has_results or any(part.kind is Kind.PROMPT for part in read)
    if may_have_spoken and not parts[texts[-1]].text.lstrip().startswith(_AFTER_A_PROMPT):
        read[texts[-1]] = parts[texts[-1]]
    return read


def from_host(part: Part, kind: Kind) -> Part:
    """A part that the host is known to have written, with what its wording then tells."""
    text = part.text
    return replace(
        part,
        kind=kind,
        name=part.name or _name(kind, text),
        subject=_subject(kind, text),
        instructs=kind is Kind.REMINDER and bool(_INSTRUCTS.search(text, 0, 1_000)),
        is_report=kind is Kind.EVENT and text.lstrip().startswith(_REPORTS),
        added=(),
    )


def ours(part: Part, *, is_notice: bool) -> Part:
    """A notice or a record that carries our mark in a field of the host's."""
    kind, topic = (Kind.REMINDER, NOTICE_TOPIC) if is_notice else (Kind.RECORD, "")
    return replace(part, kind=kind, name=topic, is_ours=True, added=())


def system_topic(part: Part) -> str:
    """The topic of a reminder in the system's role, where nobody types. Empty for an instruction."""
    if topic := next((opening for opening in _REPEATED if part.text.startswith(opening)), ""):
        return topic
    reminder = by_marks(prompt(part.text, part.slot), _ON_THE_WIRE)
    # An order can be wrapped as a reminder too, so one of no known topic yields only to its own repetition.
    return reminder.name or part.ref if reminder.kind is Kind.REMINDER else ""


def by_question_tool(name: str, call: Part, result: Part | None) -> Part | None:
    """For a host whose own tool of this name asks the person."""
    return from_person(result) if result and call.name == name and not result.failed else result


def from_person(result: Part) -> Part:
    """A result that the host's own mark gives as the person's answer, or as their reason for refusing the call."""
    return replace(result, typed=result.text)


def by_refusal(result: Part, wording: re.Pattern[str]) -> Part:
    """For a host that flags a refused call as failed, and frames the person's reason in this wording."""
    return from_person(result) if result.failed and wording.match(result.text) else result


def typed_in_hermes(addition: str) -> str:
    """The person's message in what Hermes put after a tool's JSON, where no output can reach."""
    found = _HERMES_MESSAGE.search(addition)
    return found[0] if found else ""


def is_persons(call: Part, result: Part) -> bool:
    """Whether all of a result is known to be the person's words."""
    if result.typed:
        return result.typed == result.text
    return not result.failed and bool(_ASKS_A_PERSON.fullmatch(plain_name(call.name)))


def reads_as_refusal(result: Part) -> bool:
    return any(wording.match(result.text) for wording in _REFUSALS)


def injected_in(call: Part, result: Part) -> tuple[str, ...]:
    """The pieces of a result that are, or read like, the person's words or a folder's rules."""
    text = result.text
    # An MCP server's `ask` asks some other program.
    name = plain_name(call.name)
    may_ask = _MAY_REACH_A_PERSON.fullmatch(name) or ("__" not in call.name and _MAY_ASK_A_PERSON.fullmatch(name))
    if (may_ask and not result.failed) or reads_as_refusal(result):
        return (text,) if text.strip() else ()
    rest = text.replace(result.typed, "") if result.typed else text
    return (*filter(None, [result.typed]), *_last_additions(rest))


def without_reminders(output: str) -> str:
    """What may be the tool's own output. This may leave out too much, so it only serves to claim less."""
    return _without_elements(output, _REMINDER_TAGS)


def plain_name(tool: str) -> str:
    """Without its MCP server, and in one spelling for every host."""
    return tool.rpartition("__")[2].lower().replace("_", "").replace("-", "")


def remark_in(text: object, signature: object) -> str:
    """Current Claude models send what they say between calls as thinking. Empty where this is reasoning."""
    return text if isinstance(text, str) and text and _NARRATION in _header_of(signature) else ""


def signer_of(signature: str) -> str:
    """The Claude model that signed a block of thinking. Empty for older ones, and for other makers'."""
    found = _SIGNER.search(_header_of(signature))
    return found[2][: ord(found[1])].decode() if found else ""


def _header_of(signature: object) -> bytes:
    if not isinstance(signature, str):
        return b""
    try:
        return base64.b64decode(signature[: min(len(signature), _SIGNATURE_HEADER) // 4 * 4])
    except ValueError:
        return b""


def _without_elements(text: str, tags: Collection[str]) -> str:
    edges = [0, *(edge for span in _elements(text, tags) for edge in span), len(text)]
    return "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))


def _name(kind: Kind, text: str) -> str:
    if kind is Kind.REMINDER:
        return _topic(text)
    return OWN_COMMAND if kind is Kind.EVENT and text.lstrip().startswith(_OWN_COMMANDS) else ""


def _subject(kind: Kind, text: str) -> str:
    if text == _RAN_BY_THE_PERSON:
        return OWN_COMMAND
    if kind is Kind.SKILL and (skill := _SKILL_NAME.match(text)):
        return base_name("".join(skill.groups("")).rstrip("/"))
    attached = _ATTACHED.match(text) if kind in (Kind.EVENT, Kind.REMINDER) else None
    return attached[1] if attached else ""


def _topic(reminder: str) -> str:
    """A reminder with no topic is superseded only by its own repetition."""
    if reminder.lstrip().startswith("<environment_details"):
        return "environment_details"
    return "todo" if _TODO_REMINDER.search(reminder, 0, 200) else ""


def _last_additions(output: str) -> Iterator[str]:
    """Hosts put them last. Anywhere else, such text is part of the output."""
    stop = len(output.rstrip())
    if output.endswith(">", 0, stop):
        last: list[str] = []
        for start, end in reversed(list(_elements(output, _REMINDER_TAGS + _WORDS_TAGS))):
            if output[end:stop].strip():
                break
            last.insert(0, output[start:end])
            stop = start
        yield from (text for text in last if text[1:].startswith(_WORDS_TAGS) or _INSTRUCTS.search(text, 0, 1_000))
    if found := _HERMES_ADDITION.search(output, 0, stop):
        yield output[found.start() + 1 : stop]


def _elements(text: str, tags: Collection[str]) -> Iterator[tuple[int, int]]:
    """The start and end of each `<tag>...</tag>`, outermost only."""
    opening, unclosed, at = re.compile(rf"<({'|'.join(tags)})(?: [^>\n]{{0,200}})?>"), set[str](), 0
    while found := opening.search(text, at):
        at = found.end()
        if found[1] not in unclosed and (end := text.find(f"</{found[1]}>", at)) >= 0:
            at = end + len(found[1]) + 3
            yield found.start(), at
        else:
            unclosed.add(found[1])
