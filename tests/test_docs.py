"""The manual's examples run, its commands exist and its links lead somewhere."""

import re
import sys

import click
import pytest

from better_compact.cli import main
from support.sandbox import REPO

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(page, sandbox, server):
    providers = {"ANTHROPIC_BASE_URL": server.url, "OPENAI_BASE_URL": f"{server.url}/v1"}
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "dummy")
    sandbox.run(sys.executable, "-c", python_in(page), env=providers | keys)
    assert not server.refusals


@each_page
def test_commands_and_their_flags_exist(page):
    context = click.Context(main)
    for name, rest in re.findall(r"(?:^ *|`|\$ )better-compact ([a-z]+)([^`#|\n]*)", page.read_text(), re.MULTILINE):
        command = main.get_command(context, name)
        assert command, name
        flags = {flag for parameter in command.get_params(context) for flag in parameter.opts}
        # What follows --run is the host's.
        assert set(re.findall(r"--[a-z-]+", rest.partition("--run")[0])) <= flags | {"--help"}


def test_the_command_reference_is_current(sandbox):
    # In a process of its own: click keeps a command's help option as it was first asked for.
    page = sandbox.run(sys.executable, REPO / "scripts" / "write_commands.py").stdout
    assert (REPO / "docs" / "commands.md").read_text(encoding="utf-8") == page, "Run `make docs`."


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
