"""Splits a POSIX shell script into its simple commands. It runs and expands nothing."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from better_compact.core.patterns import regex

_LONGEST_SCRIPT = 200_000
_MOST_COMMANDS = 500
_DEEPEST = 20

_SPACE = regex(r"(?:[ \t\r]|\\\n)*+(?:#[^\n]*+)?")
_REDIRECTION = regex(r"\d?(?:<<<|<<-?|&?>>|[<>]&|&>|>\||<>|[<>])(?!\()")
_OPERATOR = regex(r"&&|\|\||\|&?|[;&\n]")
_OPENS_A_LIST = regex(r"[<>]?\(")
_PLAIN = regex(r"""[^\s'"\\;&|()<>`$]++""")
_SIMPLE_WORD = regex(r"[\w./=:,+@%~-]++(?=[ \n;]|\Z)")
"""Most words are such, and need none of the work below."""
_PLAIN_IN_QUOTES = regex(r"""[^"\\`$]++""")
_GLOB = regex(r"[*?]|\[.*\]|\{.*(?:,|\.\.).*\}")
_ASSIGNMENT = regex(r"[A-Za-z_]\w*\+?=")
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!", "time"}


@dataclass
class Command:
    joined_by: str
    """The operator before it: `&&`, `||`, `|`, `&`, or `;` for a new line too."""
    is_nested: bool
    """Whether it is in a subshell, a substitution, a loop or a branch, so that it may not run just once, and here."""
    in_subshell: bool
    words: list[str] = field(default_factory=list)
    """The program and its arguments, without their quotes. Assignments and keywords before them are left out."""
    is_literal: bool = True
    """Whether the shell expands nothing in its words and redirections."""
    redirections: list[tuple[str, str]] = field(default_factory=list)
    """Each operator, with the word after it."""
    input: str | None = None
    """The text of its here-document, if the shell expands none of it."""

    @property
    def program(self) -> str:
        return self.words[0] if self.words else ""


class _NotUnderstood(Exception):
    pass


@lru_cache(maxsize=256)
def commands_in(script: str) -> tuple[Command, ...] | None:
    """In the order in which they begin. None for a script that this does not understand."""
    if len(script) > _LONGEST_SCRIPT:
        return None
    parser = _Parser(script)
    try:
        parser.read_list(depth=0)
    except _NotUnderstood:
        return None
    return tuple(command for command in parser.commands if command.words or command.redirections)


class _Parser:
    def __init__(self, script: str) -> None:
        self.commands: list[Command] = []
        self._script, self._at = script, 0
        self._awaiting_input: list[tuple[Command, str, str, bool]] = []
        """Each with its operator and closing word, and whether that word was quoted."""
        self._has_branched = False

    def read_list(self, depth: int) -> None:
        """Up to the end of the script or, if it is nested, past the closing parenthesis."""
        if depth > _DEEPEST:
            raise _NotUnderstood
        command = self._begin(";", depth)
        while True:
            self._take(_SPACE)
            if self._at == len(self._script) or self._script[self._at] == ")":
                if self._skip(")") != bool(depth) or (self._awaiting_input and not depth):
                    raise _NotUnderstood
                return
            if redirection := self._take(_REDIRECTION):
                self._read_redirection(command, redirection, depth)
            elif operator := self._take(_OPERATOR):
                if operator == "\n":
                    self._read_here_documents()
                # A line may break after an operator.
                if operator != "\n" or command.words or command.redirections or not command.is_literal:
                    command = self._begin({"\n": ";", "|&": "|"}.get(operator, operator), depth)
            elif self._take(_OPENS_A_LIST):
                command.is_literal = False
                self.read_list(depth + 1)
            else:
                self._add_word(command, self._read_word(command, depth))

    def _begin(self, joined_by: str, depth: int) -> Command:
        if len(self.commands) == _MOST_COMMANDS:
            raise _NotUnderstood
        self.commands.append(Command(joined_by, is_nested=bool(depth) or self._has_branched, in_subshell=bool(depth)))
        return self.commands[-1]

    def _add_word(self, command: Command, word: str) -> None:
        if not command.words and (word in _KEYWORDS or word in ("for", "case", "function")):
            self._has_branched = command.is_nested = True
        if not command.words and _ASSIGNMENT.match(word):
            command.is_literal = False
        elif command.words or word not in _KEYWORDS:
            command.words.append(word)

    def _read_redirection(self, command: Command, operator: str, depth: int) -> None:
        self._take(_SPACE)
        start = self._at
        word = self._read_word(command, depth)
        command.redirections.append((operator, word))
        if operator in ("<<", "<<-"):
            self._awaiting_input.append((command, operator, word, self._script[start : self._at] != word))

    def _read_here_documents(self) -> None:
        for command, operator, closing, is_quoted in self._awaiting_input:
            indent = r"\t*" if operator == "<<-" else ""
            end = re.compile(rf"^{indent}{re.escape(closing)}$\n?", re.MULTILINE).search(self._script, self._at)
            if not end:
                raise _NotUnderstood
            text, self._at = self._script[self._at : end.start()], end.end()
            if not is_quoted and ("$(" in text or "`" in text):
                raise _NotUnderstood
            if is_quoted or not ("$" in text or "\\" in text):
                command.input = re.sub(r"(?m)^\t+", "", text) if indent else text
        self._awaiting_input.clear()

    def _read_word(self, command: Command, depth: int) -> str:
        if whole := self._take(_SIMPLE_WORD):
            return whole
        start, pieces, in_quotes = self._at, [], False
        while True:
            if plain := self._take(_PLAIN_IN_QUOTES if in_quotes else _PLAIN):
                command.is_literal &= in_quotes or not _GLOB.search(plain[:500])
                pieces.append(plain)
            elif self._skip('"'):
                in_quotes = not in_quotes
            elif not in_quotes and self._skip("'"):
                pieces.append(self._up_to("'"))
            elif self._skip("\\"):
                escaped = self._script[self._at : self._at + 1]
                self._at += len(escaped)
                # Before a letter it is most likely part of a Windows path, and the shell may be PowerShell.
                is_kept = escaped not in '"\\`$\n' if in_quotes else escaped.isalnum()
                pieces.append(f"\\{escaped}" if is_kept else escaped.strip("\n"))
            elif self._script.startswith(("$", "`"), self._at):
                command.is_literal = False
                pieces.append(self._read_expansion(depth, in_quotes=in_quotes))
            elif in_quotes or self._at == start:
                raise _NotUnderstood
            else:
                return "".join(pieces)

    def _read_expansion(self, depth: int, *, in_quotes: bool) -> str:
        start = self._at
        if self._skip("$("):
            self.read_list(depth + 1)
        elif not self._skip("$") or (not in_quotes and self._script.startswith("'", self._at)):
            raise _NotUnderstood
        return self._script[start : self._at]

    def _up_to(self, closing: str) -> str:
        if (end := self._script.find(closing, self._at)) < 0:
            raise _NotUnderstood
        text, self._at = self._script[self._at : end], end + 1
        return text

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._script, self._at)
        if found is None:
            return ""
        self._at = found.end()
        return found[0]

    def _skip(self, text: str) -> bool:
        is_there = self._script.startswith(text, self._at)
        self._at += len(text) * is_there
        return is_there
