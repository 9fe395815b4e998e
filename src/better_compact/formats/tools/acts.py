"""Whether a call may have changed something outside the files. Only one that is known not to is no act."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from better_compact.core.patterns import regex
from better_compact.core.text import base_name
from better_compact.formats.tools import programs
from better_compact.formats.tools.shell_syntax import Command, commands_in

_LOOKS = regex(r"get|list|search|read|fetch|find|view|show|describe|lookup|retrieve|recall|think|screenshot")
_LOOKS_BY_NAME = {"webfetch", "websearch", "webextract", "toolsearch", "tasklist", "taskget", "todoread", "lsp"}
_CHANGES = regex(
    r"alter|apply|approve|cancel|create|delete|deploy|drop|insert|merge|migrate|publish|purge|push|release|remove"
    r"|replace|reset|send|set|submit|trigger|truncate|update|upload|write"
)
"""What passes for a look by its name alone is an act once any of its words says so."""
_WORD = regex(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_STAYS_IN_THE_FILES = regex(
    r"awk|black|chmod|cp|eslint|fd|gcc|gofmt|goimports|golangci-lint|ln|lsof|mv|mypy|pdftotext|pgrep|prettier|pyright"
    r"|rg|ruff|rustfmt|sed|shellcheck|sort|strings|tar|tee|touch|tree|tsc|uniq|unzip|xxd|yq|apply_patch"
)
_CHECKS_THE_CODE = regex(r"(?:build|check|clippy|doc|env|fmt|format|lint|list|typecheck|version|vet)(?::.*)?")
_TASK_RUNNERS = {"bun", "cargo", "dotnet", "go", "just", "make", "mise", "npm", "pnpm", "yarn"}
_IS_A_TASK = regex(r"[a-z][a-z:_-]*")
_RUNS_THE_NEXT_WORD = (["uv", "run"], ["poetry", "run"], ["npx"], ["bunx"], ["uvx"], ["xargs"])
_GIT_LOOKS = regex(r"add|blame|cat-file|describe|diff|fetch|grep|log|ls-\w+|merge-base|rev-\w+|shortlog|show|status")
_GIT_LISTS = regex(
    r"(?:branch|remote|tag)(?: (?:-[arvl]+|--show-current|--list))*|(?:stash|worktree) list|remote get-url \S+"
)
_TRACKER_LOOKS = {"view", "list", "diff", "checks", "status", "watch"}
_SENDS_DATA = regex(r"-[a-zA-Z]*[XdfFT]|--(?:data|field|form|input|json|method|raw-field|request|upload-file)")
_CURL_SENDS_DATA = regex(r"-[a-zA-Z]*[XdFTK]|--(?:config|data|form|json|request|upload-file)")


def tool_only_looks(name: str, arguments: Mapping[str, object] | None = None) -> bool:
    """For a tool that we do not know. `get_issue` only looks, and `get_or_create_user` or a POST may not."""
    given = arguments or {}
    if str(given.get("method")).upper() in ("POST", "PUT", "PATCH", "DELETE"):
        return False
    words = _words_of(name.rpartition("__")[2])
    if "".join(words) in _LOOKS_BY_NAME:
        return True
    # A service's name may come first. `list` and `view` would be nouns there, as in `add_list_member`.
    looks = bool(words and _LOOKS.fullmatch(words[0])) or (len(words) > 2 and words[1] in ("get", "fetch"))
    # An argument may be a statement or an operation of its own, which opens with its verb.
    verbs = (word for value in given.values() if isinstance(value, str) for word in _words_of(value[:20])[:1])
    return looks and not {"and", "or", "then"}.intersection(words) and not _tell_of_a_change([*words, *verbs])


def _words_of(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def _tell_of_a_change(texts: Iterable[str]) -> bool:
    return any(_CHANGES.fullmatch(word) for text in texts for word in _words_of(text[:300]))


def script_may_act(script: str) -> bool:
    commands = commands_in(script)
    return commands is None or not all(map(_is_harmless, commands))


def _is_harmless(command: Command) -> bool:
    if command.program == "git":
        return bool(
            _GIT_LOOKS.fullmatch(programs.git_verb(command)) or _GIT_LISTS.fullmatch(" ".join(command.words[1:]))
        )
    # A project names its own tasks, and `test:deploy` may do more than test.
    if command.program in _TASK_RUNNERS and _tell_of_a_change(filter(_IS_A_TASK.fullmatch, command.words[1:3])):
        return False
    if programs.leaves_files_alone(replace(command, redirections=[])) or programs.runs_tests(command):
        return True
    return _stays_in_the_files(command.words)


def _stays_in_the_files(words: Sequence[str]) -> bool:
    program, arguments = base_name(words[0]), list(words[1:])
    if arguments[-1:] == ["--help"] or arguments == ["--version"]:
        return True
    for opening in _RUNS_THE_NEXT_WORD:
        if list(words[: len(opening)]) == opening and len(words) > len(opening):
            return _stays_in_the_files(words[len(opening) : 30])
    if program in _TASK_RUNNERS:
        tasks = [word for word in arguments if word != "run" and not word.startswith("-")]
        # `make build deploy` runs both.
        return bool(tasks) and all(map(_CHECKS_THE_CODE.fullmatch, tasks if program == "make" else tasks[:1]))
    if program in ("gh", "glab"):
        is_plain_request = arguments[:1] == ["api"] and not any(map(_SENDS_DATA.match, arguments))
        return is_plain_request or not _TRACKER_LOOKS.isdisjoint(arguments[1:2])
    if program == "curl":
        return not any(map(_CURL_SENDS_DATA.match, arguments)) and not _tell_of_a_change(arguments)
    return bool(_STAYS_IN_THE_FILES.fullmatch(program))
