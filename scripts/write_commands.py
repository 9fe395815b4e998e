"""Prints docs/commands.md, from each command's --help."""

import textwrap

import click

from better_compact.cli import main

OPENING = """\
# Commands

<!-- Written by scripts/write_commands.py. To change it, change a command's help and run `make docs`. -->

This is each command's `--help`. A failure prints one message and exits with 1; a wrong option exits with 2. State lives
in `$BETTER_COMPACT_HOME`, else `~/.better-compact`.
"""


def page() -> str:
    root = click.Context(
        main, info_name="better-compact", terminal_width=116, max_content_width=116, **main.context_settings
    )
    sections = [OPENING]
    for name in main.list_commands(root):
        command = main.get_command(root, name)
        assert command
        usage = command.get_help(click.Context(command, root, name, **command.context_settings))
        sections.append(f"## {name}\n\n{textwrap.indent(usage, '    ')}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
