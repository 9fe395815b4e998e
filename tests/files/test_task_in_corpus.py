"""`better-compact compact` leaves the task of a recorded session in view."""

import pytest

from support import corpus
from support.closed import compact, items

TASKS = {
    "claude-code/entire-graph-8f7258": "docs/v2-plan.md",
    "claude-code/entire-graph-25ea0f": "gh pr view 36 --json title,body",
    "claude-code/entire-skills-28ecec": "cc-skills-golang/README.md",
    "claude-code/entire-cli-080476": "gh pr view 91 --json title,body",
}
"""In each, a prompt names what this call fetches."""


@pytest.mark.parametrize("name", [each for task in TASKS for each in corpus.names(f"{task}*")])
def test_what_a_prompt_names_stays_through_both_ways_of_compacting(name, tmp_path):
    path = corpus.unpack(name, tmp_path)
    asked = TASKS[name.partition(".")[0]]
    fetches = {item.content for item in items(path) if item.result and asked in item.part.content}
    for flags in ((), ("--aggressive",)):
        assert compact(path, *flags)["compacted"]
        assert fetches & {item.content for item in items(path)}
