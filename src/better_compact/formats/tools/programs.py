"""What the programs in a shell command are known to do. One that is not listed may do anything."""

from collections.abc import Sequence

from better_compact.core.patterns import regex
from better_compact.core.text import base_name
from better_compact.formats.tools.shell_syntax import Command

_NEVER_WRITES = regex(
    r"|\[|basename|cat|cd|cmp|column|cut|date|df|diff|dirname|du|echo|[ef]?grep|exit|false|file|for|head|hexdump|id|jq"
    r"|ls|md5sum|mkdir|nl|od|printf|ps|pwd|readlink|realpath|sha\d*sum|sleep|stat|tac|tail|test|tr|true|type|uname|wc"
    r"|which|whoami"
)
_WRITE_IF_GIVEN = {
    "fd": regex(r"-\w*[xX]|--exec"),
    "find": regex(r"-(?:exec|ok|delete|fprint|fls)"),
    "rg": regex(r"--pre\b"),
    "sort": regex(r"-\w*o|--o|--compress"),
    "tree": regex(r"-\w*o"),
    "uniq": regex(r"[^-]"),
}
_GIT_ONLY_LOOKS = regex(
    r"add|blame|branch|cat-file|describe|diff|fetch|grep|log|ls-\w+|merge-base|remote|rev-\w+|shortlog|show|status|tag"
)
"""`commit` and `push` are missing because they run the project's hooks, which often format files."""
_PRINTS_LINES = regex(r"(?:(?:\d+|\$|/[^/]*/)(?:,(?:\+?\d+|\$|/[^/]*/))?p;?)+")
_NO_FILE = ("/dev/null", "/dev/stdout", "/dev/stderr")
_SEARCHERS = ("rg", "grep", "find", "fd", "ls", "tree")

_TEST_RUNNERS = {"pytest", "py.test", "jest", "vitest", "rspec", "phpunit", "ctest", "tox", "unittest", "mocha"}
_RUNS_TESTS_IF_ASKED = regex(r"bun|cargo|deno|dotnet|go|gradlew?|make|mise|mix|mvn|p?npm|playwright|swift|yarn")
_ASKS_FOR_TESTS = regex(r"(?:test|nextest|check)(?:[:_-].*)?")
_TAKES_A_PACKAGE = {"install", "add", "i", "remove", "get", "new", "init"}
_COMES_BEFORE_A_PROGRAM = regex(
    r"bundle|bunx|command|env|exec|nice|npx|pdm|pipenv|poetry|python[\d.]*|run|sudo|time|timeout|uvx?"
    r"|-.*|\w+=.*|[\d.]+[smh]?"
)


def files_written_by(command: Command) -> list[str]:
    """Those that its output is redirected to."""
    outputs = ((operator, word) for operator, word in command.redirections if ">" in operator)
    return [word for operator, word in outputs if word not in _NO_FILE and not _is_a_stream(operator, word)]


def files_removed_by(command: Command) -> list[str]:
    """Those with a suffix, since the others are mostly folders."""
    words = command.words[1:] if command.program == "git" else command.words
    if words[:1] not in (["rm"], ["mv"]) or "--cached" in words:
        return []
    return [word for word in words[1:] if not word.startswith("-") and "." in base_name(word).strip(".")]


def leaves_files_alone(command: Command) -> bool:
    """Whether it is known to change no file's text."""
    if files_written_by(command):
        return False
    program, arguments = command.program, command.words[1:]
    if program in _WRITE_IF_GIVEN:
        return not any(_WRITE_IF_GIVEN[program].match(word) or word.startswith("$") for word in arguments)
    if program == "git":
        writes = any(word.startswith(("--output", "-O", "--open")) for word in arguments)
        return bool(_GIT_ONLY_LOOKS.fullmatch(git_verb(command))) and not writes
    if program == "sed" and arguments[:1] == ["-n"] and len(arguments) > 1:
        return bool(_PRINTS_LINES.fullmatch(arguments[1])) and not any(word.startswith("-") for word in arguments[2:])
    return bool(_NEVER_WRITES.fullmatch(program))


def git_verb(command: Command) -> str:
    words = iter(command.words[1:] if command.program == "git" else ())
    for word in words:
        if word == "-C":
            next(words, None)
        elif word != "--no-pager":
            return word
    return ""


def searches(command: Command) -> bool:
    return command.program in _SEARCHERS or git_verb(command) == "grep"


def runs_tests(command: Command) -> bool:
    return _runs_tests(command.words[:30])


def _runs_tests(words: Sequence[str]) -> bool:
    for at, word in enumerate(words):
        program, rest = base_name(word), words[at + 1 :]
        if program in _TEST_RUNNERS:
            return True
        if _RUNS_TESTS_IF_ASKED.fullmatch(program):
            asks = any(_ASKS_FOR_TESTS.fullmatch(each) or each in _TEST_RUNNERS for each in rest)
            return asks and _TAKES_A_PACKAGE.isdisjoint(rest[:2])
        is_options_value = at > 0 and words[at - 1].startswith("--") and "=" not in words[at - 1]
        if not _COMES_BEFORE_A_PROGRAM.fullmatch(program) and not is_options_value:
            return False
    return False


def _is_a_stream(operator: str, word: str) -> bool:
    return operator.endswith("&") and (word.isdigit() or word == "-")
